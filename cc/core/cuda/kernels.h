// Declares Run<Op>, the entry point of each op's CUDA kernels.
#pragma once

#include "cc/core/cuda/context.h"
#include "cc/core/ops/registry.h"

namespace tf_fused::cuda {

#define TF_FUSED_DECLARE_KERNEL(name) Status Run##name(const Call& call, Context& context);
TF_FUSED_FOR_EACH_GPU_OP(TF_FUSED_DECLARE_KERNEL)
#undef TF_FUSED_DECLARE_KERNEL

}  // namespace tf_fused::cuda
