// The products whose rows are slots: the forward pass, and the gradient of x.
#pragma once

#include "cc/core/ops/expert_matmul/cpu/plan.h"

namespace tf_fused::cpu::TF_FUSED_ISA::experts {

// Multiplies rows of `input` by their experts' kernels. It sums over the dimension `from`, and
// gives rows along the dimension `to`.
template <class S, class Math>
class RowProducts {
 public:
  RowProducts(const Plan& plan, const Tensor& input, const Side& from, const Side& to, Arena& arena)
      : plan_(plan),
        input_(input),
        from_(from),
        to_(to),
        packed_({plan.problem.slots, from.size(), to.size()}, arena),
        streamed_({to.is_inner ? plan.problem.slots : 0, from.size(), to.size()}, arena) {}

  // Writes these places and columns of `result`, which describes the whole output.
  void Multiply(int64_t expert, Range places, Range columns, const Destination& result) {
    if (places.size() <= 0 || columns.size() <= 0) return;
    const Block a = {input_.data, input_.dtype, from_.rows.Slice(places), from_.in_row,
                     Along::kDepth};
    const Block b = {plan_.KernelIn(plan_.kernels, expert), input_.dtype,
                     to_.in_kernel.Slice(columns), from_.in_kernel,
                     to_.is_inner ? Along::kLines : Along::kDepth};
    const Destination to = TF_FUSED_ISA::Slice(result, places, columns);
    const int64_t rows = plan_.routing.PlacesOf(expert).size();
    if (to_.is_inner && StreamedProduct<S>::Suits({rows, from_.size(), to_.size()})) {
      return streamed_.Multiply(a, b, to);
    }
    const bool next_is_busy =
        expert + 1 < plan_.problem.experts && plan_.routing.PlacesOf(expert + 1).size() > 0;
    packed_.Multiply(a, b, to, next_is_busy ? plan_.KernelIn(plan_.kernels, expert + 1) : nullptr);
  }

 private:
  const Plan& plan_;
  const Tensor& input_;
  const Side &from_, &to_;
  PackedProduct<Math> packed_;
  StreamedProduct<S> streamed_;
};

// Computes a result that has one row for each slot: y, or dx if slots do not share rows of x.
template <class S, class Math>
void WriteRows(const Plan& plan, const Tensor& input, const Side& from, const Side& to,
               const Tensor* biases, const Tensor& result, Context& context) {
  const int workers = plan.WorkersFor(plan.busy_experts, context);
  const Grid grid(TasksFor(workers, 4), plan.busy_experts, plan.problem.slots / plan.busy_experts,
                  to.size());
  context.ParallelForWithScratch(grid.size(), workers, [&](Arena& arena) {
    return Task{
        [&, products = RowProducts<S, Math>(plan, input, from, to, arena)](int64_t task) mutable {
          Destination rows = {result.data, result.dtype, to.rows, to.in_row,
                              Streams<Math>(result, to.size())};
          const Range columns = grid.ColumnsOf(task);
          plan.routing.ForEachShare(
              grid.PartOf(task), grid.parts, Idle::kSkipped, [&](int64_t expert, Share share) {
                if (biases) rows.bias = {biases->as<S>() + expert * to.size(), 0, 1};
                const Range places = plan.routing.PlacesOf(expert);
                // Tasks divide the longer side of a product, so that little is packed twice.
                places.size() > columns.size()
                    ? products.Multiply(expert, share.Of(places, kStripRows), columns, rows)
                    : products.Multiply(expert, places, share.Of(columns, kColumnUnit), rows);
              });
          FinishStreaming();
        }};
  });
}

// Computes dx if several slots read each row of x. A task takes some tokens and channels, and adds
// the experts' terms to them in order.
template <class S, class Math>
void SumRows(const Plan& plan, const Tensor& upstream, const Tensor& dx, Context& context) {
  using T = ComputeType<S>;
  const Side& channels = plan.channels;
  const int64_t tokens = plan.problem.slots / plan.problem.slots_per_row, width = channels.size();
  const Arena::Scope scope(context.arena);
  T* const sums = std::is_same_v<S, T> ? dx.as<T>() : context.arena.Take<T>(tokens, width);
  const int workers = plan.WorkersFor(plan.busy_experts, context);
  const Grid grid(TasksFor(workers, 2), 1, plan.problem.slots / plan.busy_experts, width);
  context.ParallelForWithScratch(grid.size(), workers, [&](Arena& arena) {
    return Task{[&, products = RowProducts<S, Math>(plan, upstream, plan.outputs, channels, arena)](
                    int64_t task) mutable {
      Report(Route::kExpertsSharedRows);
      const Range own = Partition::Into(tokens, grid.parts)[grid.PartOf(task)];
      const Range columns = grid.ColumnsOf(task);
      for (int64_t token = own.begin; token < own.end; ++token) {
        std::fill_n(sums + token * width + columns.begin, columns.size(), 0);
      }
      Destination rows = {sums, AccumulatorOf(dx.dtype), channels.rows, channels.in_row};
      rows.addend = sums;
      for (int64_t expert = 0; expert < plan.problem.experts; ++expert) {
        products.Multiply(expert, plan.routing.PlacesOf(expert, own), columns, rows);
      }
      for (int64_t token = own.begin; !std::is_same_v<S, T> && token < own.end; ++token) {
        const int64_t start = token * width + columns.begin;
        WriteRow(dx.as<S>() + start, columns.size(), false,
                 [&](int64_t i, int64_t count) { return Load(sums + start + i, count); });
      }
    }};
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::experts
