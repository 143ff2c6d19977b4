// The kernel for products that reuse nothing, such as elementwise products and batched dots. Also
// the kernel that adds up the partial sums of a product.
#include "cc/core/cuda/product.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/cuda/warp.cuh"

namespace tf_fused::cuda {
namespace {

// Launches the dot products. A group of `lanes` lanes computes one part of one result's sum.
template <class T>
void LaunchDots(const ProductPlan& plan, int lanes, int64_t parts, float* sums, Context& context) {
  const int64_t groups = plan.results() * parts;
  const Partition depths = Partition::Into(plan.terms[0].depth.extent, parts);
  LaunchThreads(RoundUp(groups * lanes, kWarpSize), context, [=] __device__(int64_t thread) {
    const ProductPlan::Term& term = plan.terms[0];
    const int64_t group = Min(thread / lanes, groups - 1);
    const ProductPlan::Matrix matrix = plan.Locate(group % plan.results());
    const T* a = static_cast<const T*>(term.a) + matrix.origin[kA];
    const T* b = static_cast<const T*>(term.b) + matrix.origin[kB];
    const Range depth = depths[group / plan.results()];
    float sum = 0;
    for (int64_t k = depth.begin + Lane() % lanes; k < depth.end; k += lanes) {
      sum = fmaf(Widen(a[plan.Offset(term.depth, kA, k)]), Widen(b[plan.Offset(term.depth, kB, k)]),
                 sum);
    }
    sum = SumAcross(lanes, sum);
    if (thread != group * lanes) return;
    if (parts > 1) {
      sums[group] = sum;
    } else {
      static_cast<T*>(plan.c)[matrix.origin[kC]] = Round<T>(sum);
    }
  });
}

}  // namespace

void MultiplyByDots(const Product& product, DType dtype, Context& context) {
  // Make every element of c a batch entry of its own, in the order in which they lie in memory.
  Product dots = {
      {product.loops.batch, {}, {}, product.loops.depth}, product.a, product.b, product.c};
  for (const Axes* axes : {&product.loops.rows, &product.loops.columns}) {
    for (const Axis& axis : *axes) dots.loops.batch.push_back(axis);
  }
  dots.loops.batch.Order(kC, kC);
  dots.loops.Simplify();
  const ProductPlan plan(dots);
  if (plan.results() == 0) return;

  // Several lanes share a sum only if an operand is contiguous along it.
  const Axes& depth = dots.loops.depth;
  const bool along_depth = depth.InnerStride(kA) == 1 || depth.InnerStride(kB) == 1;
  const int lanes = along_depth ? LanesFor(depth.extent() / 4) : 1;
  const int64_t parts = PartsFor(CeilDiv(plan.results() * lanes, 256), depth.extent(), 32 * lanes);
  const Arena::Scope scope(context.arena);
  float* sums = context.arena.Take<float>(plan.results(), parts == 1 ? 0 : parts);
  WithStorageType(dtype, [&](auto element) {
    LaunchDots<decltype(element)>(plan, lanes, parts, sums, context);
  });
  if (parts > 1) AddProductParts(plan, sums, parts, dtype, context);
}

void AddProductParts(const ProductPlan& plan, const float* sums, int64_t parts, DType dtype,
                     Context& context) {
  const AnyArray c = {plan.c, dtype}, bias = {const_cast<void*>(plan.bias), dtype},
                 addend = {const_cast<void*>(plan.addend), dtype};
  LaunchThreads(plan.results(), context, [=] __device__(int64_t i) {
    const int64_t line = i / plan.columns(), column = i % plan.columns();
    const int64_t at = plan.Locate(line / plan.rows()).origin[kC] +
                       plan.Offset(plan.terms[0].rows, kC, line % plan.rows()) +
                       plan.Offset(plan.terms[0].columns, kC, column);
    float sum = 0;
    for (int64_t part = 0; part < parts; ++part) sum += sums[part * plan.results() + i];
    if (bias.data) sum += bias.Real(column);
    if (addend.data) sum += addend.Real(at);
    c.Store(at, sum);
  });
}

}  // namespace tf_fused::cuda
