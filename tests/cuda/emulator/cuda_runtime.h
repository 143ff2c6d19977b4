// The little of the CUDA runtime that the kernels and the Python module use. Device memory is the
// heap, where ASan knows every allocation's exact size.
#pragma once

#include <cstdlib>
#include <cstring>
#include <functional>

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidResourceHandle
};
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor = 75 };
struct cudaDeviceProp {
  char name[256];
  int major, minor;
};

// These depend on what stands for the driver.
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
// Not CUDA's: the emulator hands it each launch. No two may run at the same time.
cudaError_t RunOnStream(void* stream, const std::function<void()>& grid);

inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidResourceHandle) return "invalid resource handle";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}
inline cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = std::malloc(bytes);
  return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}
inline cudaError_t cudaFree(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}
inline cudaError_t cudaMemset(void* pointer, int byte, size_t bytes) {
  std::memset(pointer, byte, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
