// Runs the query, key and value projections and their gradients on the CUDA product kernels.
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/product.cuh"
#include "cc/core/ops/qkv_projection/qkv_projection.h"

namespace tf_fused::cuda {

Status RunQkvProjection(const Call& call, Context& context) {
  return qkv_projection::Run(call, qkv_projection::kForward, context, MultiplyJoined);
}

Status RunQkvProjectionGrad(const Call& call, Context& context) {
  return qkv_projection::Run(call, qkv_projection::kBackward, context, MultiplyJoined);
}

}  // namespace tf_fused::cuda
