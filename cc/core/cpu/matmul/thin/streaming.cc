// The streaming route, for a few rows against a large matrix. This file cuts the product into
// tasks, and streamed_sums.h has the arithmetic.
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/thin/streamed_sums.h"
#include "cc/core/cpu/matmul/thin/unpacked.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// Runs a task, which is one piece of the sum for one stretch of columns and all the rows.
template <class S>
class Worker {
 public:
  using T = ComputeType<S>;

  Worker(const Product& product, DType dtype, Partition stretches, const SplitSum<T>& split,
         Arena& arena)
      : product_(product),
        dtype_(dtype),
        rows_(product.loops.rows.extent()),
        stretches_(stretches),
        split_(split),
        a_rows_(arena, rows_),
        a_terms_(arena, kStreamedChain),
        sums_(rows_, stretches.step, arena) {}

  void Run(int64_t task) {
    const Contraction& loops = product_.loops;
    const Range stretch = stretches_[task % stretches_.count()];
    task /= stretches_.count();
    const int64_t piece = task % split_.pieces.count();
    task /= split_.pieces.count();
    const int64_t lines = loops.columns.extent() / stretches_.total;
    const auto start = [&](Operand x) {
      return loops.batch.OffsetAt(x, task / lines) +
             loops.columns.OffsetAt(x, task % lines * stretches_.total + stretch.begin);
    };
    const Range depth = split_.pieces[piece];
    sums_.Start(rows_, stretch.size());
    for (int64_t first = depth.begin; first < depth.end; first += kStreamedChain) {
      const Range terms = {first, Min(first + kStreamedChain, depth.end)};
      AddChain(start(kA), start(kB), terms, stretch.size());
    }
    for (int64_t i = 0; i < rows_; ++i) {
      const int64_t offset = start(kC) + loops.rows.OffsetAt(kC, i);
      if (T* const copy = split_.CopyFor(piece)) {
        std::copy_n(sums_.totals().row(i), stretch.size(), copy + offset);
      } else {
        WriteRun(sums_.totals().row(i), product_, dtype_, offset, stretch.size());
      }
    }
  }

 private:
  void AddChain(int64_t in_a, int64_t in_b, Range terms, int64_t width) {
    const Contraction& loops = product_.loops;
    int64_t offsets[kStreamedChain];
    loops.depth.FillOffsets(kB, terms, offsets);
    sums_.AddChain(
        {static_cast<const S*>(product_.a) + in_a, dtype_,
         a_rows_.Refill(loops.rows, kA, {0, rows_}), a_terms_.Refill(loops.depth, kA, terms),
         ChooseDirection(loops.rows, loops.depth, kA)},
        {static_cast<const S*>(product_.b) + in_b, offsets, loops.depth.InnerStride(kB), width});
  }

  const Product& product_;
  DType dtype_;
  int64_t rows_;
  Partition stretches_;
  const SplitSum<T>& split_;
  PositionTable a_rows_, a_terms_;
  StreamedSums<S> sums_;
};

}  // namespace

void MultiplyByStreaming(const Product& product, DType dtype, Context& context) {
  const Arena::Scope scope(context.arena);
  const Contraction& loops = product.loops;
  const int64_t width = loops.columns.back().size;
  const Partition stretches = StreamedStretches(loops.rows.extent(), width);
  const int64_t tasks = loops.batch.extent() * (loops.columns.extent() / width) * stretches.count();
  WithStorageType(dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const SplitSum<ComputeType<S>> split(product, dtype, loops.depth.extent(), tasks,
                                         context.arena);
    context.ParallelForWithScratch(
        tasks * split.pieces.count(), WorkersToWrite(context, WorkOf(loops), dtype),
        [&](Arena& arena) { return Worker<S>(product, dtype, stretches, split, arena); });
    split.Finish(context);
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
