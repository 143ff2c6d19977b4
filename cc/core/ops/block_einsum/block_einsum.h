// Einsum of two operands in which one of the three tensors is block-sparse, and its gradients. That
// tensor is called packed, since it stores only the blocks that its layout keeps.
#pragma once

#include "cc/core/base/arena.h"
#include "cc/core/ops/block_layout/block_layout.h"
#include "cc/core/ops/einsum/planner.h"

namespace tf_fused::block_einsum {

enum Inputs { kFirstOperand, kMask, kSecondOperand, kUpstream };
enum Outputs { kOutput };
// The attribute `packed` says which EinsumTensor is the packed one.
enum Attributes { kBlockSize, kNumBlocks, kEquation, kPacked };

inline constexpr int kInputOf[] = {kFirstOperand, kSecondOperand, kUpstream};

// The product c = a * b that makes one of the three tensors from the other two. One dense tensor
// has the label of the layout's rows, and the other that of its columns. If c is packed, a is the
// one with the rows. If c is dense, a is the packed tensor.
struct Plan {
  EinsumTensor a;
  EinsumTensor b;
  bool packed_result;
  // Whether a dense c has the layout's columns, so that blocks are used transposed.
  bool transposed;
  bool writes_diagonal;
  // The stride in each dense tensor of the label that it shares with the layout.
  int64_t blocked_stride[3];
  // The loops over labels that both c and the packed tensor have.
  Axes batch;
  // The loops over labels that are summed.
  Axes depth;
  // The loops over the other labels of a dense c.
  Axes columns;
};

struct Product {
  const Plan& plan;
  block_layout::Layout layout;
  const Tensor& a;
  const Tensor& b;
  const Tensor& c;
};

// Plans the product that makes `target`. Fails if the equation lacks the form that Plan describes.
Status MakePlan(const Call& call, EinsumTensor target, Plan& plan);

// Runs the op or its gradient. `roles` says which tensor each output is, and multiply(product,
// context) is the device's kernel.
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
