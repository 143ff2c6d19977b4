// The ops that are nothing but calls to the matrix engine.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/einsum/einsum.h"
#include "cc/core/ops/qkv_projection/qkv_projection.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

Status Contract(const Call& call, EinsumTensor role, const Tensor& target, Context& context) {
  if (!target.wanted) return {};
  EinsumPlan plan;
  TF_FUSED_TRY(PlanEinsum(call.attributes[einsum::kEquation].text,
                          {call.input(kFirst).shape, call.input(kSecond).shape}, role, plan));
  if (plan.writes_diagonal) FillWithZeros(target, context);
  const Product product = {plan.loops, call.input(plan.a).data, call.input(plan.b).data,
                           target.data};
  switch (plan.route) {
    case Route::kPacked:
      Multiply({Join::kColumns, false, {product}}, target.dtype, context);
      break;
    case Route::kBatchLanes:
      MultiplyAlongBatch(product, target.dtype, context);
      break;
    case Route::kDotTiles:
      MultiplyByDotTiles(product, target.dtype, context);
      break;
    case Route::kDots:
      MultiplyByDots(product, target, context);
      break;
    case Route::kRowUpdates:
      MultiplyByRowUpdates(product, target, context);
  }
  return {};
}

}  // namespace

Status RunEinsum(const Call& call, Context& context) {
  return Contract(call, kResult, call.output(einsum::kOutput), context);
}

Status RunEinsumGrad(const Call& call, Context& context) {
  TF_FUSED_TRY(Contract(call, kFirst, call.output(kFirst), context));
  return Contract(call, kSecond, call.output(kSecond), context);
}

Status RunQkvProjection(const Call& call, Context& context) {
  using namespace qkv_projection;
  Multiply(Forward(call), call.input(kX).dtype, context);
  return {};
}

Status RunQkvProjectionGrad(const Call& call, Context& context) {
  using namespace qkv_projection;
  for (auto* products : {InputGradient, KernelGradients, LoneBiasGradients}) {
    Multiply(products(call), call.input(kX).dtype, context);
  }
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
