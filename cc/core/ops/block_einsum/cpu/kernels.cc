// Block einsum and its gradients, each as one block-sparse product.
#include "cc/core/cpu/kernels.h"
#include "cc/core/ops/block_einsum/cpu/product.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

Status MultiplyBlocks(const block_einsum::Product& product, Context& context) {
  BlockIndex index(product.layout, product.plan.transposed, context.arena);
  TF_FUSED_TRY(index.Build(context));
  if (product.a.shape.elements() == 0 || product.b.shape.elements() == 0) {
    FillWithZeros(product.c, context);
  } else if (product.c.shape.elements() > 0) {
    (product.plan.packed_result ? MultiplyIntoPacked : MultiplyIntoDense)({product, index},
                                                                          context);
  }
  return {};
}

}  // namespace

Status RunBlockEinsum(const Call& call, Context& context) {
  return block_einsum::Run(call, kForwardRoles, context, MultiplyBlocks);
}

Status RunBlockEinsumGrad(const Call& call, Context& context) {
  return block_einsum::Run(call, kBackwardRoles, context, MultiplyBlocks);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
