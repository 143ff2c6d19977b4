// The cuBLAS that the reference's products need on a GPU. They are recorded, and do nothing.
//
// Not by NVIDIA's declarations: these functions ignore most of their many arguments.
#include "tests/cuda/driver/nvidia.h"

#define TF_FUSED_STAND_IN extern "C" [[gnu::visibility("default")]] int
#define TF_FUSED_SUCCEEDS(name) \
  TF_FUSED_STAND_IN name() { return 0; }
#define TF_FUSED_LAUNCHES(name)              \
  TF_FUSED_STAND_IN name() {                 \
    stand_in::RecordLaunch("stock", stream); \
    return 0;                                \
  }

namespace {
thread_local void* stream;
}  // namespace

TF_FUSED_STAND_IN cublasCreate_v2(void** handle) { return stand_in::AnswerWithHandle(handle); }
TF_FUSED_STAND_IN cublasLtCreate(void** handle) { return stand_in::AnswerWithHandle(handle); }
TF_FUSED_STAND_IN cublasSetStream_v2(void*, void* given) {
  return stand_in::Answer(&stream, given);
}

TF_FUSED_LAUNCHES(cublasSgemm_v2)
TF_FUSED_LAUNCHES(cublasSgemmEx)
TF_FUSED_LAUNCHES(cublasGemmEx)
TF_FUSED_LAUNCHES(cublasSgemmStridedBatched)
TF_FUSED_LAUNCHES(cublasGemmStridedBatchedEx)
