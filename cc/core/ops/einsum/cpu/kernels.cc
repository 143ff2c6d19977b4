// Einsum on the matrix engine.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/ops/einsum/einsum.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

Status RunEinsum(const Call& call, Context& context) {
  return einsum::Run(call, kForwardRoles, context, Multiply);
}

Status RunEinsumGrad(const Call& call, Context& context) {
  return einsum::Run(call, kBackwardRoles, context, Multiply);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
