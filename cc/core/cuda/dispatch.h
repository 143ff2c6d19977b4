// The CUDA kernels as adapters see them. It needs no CUDA header.
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::cuda {

// Both take a call that has passed Infer. They fail if it has no CUDA kernel, as in float64.
Status ScratchBytes(const Op& op, const Call& call, int64_t& bytes);
// Returns without waiting. The stream's device must be current.
Status Enqueue(const Op& op, const Call& call, void* stream, void* scratch);

}  // namespace tf_fused::cuda
