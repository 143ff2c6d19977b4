// Einsum of two operands, and its gradients: each is one product.
#pragma once

#include "cc/core/base/op.h"
#include "cc/core/ops/einsum/planner.h"

namespace tf_fused::einsum {

// The inputs and the gradients are in the order of EinsumTensor, which can therefore index them.
enum Inputs { kFirstOperand, kSecondOperand, kUpstream };
enum Outputs { kOutput };
enum Attributes { kEquation };

// Runs the op or its gradient. `roles` says which tensor each output is, and multiply(product, c,
// context) is the device's kernel.
template <class Context, class Multiply>
Status Run(const Call& call, Span<const EinsumTensor> roles, Context& context, Multiply multiply) {
  for (int i = 0; i < roles.size(); ++i) {
    const Tensor& target = call.output(i);
    if (!target.wanted) continue;
    EinsumPlan plan;
    TF_FUSED_TRY(PlanEinsum(call.attributes[kEquation].text,
                            {call.input(kFirst).shape, call.input(kSecond).shape}, roles[i], plan));
    if (plan.writes_diagonal) FillWithZeros(target, context);
    multiply(Product{plan.loops, call.input(plan.a).data, call.input(plan.b).data, target.data},
             target, context);
  }
  return {};
}

}  // namespace tf_fused::einsum
