// What the passes of expert_matmul share: where rows and kernels lie, and how work is cut into
// tasks. Here a kernel is an expert's matrix of weights.
#pragma once

#include "cc/core/ops/expert_matmul/cpu/products.h"
#include "cc/core/ops/expert_matmul/cpu/routing.h"

namespace tf_fused::cpu::TF_FUSED_ISA::experts {

// Columns are cut in multiples of this, which is a whole number of packed panels and of cache lines
// in every type.
inline constexpr int64_t kColumnUnit = 64;

// The positions 0, stride, 2 * stride, and so on.
inline Positions Multiples(int64_t count, int64_t stride, Context& context) {
  int64_t* const offsets = context.arena.Take<int64_t>(count);
  int32_t* const runs = stride == 1 ? context.arena.Take<int32_t>(count) : nullptr;
  context.Once([&] {
    for (int64_t i = 0; i < count; ++i) offsets[i] = i * stride;
    for (int64_t i = 0; runs && i < count; ++i) runs[i] = Min(count - i, INT32_MAX);
  });
  return {count, offsets, runs};
}

// One of the two dimensions of an expert's kernel: the channels of x, or the outputs.
struct Side {
  Side(int64_t size, int64_t other_size, bool is_inner, Positions rows, Context& context)
      : rows(rows),
        in_row(Multiples(size, 1, context)),
        in_kernel(is_inner ? in_row : Multiples(size, other_size, context)),
        is_inner(is_inner) {}

  int64_t size() const { return in_row.count; }

  // Where each slot's row starts in the tensors that have this dimension, which are x and dx, or y
  // and dy. The slots are in sorted order.
  Positions rows;
  // The offsets along this dimension, within such a row and within a kernel.
  Positions in_row, in_kernel;
  // Whether this is the kernel's last dimension, and so is contiguous there.
  bool is_inner;
};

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
  // An upper bound on the number of experts that have slots.
  int64_t busy_experts;
};

// A division of the work into tasks. Each task takes one part of the rows and one range of the
// columns.
struct Grid {
  // Makes about `tasks` tasks from `matrices` results of `height` by `width`. Tasks that share a
  // result pack the same operand again, which costs least if their blocks are about square.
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

// The number of tasks to aim for. Threads start late and run unevenly, so each gets several.
inline int64_t TasksFor(int workers, int each) { return workers > 1 ? each * workers : 1; }

// Whether to write a result, whose rows are `width` long, with stores that bypass the cache.
template <class Math>
bool Streams(const Tensor& result, int64_t width) {
  const int size = SizeOf(result.dtype);
  const bool fills_lines =
      (reinterpret_cast<uintptr_t>(result.data) | width * size) % kCacheLine == 0;
  return fills_lines && kCacheLine / size <= kPanelWidth<Math> && WorthStreaming(result);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::experts
