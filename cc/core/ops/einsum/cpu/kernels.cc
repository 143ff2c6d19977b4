// Runs einsum and its gradients on the CPU's matrix engine.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/ops/einsum/einsum.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

void MultiplyInto(const Product& product, const Tensor& c, Context& context) {
  Multiply(product, c.dtype, context);
}

}  // namespace

Status RunEinsum(const Call& call, Context& context) {
  return einsum::Run(call, kForwardRoles, context, MultiplyInto);
}

Status RunEinsumGrad(const Call& call, Context& context) {
  return einsum::Run(call, kBackwardRoles, context, MultiplyInto);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
