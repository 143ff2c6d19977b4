// One card, whose streams all run at once. tests/cuda/driver has another version of this file.
#include "tests/cuda/emulator/cuda_runtime.h"

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 8;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {"the emulator", 8, 0};
  return cudaSuccess;
}

cudaError_t RunOnStream(void*, const std::function<void()>& grid) {
  grid();
  return cudaSuccess;
}
