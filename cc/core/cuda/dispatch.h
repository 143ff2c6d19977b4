// The functions through which the adapters run CUDA kernels. This file needs no CUDA header.
//
// Both take a call that has passed Infer, and fail if it has no CUDA kernel, as in float64.
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::cuda {

// Sets `bytes` to the size of the scratch memory that Enqueue needs for this call.
Status ScratchBytes(const Op& op, const Call& call, int64_t& bytes);
// Launches the call's kernels on `stream`, and returns without waiting for them. The stream's
// device must be the current one.
Status Enqueue(const Op& op, const Call& call, void* stream, void* scratch);

}  // namespace tf_fused::cuda
