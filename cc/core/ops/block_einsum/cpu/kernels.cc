// Block einsum and its gradients, each as one block-sparse product.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/block_einsum/cpu/product.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

Status Contract(const Call& call, EinsumTensor role, const Tensor& target, Context& context) {
  using namespace block_einsum;
  if (!target.wanted) return {};
  Plan plan;
  TF_FUSED_TRY(MakePlan(call, role, plan));
  const Arena::Scope scope(context.arena);
  const block_layout::Layout layout(call);
  BlockIndex index(layout, plan.transposed, context.arena);
  TF_FUSED_TRY(index.Build(context));
  const BlockProduct product = {
      plan, layout, index, call.input(kInputOf[plan.a]), call.input(kInputOf[plan.b]), target};
  const bool sums_nothing = product.a.shape.elements() == 0 || product.b.shape.elements() == 0;
  if (plan.writes_diagonal || sums_nothing) FillWithZeros(target, context);
  if (sums_nothing || target.shape.elements() == 0) return {};
  role == call.attributes[kPacked].integer ? MultiplyIntoPacked(product, context)
                                           : MultiplyIntoDense(product, context);
  return {};
}

}  // namespace

Status RunBlockEinsum(const Call& call, Context& context) {
  return Contract(call, kResult, call.output(block_einsum::kOutput), context);
}

Status RunBlockEinsumGrad(const Call& call, Context& context) {
  TF_FUSED_TRY(Contract(call, kFirst, call.output(kFirst), context));
  return Contract(call, kSecond, call.output(kSecond), context);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
