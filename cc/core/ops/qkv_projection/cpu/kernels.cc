// Runs the query, key and value projections and their gradients on the CPU's matrix engine.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/ops/qkv_projection/qkv_projection.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

Status RunQkvProjection(const Call& call, Context& context) {
  return qkv_projection::Run(call, qkv_projection::kForward, context, MultiplyJoined);
}

Status RunQkvProjectionGrad(const Call& call, Context& context) {
  return qkv_projection::Run(call, qkv_projection::kBackward, context, MultiplyJoined);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
