// Runs block einsum on the CUDA product kernel, with loops that cover one block of the layout.
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/product.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/ops/block_einsum/block_einsum.h"

namespace tf_fused::cuda {
namespace {

Status MultiplyBlocks(const block_einsum::Product& product, Context& context) {
  const auto& [blocked, layout, a, b, c] = product;
  const int64_t size = layout.block_size;
  const int64_t* stride = blocked.blocked_stride;

  Contraction loops = {blocked.batch, {}, blocked.columns, blocked.depth};
  if (blocked.packed_result) {
    loops.rows.push_back({size, {stride[kA], 0, size}});
    loops.columns.push_back({size, {0, stride[kB], 1}});
  } else {
    loops.rows.push_back({size, {blocked.transposed ? 1 : size, 0, stride[kC]}});
    loops.depth.push_back({size, {blocked.transposed ? size : 1, stride[kB], 0}});
  }
  ProductPlan plan({loops, a.data, b.data, c.data});
  plan.index = BlockIndex::Build(layout, blocked.transposed, context);
  plan.sparse = blocked.packed_result ? Sparse::kC : Sparse::kA;
  plan.matrices_per_batch = blocked.packed_result ? layout.blocks : plan.index.lines;
  for (Operand operand : {kA, kB, kC}) plan.block_stride[operand] = size * stride[operand];
  plan.block_stride[blocked.packed_result ? kC : kA] = size * size;
  MultiplyByTiles(plan, c.dtype, context);
  return {};
}

}  // namespace

Status RunBlockEinsum(const Call& call, Context& context) {
  return block_einsum::Run(call, kForwardRoles, context, MultiplyBlocks);
}

Status RunBlockEinsumGrad(const Call& call, Context& context) {
  return block_einsum::Run(call, kBackwardRoles, context, MultiplyBlocks);
}

}  // namespace tf_fused::cuda
