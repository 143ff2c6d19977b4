// Runs einsum and its gradients on the CUDA product kernels.
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/product.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/ops/einsum/einsum.h"

namespace tf_fused::cuda {

Status RunEinsum(const Call& call, Context& context) {
  return einsum::Run(call, kForwardRoles, context, Multiply);
}

Status RunEinsumGrad(const Call& call, Context& context) {
  return einsum::Run(call, kBackwardRoles, context, Multiply);
}

}  // namespace tf_fused::cuda
