// Device memory is the heap, where ASan knows each allocation's size. It starts as NaN.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/cuda/driver/nvidia.h"

using namespace stand_in;

namespace {

constexpr size_t kCardBytes = size_t{2} << 30;
constexpr size_t kAlignment = 256;

struct Allocation {
  size_t bytes;
  int device;
};

std::mutex mutex;
// Falling, so that lower_bound finds the allocation that an address may lie in.
auto& allocations = *new std::map<CUdeviceptr, Allocation, std::greater<>>;

void* Pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUresult Copy(void* to, const void* from, size_t bytes) {
  std::memmove(to, from, bytes);
  return CUDA_SUCCESS;
}

template <class T>
CUresult Fill(CUdeviceptr to, T value, size_t count) {
  std::fill_n(static_cast<T*>(Pointer(to)), count, value);
  return CUDA_SUCCESS;
}

}  // namespace

int stand_in::DeviceOfMemory(const void* data, size_t bytes) {
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  const std::lock_guard lock(mutex);
  const auto found = allocations.lower_bound(address);
  const bool inside =
      found != allocations.end() && address + bytes <= found->first + found->second.bytes;
  return inside ? found->second.device : kNoDevice;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return Answer(bytes, kCardBytes); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return Answer(free, *total = kCardBytes); }

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned) {
  return posix_memalign(data, kAlignment, bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* data) {
  std::free(data);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (CurrentDevice() == kNoDevice) return CUDA_ERROR_INVALID_CONTEXT;
  void* data;
  if (const CUresult error = cuMemHostAlloc(&data, bytes, 0)) return error;
  std::memset(data, 0xff, bytes);
  *address = reinterpret_cast<CUdeviceptr>(data);
  const std::lock_guard lock(mutex);
  allocations[*address] = {bytes, CurrentDevice()};
  return CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) {
  const std::lock_guard lock(mutex);
  return allocations.erase(address) ? cuMemFreeHost(Pointer(address)) : CUDA_ERROR_INVALID_VALUE;
}

// Virtual memory: reserving addresses allocates them, which leaves nothing for mapping to do.
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return cuMemAlloc(address, bytes);
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t) { return cuMemFree(address); }
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return Answer(bytes, kAlignment);
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t, const CUmemAllocationProp*,
                     unsigned long long) {
  return Answer(handle, 1);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const int device = DeviceOfMemory(Pointer(address), 1);
  if (device == kNoDevice) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
    return Answer(static_cast<int*>(value), device);
  }
  if (attribute != CU_POINTER_ATTRIBUTE_CONTEXT) return CUDA_ERROR_NOT_SUPPORTED;
  return cuDevicePrimaryCtxRetain(static_cast<CUcontext*>(value), device);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  return Copy(Pointer(to), from, bytes);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
  return Copy(to, Pointer(from), bytes);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return Copy(Pointer(to), Pointer(from), bytes);
}
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes,
                           CUstream) {
  return Copy(Pointer(to), Pointer(from), bytes);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream) {
  return Fill(to, value, count);
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream) {
  return Fill(to, value, count);
}
