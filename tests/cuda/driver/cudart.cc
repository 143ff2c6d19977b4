// The CUDA runtime that TensorFlow's own kernels use. Their launches are recorded, and do nothing.
#include "tests/cuda/driver/nvidia.h"

using namespace stand_in;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = Cards().size();
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = std::max(CurrentDevice(), 0);
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  CUcontext context;
  if (cuDevicePrimaryCtxRetain(&context, device)) return cudaErrorInvalidDevice;
  cuCtxSetCurrent(context);
  return cudaSuccess;
}
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  RecordLaunch("stock", stream);
  return cudaSuccess;
}

// A launch that is written with <<<...>>>, as Eigen's are, hands its stream over through these two.
namespace {
thread_local cudaStream_t configured_stream;
}  // namespace
#pragma GCC visibility push(default)
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}
extern "C" cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}
#pragma GCC visibility pop

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  cuCtxGetStreamPriorityRange(least, greatest);
  return cudaSuccess;
}
// TensorFlow sizes its grids by these.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->major = Cards().at(device).major;
  properties->minor = Cards().at(device).minor;
  cuDeviceGetAttribute(&properties->multiProcessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                       device);
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}
cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void*) {
  AnswerWithHandle(function);
  return cudaSuccess;
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
