// A few rows of a times a large b, which goes from memory straight to the registers. The usual
// roles are exchanged: a tile of b stays there, and the sums of all rows pass by it.
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/unpacked.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// A tile of b is 6 terms by 2 vectors with 16 registers, and by 4 with 32.
constexpr int kTerms = kTileRows;
// Terms whose factors are packed, and whose sum is added to the total, at a time.
constexpr int kChain = 40 * kTerms;

template <class S>
class Worker {
 public:
  using T = ComputeType<S>;
  static constexpr int kPanel = kTileVectors * kLanes<T>;

  Worker(const Product& product, DType dtype, Partition stretches, const SplitSum<T>& split,
         Arena& arena)
      : product_(product),
        dtype_(dtype),
        rows_(product.loops.rows.extent()),
        stretches_(stretches),
        split_(split),
        a_rows_(arena, rows_),
        a_terms_(arena, kChain),
        factors_(TakeMatrix<T>(arena, rows_, kChain)),
        sums_(TakeMatrix<T>(arena, rows_, RoundUp(stretches.step, kPanel))),
        totals_(TakeMatrix<T>(arena, rows_, RoundUp(stretches.step, kPanel))) {}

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
    Zero(totals_, rows_);
    for (int64_t first = depth.begin; first < depth.end; first += kChain) {
      AddChain(start(kA), start(kB), {first, Min(first + kChain, depth.end)}, stretch.size());
    }
    for (int64_t i = 0; i < rows_; ++i) {
      const int64_t offset = start(kC) + loops.rows.OffsetAt(kC, i);
      if (T* const copy = split_.CopyFor(piece)) {
        std::copy_n(totals_.row(i), stretch.size(), copy + offset);
      } else {
        WriteRun(totals_.row(i), product_, dtype_, offset, stretch.size());
      }
    }
  }

 private:
  void AddChain(int64_t in_a, int64_t in_b, Range terms, int64_t width) {
    const Contraction& loops = product_.loops;
    PackRows<PlainMath<T>>(
        {static_cast<const S*>(product_.a) + in_a, dtype_,
         a_rows_.Refill(loops.rows, kA, {0, rows_}), a_terms_.Refill(loops.depth, kA, terms),
         ChooseDirection(loops.rows, loops.depth, kA)},
        factors_);
    int64_t offsets[kChain];
    loops.depth.FillOffsets(kB, terms, offsets);
    const S* const b = static_cast<const S*>(product_.b) + in_b;
    Zero(sums_, rows_);
    int64_t k = 0;
    for (; k + kTerms <= terms.size(); k += kTerms) AddTerms<kTerms>(b, offsets, k, width);
    for (; k < terms.size(); ++k) AddTerms<1>(b, offsets, k, width);
    for (int64_t i = 0; i < rows_ * sums_.row_stride; i += kLanes<T>) {
      Store(totals_.data + i, Load(totals_.data + i) + Load(sums_.data + i));
    }
  }

  template <int kCount>
  [[gnu::noinline]] void AddTerms(const S* b, const int64_t* offsets, int64_t k,
                                  int64_t width) const {
    const S* from[kCount];
    TF_FUSED_UNROLL
    for (int t = 0; t < kCount; ++t) from[t] = b + offsets[k + t];
    const int64_t ahead = kCount * product_.loops.depth.InnerStride(kB);
    const Matrix<T> factors = factors_.From(0, k), sums = sums_;
    const int64_t rows = rows_;
    const auto add_panel = [&](int64_t j, int64_t count) TF_FUSED_LAMBDA {
      Vec<T> tile[kCount][kTileVectors];
      TF_FUSED_UNROLL
      for (int t = 0; t < kCount; ++t) {
        TF_FUSED_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          if (v * kLanes<T> * sizeof(S) % kCacheLine == 0)
            __builtin_prefetch(from[t] + j + v * kLanes<T> + ahead, 0, 2);
          tile[t][v] = Load(from[t] + j + v * kLanes<T>, count - v * kLanes<T>);
          KeepInRegister(tile[t][v]);
        }
      }
      for (int64_t i = 0; i < rows; ++i) {
        T* const to = sums.row(i) + j;
        Vec<T> own[kTileVectors];
        TF_FUSED_UNROLL
        for (int v = 0; v < kTileVectors; ++v) own[v] = Load(to + v * kLanes<T>);
        TF_FUSED_UNROLL
        for (int t = 0; t < kCount; ++t) {
          const Vec<T> factor = Splat(factors.row(i)[t]);
          TF_FUSED_UNROLL
          for (int v = 0; v < kTileVectors; ++v) own[v] = Accumulate(factor, tile[t][v], own[v]);
        }
        TF_FUSED_UNROLL
        for (int v = 0; v < kTileVectors; ++v) Store(to + v * kLanes<T>, own[v]);
      }
    };
    int64_t j = 0;
    for (; j + kPanel <= width; j += kPanel) add_panel(j, kPanel);
    if (j < width) add_panel(j, width - j);
  }

  const Product& product_;
  DType dtype_;
  int64_t rows_;
  Partition stretches_;
  const SplitSum<T>& split_;
  PositionTable a_rows_, a_terms_;
  Matrix<T> factors_, sums_, totals_;
};

}  // namespace

void MultiplyByStreaming(const Product& product, DType dtype, Context& context) {
  const Arena::Scope scope(context.arena);
  const Contraction& loops = product.loops;
  const int64_t width = loops.columns.back().size;
  // Memory streams best in long runs, but the sums should stay in L1.
  const Partition stretches =
      Partition::AtMost(width, Min(2048, 8192 / loops.rows.extent()), kCacheLine);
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
