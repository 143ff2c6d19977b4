// Einsum of two operands in which one of the three tensors is block-sparse, and its gradients.
#pragma once

#include "cc/core/base/arena.h"
#include "cc/core/ops/block_layout/block_layout.h"
#include "cc/core/ops/einsum/planner.h"

namespace tf_fused::block_einsum {

enum Inputs { kFirstOperand, kMask, kSecondOperand, kUpstream };
enum Outputs { kOutput };
// `packed` says which EinsumTensor has the layout.
enum Attributes { kBlockSize, kNumBlocks, kEquation, kPacked };

inline constexpr int kInputOf[] = {kFirstOperand, kSecondOperand, kUpstream};

// The product that makes one of the three tensors from the other two. One dense tensor has the
// layout's rows and the other its columns. If c is packed, a has the rows. If c is dense, a is the
// packed one.
struct Plan {
  EinsumTensor a;
  EinsumTensor b;
  bool packed_result;
  // Whether a dense c has the layout's columns, so that blocks are used transposed.
  bool transposed;
  bool writes_diagonal;
  // The strides of the blocked label in each dense tensor.
  int64_t blocked_stride[3];
  // Labels of both c and the packed tensor.
  Axes batch;
  // Labels that are summed.
  Axes depth;
  // The other labels of a dense c.
  Axes columns;
};

struct Product {
  const Plan& plan;
  block_layout::Layout layout;
  const Tensor& a;
  const Tensor& b;
  const Tensor& c;
};

// Fails if the equation has another form.
Status MakePlan(const Call& call, EinsumTensor target, Plan& plan);

// Runs the op or its gradient, on the device whose multiply(product, context) this is.
template <class Context, class Multiply>
Status Run(const Call& call, Span<const EinsumTensor> roles, Context& context, Multiply multiply) {
  for (int i = 0; i < roles.size(); ++i) {
    const Tensor& target = call.output(i);
    if (!target.wanted) continue;
    Plan plan;
    TF_FUSED_TRY(MakePlan(call, roles[i], plan));
    if (plan.writes_diagonal) FillWithZeros(target, context);
    const Arena::Scope scope(context.arena);
    TF_FUSED_TRY(multiply(Product{plan, block_layout::Layout(call), call.input(kInputOf[plan.a]),
                                  call.input(kInputOf[plan.b]), target},
                          context));
  }
  return {};
}

}  // namespace tf_fused::block_einsum
