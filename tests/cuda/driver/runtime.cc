// The emulator's runtime on the stand-in driver, in place of tests/cuda/emulator/runtime.cc.
//
// While TF_FUSED_FAIL_LAUNCHES is set, every launch fails.
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "tests/cuda/driver/stand_in.h"
#include "tests/cuda/emulator/cuda_runtime.h"

cudaError_t cudaGetDevice(int* device) {
  *device = stand_in::CurrentDevice();
  return *device == stand_in::kNoDevice ? cudaErrorInvalidResourceHandle : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  *value = stand_in::Cards().at(device).major;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const stand_in::Card& card = stand_in::Cards().at(device);
  *properties = {"", card.major, card.minor};
  std::snprintf(properties->name, sizeof(properties->name), "%s", card.name.c_str());
  return cudaSuccess;
}

cudaError_t RunOnStream(void* stream, const std::function<void()>& grid) {
  const int owner = stand_in::DeviceOfStream(stream);
  if (owner == stand_in::kNoDevice || owner != stand_in::CurrentDevice()) {
    return cudaErrorInvalidResourceHandle;
  }
  if (std::getenv("TF_FUSED_FAIL_LAUNCHES")) return cudaErrorInvalidConfiguration;
  // The emulator's state is global.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  grid();
  return cudaSuccess;
}
