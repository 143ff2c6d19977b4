// expert_matmul sorts the slots by expert, and makes one product for each expert that has any.
//
// Tasks cut rows and columns, never a sum. An expert's route depends on its number of slots, and
// not on a task's share of them. So the bits do not depend on the thread count.
#include "cc/core/cpu/kernels.h"

#include "cc/core/ops/expert_matmul/cpu/products.h"
#include "cc/core/ops/expert_matmul/cpu/routing.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace experts {
namespace {

// Columns are cut in whole panels and cache lines of any type.
constexpr int64_t kColumnUnit = 64;

// The positions 0, stride, 2 * stride, and so on.
Positions Multiples(int64_t count, int64_t stride, Context& context) {
  int64_t* const offsets = context.arena.Take<int64_t>(count);
  int32_t* const runs = stride == 1 ? context.arena.Take<int32_t>(count) : nullptr;
  context.Once([&] {
    for (int64_t i = 0; i < count; ++i) offsets[i] = i * stride;
    for (int64_t i = 0; runs && i < count; ++i) runs[i] = Min(count - i, INT32_MAX);
  });
  return {count, offsets, runs};
}

// The channels of x, or the outputs: one of the two sides of a kernel.
struct Side {
  Side(int64_t size, int64_t other_size, bool is_inner, Positions rows, Context& context)
      : rows(rows),
        in_row(Multiples(size, 1, context)),
        in_kernel(is_inner ? in_row : Multiples(size, other_size, context)),
        is_inner(is_inner) {}

  int64_t size() const { return in_row.count; }

  // Where each place's row starts in the tensors that have this side: x and dx, or y and dy.
  Positions rows;
  Positions in_row, in_kernel;
  bool is_inner;
};

// What the passes share.
struct Plan {
  Plan(const Call& call, const Problem& problem, Context& context)
      : problem(problem),
        kernels(call.input(kKernels)),
        routing(problem, call.input(kIndex), context),
        channels(problem.channels, problem.outputs, problem.transposed, routing.RowsOfX(), context),
        outputs(problem.outputs, problem.channels, !problem.transposed, routing.RowsOfY(), context),
        busy_experts(Min(problem.experts, problem.slots)) {}

  void* KernelIn(const Tensor& tensor, int64_t expert) const {
    return ElementAt(tensor.data, tensor.dtype, expert * problem.channels * problem.outputs);
  }

  int WorkersFor(int64_t experts, const Context& context) const {
    const double rows = problem.slots + 1.0 * Routing::kRowsPerKernel * experts;
    return context.WorkersFor(rows * (problem.channels + 1) * problem.outputs / kLanes<float>);
  }

  const Problem& problem;
  const Tensor& kernels;
  Routing routing;
  Side channels, outputs;
  // At most this many experts have slots.
  int64_t busy_experts;
};

// Tasks as a grid of parts of the rows by ranges of the columns.
struct Grid {
  // Neighbours pack the same operand, so blocks are best about square. No cut is needed between
  // the `matrices`, each of which is `height` by `width`.
  Grid(int64_t tasks, int64_t matrices, int64_t height, int64_t width) {
    const int64_t each = CeilDiv(tasks, matrices);
    const int64_t cuts = std::llround(std::sqrt(1.0 * each * width / Max(1, height)));
    columns = Partition::Into(width, Clamp(cuts, 1, each), kColumnUnit);
    parts = CeilDiv(tasks, columns.count());
  }

  int64_t size() const { return parts * columns.count(); }
  int64_t PartOf(int64_t task) const { return task / columns.count(); }
  Range ColumnsOf(int64_t task) const { return columns[task % columns.count()]; }

  int64_t parts;
  Partition columns;
};

// Threads start late and run unevenly, so each gets several tasks.
int64_t TasksFor(int workers, int each) { return workers > 1 ? each * workers : 1; }

template <class Math>
bool Streams(const Tensor& result, int64_t width) {
  const int size = SizeOf(result.dtype);
  const bool fills_lines =
      (reinterpret_cast<uintptr_t>(result.data) | width * size) % kCacheLine == 0;
  return fills_lines && kCacheLine / size <= kPanelWidth<Math> && WorthStreaming(result);
}

// Calls function(TypeTag<S>, Math) for the type of the call.
template <class Function>
void WithTypes(DType dtype, const Function& function) {
  WithMath(dtype, [&](auto math) {
    WithOperandType<decltype(math)>(dtype, [&](auto tag) { function(tag, math); });
  });
}

// Multiplies rows that have the side `from` by their experts' kernels, into rows of the side `to`.
// That is the forward pass, and with the sides exchanged the gradient of x.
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

  // `result` has all places and all columns.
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
    packed_.Multiply(a, b, to, plan_.KernelIn(plan_.kernels, expert + 1 + next_is_busy));
  }

 private:
  const Plan& plan_;
  const Tensor& input_;
  const Side &from_, &to_;
  PackedProduct<Math> packed_;
  StreamedProduct<S> streamed_;
};

// For a result in which each slot owns a row.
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
                // The longer side is cut, so that little is packed twice.
                places.size() > columns.size()
                    ? products.Multiply(expert, share.Of(places, kStripRows), columns, rows)
                    : products.Multiply(expert, places, share.Of(columns, kColumnUnit), rows);
              });
          FinishStreaming();
        }};
  });
}

// For the gradient of an x whose rows several slots read. A task owns some tokens and channels,
// and adds the experts' terms to them in order.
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

// An expert's slots are the depth of its product.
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
  // Rows are added in chains, which keeps long sums accurate.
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

Status CheckIndex(const Tensor& index, const Problem& problem, Context& context) {
  Status status;
  context.Once([&] {
    for (int64_t slot = 0; slot < problem.slots && status.ok(); ++slot) {
      const int64_t expert = index.IntegerAt(slot);
      if (expert < 0 || expert >= problem.experts) {
        status = Status::Invalid("index at position ", slot, " is ", expert,
                                 ", but must be at least 0 and below ", problem.experts);
      }
    }
  });
  return status;
}

bool HasNothingToSum(const Call& call, const Problem& problem) {
  return problem.slots == 0 || problem.experts == 0 || problem.outputs == 0 ||
         (problem.channels == 0 && !call.optional_input(kBiases));
}

}  // namespace
}  // namespace experts

Status RunExpertMatmul(const Call& call, Context& context) {
  using namespace experts;
  const Problem problem(call);
  TF_FUSED_TRY(CheckIndex(call.input(kIndex), problem, context));
  if (HasNothingToSum(call, problem)) return ZeroOutputs(call, context);
  const Plan plan(call, problem, context);
  WithTypes(plan.kernels.dtype, [&](auto tag, auto math) {
    WriteRows<TF_FUSED_TYPE_OF(tag), decltype(math)>(plan, call.input(kX), plan.channels,
                                                     plan.outputs, call.optional_input(kBiases),
                                                     call.output(kY), context);
  });
  return {};
}

Status RunExpertMatmulGrad(const Call& call, Context& context) {
  using namespace experts;
  const Problem problem(call);
  TF_FUSED_TRY(CheckIndex(call.input(kIndex), problem, context));
  if (HasNothingToSum(call, problem)) return ZeroOutputs(call, context);
  const Plan plan(call, problem, context);
  const Tensor& upstream = call.input(kUpstream);
  WithTypes(upstream.dtype, [&](auto tag, auto math) {
    using S = TF_FUSED_TYPE_OF(tag);
    using Math = decltype(math);
    if (const Tensor* dbiases = call.wanted_output(kDBiases)) {
      WriteBiasGradients<S>(plan, upstream, *dbiases, context);
    }
    if (problem.channels == 0) return;
    if (const Tensor* dx = call.wanted_output(kDX)) {
      problem.slots_per_row > 1
          ? SumRows<S, Math>(plan, upstream, *dx, context)
          : WriteRows<S, Math>(plan, upstream, plan.outputs, plan.channels, nullptr, *dx, context);
    }
    if (const Tensor* dkernels = call.wanted_output(kDKernels)) {
      WriteKernelGradients<Math>(plan, call.input(kX), upstream, *dkernels, context);
    }
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
