// Chooses the kernel for a product, and into how many parts its sum is split.
#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/product.cuh"

namespace tf_fused::cuda {
namespace {

// Writes product.column_sums, the sums of b over depth, by multiplying a row of ones by b.
void SumColumns(const Product& product, DType dtype, Context& context) {
  const Arena::Scope scope(context.arena);
  Contraction loops = {{}, {}, product.loops.columns, product.loops.depth};
  for (Axis& axis : loops.depth) axis.stride[kA] = 0;
  int64_t stride = 1;
  for (int i = loops.columns.size() - 1; i >= 0; stride *= loops.columns[i--].size) {
    loops.columns[i].stride[kC] = stride;
  }
  const ProductPlan plan({loops, MakeOne(dtype, context), product.b, product.column_sums});
  // The counting run has no pointers and cannot tell which products have sums, so it counts all.
  if (context.counts_only || product.column_sums) MultiplyByTiles(plan, dtype, context);
}

}  // namespace

const void* MakeOne(DType dtype, Context& context) {
  const AnyArray one = {context.arena.Take<float>(1), dtype};
  LaunchThreads(1, context, [=] __device__(int64_t) { one.Store(0, 1); });
  return one.data;
}

void MultiplyByTiles(const ProductPlan& plan, DType dtype, Context& context) {
  if (plan.results() == 0) return;
  const int64_t tiles = plan.matrices() * TilesAlong(plan.rows()) * TilesAlong(plan.columns());
  const int64_t parts = PartsForTiles(tiles, plan.terms[0].depth.extent);
  if (parts == 1) return LaunchTiles(plan, parts, nullptr, dtype, context);
  const Arena::Scope scope(context.arena);
  float* sums = context.arena.Take<float>(plan.results(), parts);
  LaunchTiles(plan, parts, sums, dtype, context);
  AddProductParts(plan, sums, parts, dtype, context);
}

void Multiply(const Product& product, const Tensor& c, Context& context) {
  const Contraction& loops = product.loops;
  // With a very short sum or a tiny result, a tile would be nearly all padding.
  if (loops.depth.extent() > 2 && loops.rows.extent() * loops.columns.extent() > 16) {
    MultiplyByTiles(ProductPlan(product), c.dtype, context);
  } else {
    MultiplyByDots(product, c.dtype, context);
  }
}

void MultiplyJoined(const Products& products, DType dtype, Context& context) {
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

}  // namespace tf_fused::cuda
