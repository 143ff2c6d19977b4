// The gradients of the kernels and the biases, which are sums over each expert's slots.
#pragma once

#include "cc/core/ops/expert_matmul/cpu/plan.h"

namespace tf_fused::cpu::TF_FUSED_ISA::experts {

// Computes each expert's x^T @ upstream, or its transpose, which sums over the expert's slots.
template <class Math>
void WriteKernelGradients(const Plan& plan, const Tensor& x, const Tensor& upstream,
                          const Tensor& dkernels, Context& context) {
  const bool transposed = plan.problem.transposed;
  const Side& outer = transposed ? plan.outputs : plan.channels;
  const Side& inner = transposed ? plan.channels : plan.outputs;
  const Tensor &a = transposed ? upstream : x, &b = transposed ? x : upstream;
  const int workers = plan.WorkersFor(plan.problem.experts, context);
  const Grid grid(TasksFor(workers, 4), plan.problem.experts, outer.size(), inner.size());
  const Extents most = {outer.size(), plan.problem.slots, grid.columns.step};
  context.ParallelForWithScratch(grid.size(), workers, [&](Arena& arena) {
    return Task{[&, product = PackedProduct<Math>(most, arena)](int64_t task) mutable {
      plan.routing.ForEachShare(
          grid.PartOf(task), grid.parts, Idle::kVisited, [&](int64_t expert, Share share) {
            Range rows = {0, outer.size()}, columns = grid.ColumnsOf(task);
            if (rows.size() > columns.size()) {
              rows = share.Of(rows, 4 * kStripRows);
            } else {
              columns = share.Of(columns, kColumnUnit);
            }
            const Range places = plan.routing.PlacesOf(expert);
            const Positions lines = outer.in_row.Slice(rows), across = inner.in_row.Slice(columns);
            product.Multiply(
                {a.data, a.dtype, lines, outer.rows.Slice(places), Along::kLines},
                {b.data, b.dtype, across, inner.rows.Slice(places), Along::kLines},
                {plan.KernelIn(dkernels, expert), dkernels.dtype, outer.in_kernel.Slice(rows),
                 across, Streams<Math>(dkernels, inner.size())});
          });
      FinishStreaming();
    }};
  });
}

template <class S>
void WriteBiasGradients(const Plan& plan, const Tensor& upstream, const Tensor& dbiases,
                        Context& context) {
  using T = ComputeType<S>;
  // Rows are summed in chains of kChain, and then the chains, which keeps long sums accurate.
  constexpr int64_t kChain = 256, kWidth = 512;
  const Side& outputs = plan.outputs;
  const Partition stretches = {outputs.size(), kWidth};
  const int workers = WorkersToWrite(context, upstream.shape.elements(), upstream.dtype);
  context.ParallelFor(plan.problem.experts * stretches.count(), workers, [&](int64_t task) {
    const int64_t expert = task / stretches.count();
    const Range places = plan.routing.PlacesOf(expert), own = stretches[task % stretches.count()];
    T totals[kWidth] = {};
    for (int64_t first = places.begin; first < places.end; first += kChain) {
      T sums[kWidth] = {};
      for (int64_t place = first; place < Min(first + kChain, places.end); ++place) {
        const S* const row = upstream.as<S>() + outputs.rows.offset(place) + own.begin;
        ForEachVector<T>(own.size(), [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
          Store(sums + i, Load(sums + i) + Load(row + i, count));
        });
      }
      for (int64_t i = 0; i < kWidth; i += kLanes<T>) {
        Store(totals + i, Load(totals + i) + Load(sums + i));
      }
    }
    WriteRow(dbiases.as<S>() + expert * outputs.size() + own.begin, own.size(), false,
             [&](int64_t i, int64_t count) { return Load(totals + i, count); });
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::experts
