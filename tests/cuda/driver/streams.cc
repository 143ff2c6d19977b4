// Streams and events. All work is done by the time that the call which enqueues it returns.
#include <map>
#include <mutex>

#include "tests/cuda/driver/nvidia.h"

using namespace stand_in;

namespace {

std::mutex mutex;

auto& device_of_stream = *new std::map<const void*, int>;
// None is used twice. The first few values mean default streams.
uintptr_t next_handle = 16;

}  // namespace

int stand_in::DeviceOfStream(const void* stream) {
  const std::lock_guard lock(mutex);
  const auto found = device_of_stream.find(stream);
  return found == device_of_stream.end() ? kNoDevice : found->second;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  if (CurrentDevice() == kNoDevice) return CUDA_ERROR_INVALID_CONTEXT;
  const std::lock_guard lock(mutex);
  *stream = reinterpret_cast<CUstream>(next_handle++);
  device_of_stream[*stream] = CurrentDevice();
  return CUDA_SUCCESS;
}
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}
CUresult cuStreamDestroy(CUstream stream) {
  const std::lock_guard lock(mutex);
  return device_of_stream.erase(stream) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return Answer(greatest, -1);
}
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return Answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* data) {
  function(data);
  return CUDA_SUCCESS;
}
CUresult cuStreamQuery(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }

CUresult cuEventCreate(CUevent* event, unsigned) { return AnswerWithHandle(event); }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent, CUstream) { return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  return Answer(milliseconds, 1);
}
