// The ops that are nothing but strided products.
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/product.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/ops/block_einsum/block_einsum.h"
#include "cc/core/ops/einsum/einsum.h"
#include "cc/core/ops/qkv_projection/qkv_projection.h"

namespace tf_fused::cuda {
namespace {

Status Contract(const Call& call, EinsumTensor role, const Tensor& target, Context& context) {
  if (!target.wanted) return {};
  EinsumPlan plan;
  TF_FUSED_TRY(PlanEinsum(call.attributes[einsum::kEquation].text,
                          {call.input(kFirst).shape, call.input(kSecond).shape}, role, plan));
  if (plan.writes_diagonal) FillWithZeros(&target, context);
  const Contraction& loops = plan.loops;
  const Product product = {loops, call.input(plan.a).data, call.input(plan.b).data, target.data};
  // With less to reuse, a tile would be nearly all padding.
  if (loops.depth.extent() > 2 && loops.rows.extent() * loops.columns.extent() > 16) {
    MultiplyByTiles(ProductPlan(product), target.dtype, context);
  } else {
    MultiplyByDots(product, target.dtype, context);
  }
  return {};
}

Status ContractBlocks(const Call& call, EinsumTensor role, const Tensor& target, Context& context) {
  if (!target.wanted) return {};
  block_einsum::Plan blocked;
  TF_FUSED_TRY(block_einsum::MakePlan(call, role, blocked));
  if (blocked.writes_diagonal) FillWithZeros(&target, context);
  const block_layout::Layout layout(call);
  const int64_t size = layout.block_size;
  const int64_t* stride = blocked.blocked_stride;
  const bool packed_target = role == call.attributes[block_einsum::kPacked].integer;

  Contraction loops = {blocked.batch, {}, blocked.columns, blocked.depth};
  if (packed_target) {
    loops.rows.push_back({size, {stride[kA], 0, size}});
    loops.columns.push_back({size, {0, stride[kB], 1}});
  } else {
    loops.rows.push_back({size, {blocked.transposed ? 1 : size, 0, stride[kC]}});
    loops.depth.push_back({size, {blocked.transposed ? size : 1, stride[kB], 0}});
  }
  ProductPlan plan({loops, call.input(block_einsum::kInputOf[blocked.a]).data,
                    call.input(block_einsum::kInputOf[blocked.b]).data, target.data});
  const Arena::Scope scope(context.arena);
  plan.index = BlockIndex::Build(layout, blocked.transposed, context);
  plan.sparse = packed_target ? Sparse::kC : Sparse::kA;
  plan.matrices_per_batch = packed_target ? layout.blocks : plan.index.lines;
  for (Operand operand : {kA, kB, kC}) plan.block_stride[operand] = size * stride[operand];
  plan.block_stride[packed_target ? kC : kA] = size * size;
  MultiplyByTiles(plan, target.dtype, context);
  return {};
}

// The sums of b over depth, as its product with a row of ones.
void SumColumns(const Product& product, DType dtype, Context& context) {
  const Arena::Scope scope(context.arena);
  const AnyArray one = {context.arena.Take<float>(1), dtype};
  LaunchThreads(1, context, [=] __device__(int64_t) { one.Store(0, 1); });
  Contraction loops = {{}, {}, product.loops.columns, product.loops.depth};
  for (Axis& axis : loops.depth) axis.stride[kA] = 0;
  int64_t stride = 1;
  for (int i = loops.columns.size() - 1; i >= 0; stride *= loops.columns[i--].size) {
    loops.columns[i].stride[kC] = stride;
  }
  const ProductPlan plan({loops, one.data, product.b, product.column_sums});
  // The counting run has no pointers, so it cannot tell which parts have sums and counts them all.
  if (context.counts_only || product.column_sums) MultiplyByTiles(plan, dtype, context);
}

void Multiply(const Products& products, DType dtype, Context& context) {
  if (products.parts.empty()) return;
  if (products.join == Join::kDepth) {
    ProductPlan plan(products.parts[0]);
    for (int i = 1; i < products.parts.size(); ++i) plan.AddTerm(products.parts[i]);
    return MultiplyByTiles(plan, dtype, context);
  }
  for (const Product& product : products.parts) {
    MultiplyByTiles(ProductPlan(product), dtype, context);
    if (products.sums_columns) SumColumns(product, dtype, context);
  }
}

}  // namespace

Status RunEinsum(const Call& call, Context& context) {
  return Contract(call, kResult, call.output(einsum::kOutput), context);
}

Status RunEinsumGrad(const Call& call, Context& context) {
  TF_FUSED_TRY(Contract(call, kFirst, call.output(kFirst), context));
  return Contract(call, kSecond, call.output(kSecond), context);
}

Status RunBlockEinsum(const Call& call, Context& context) {
  return ContractBlocks(call, kResult, call.output(block_einsum::kOutput), context);
}

Status RunBlockEinsumGrad(const Call& call, Context& context) {
  TF_FUSED_TRY(ContractBlocks(call, kFirst, call.output(kFirst), context));
  return ContractBlocks(call, kSecond, call.output(kSecond), context);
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

}  // namespace tf_fused::cuda
