// Products with one batch entry in each lane, for a batch label that is innermost in memory (as in
// AlphaFold's triangle products) or for many tiny matrices. Every element of the usual kernel
// becomes a vector, so nothing is broadcast and, for such a label, nothing is transposed.
#include "cc/core/cpu/caches.h"
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// 6 by 4 with 32 registers, and 4 by 3 with 16.
constexpr int kRows = kRegisters == 32 ? 6 : 4;
constexpr int kColumns = kRegisters == 32 ? 4 : 3;
// A task's packed a and its unfinished sums are each at most about this squared, in vectors.
constexpr int64_t kBlockEdge = 256;
// A strip of a this deep stays in L1 while the tiles beside each other use it.
constexpr int64_t kStripWords = 64;

template <class Math>
[[gnu::noinline]] void MultiplyTile(const typename Math::Word* a, const typename Math::Word* b,
                                    Matrix<typename Math::Sum> c, int64_t words, Into into) {
  using T = typename Math::Sum;
  using V = Vec<typename Math::Word>;
  Vec<T> sums[kRows][kColumns] = {};
  for (; words > 0; --words, a += kRows * kLanes<T>, b += kColumns * kLanes<T>) {
    V columns[kColumns];
    TF_FUSED_UNROLL
    for (int j = 0; j < kColumns; ++j) columns[j] = LoadBits<V>(b + j * kLanes<T>);
    TF_FUSED_UNROLL
    for (int i = 0; i < kRows; ++i) {
      V row = LoadBits<V>(a + i * kLanes<T>);
      KeepInRegister(row);
      TF_FUSED_UNROLL
      for (int j = 0; j < kColumns; ++j)
        sums[i][j] = Math::MultiplyAdd(row, columns[j], sums[i][j]);
    }
  }
  StoreTile(sums, c, into);
}

template <class Math>
struct Blocking {
  using T = typename Math::Sum;

  Blocking(const Contraction& loops, const Context& context)
      : lanes{loops.batch.extent(), kLanes<T>},
        depth(Partition::AtMost(loops.depth.extent(), kBlockEdge * Math::kDepthPerWord, 2)),
        words(WordsFor<Math>(depth.step)) {
    const int64_t height = loops.rows.extent(), width = loops.columns.extent();
    const double cycles = (height + 16.0) * (width + 16.0) * loops.depth.extent();
    workers = context.WorkersFor(cycles * lanes.count());
    groups = {lanes.count(), static_cast<int64_t>(1 + 50'000 / cycles)};
    rows = Partition::Into(
        height, Max(CeilDiv(height, kBlockEdge), CeilDiv(workers, groups.count())), kRows);
    columns = Partition::AtMost(width, kBlockEdge, kColumns);
    const int64_t fitting = MachineCaches().level2 / 2 / (words * kVectorBytes);
    column_limit = Partition::AtMost(columns.step, Max(1, fitting), kColumns).step;
  }

  Partition lanes, depth, groups, rows, columns;
  int64_t words, column_limit;
  int workers;
};

template <class Math>
class Worker {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  Worker(const Product& product, DType dtype, const Blocking<Math>& b, Arena& arena)
      : product_(product),
        loops_(product.loops),
        dtype_(dtype),
        blocking_(b),
        lanes_{{arena, kCount}, {arena, kCount}, {arena, kCount}},
        depths_{{arena, b.depth.step}, {arena, b.depth.step}},
        a_rows_(arena.Take<int64_t>(b.rows.step)),
        c_rows_(arena.Take<int64_t>(b.rows.step)),
        b_columns_(arena.Take<int64_t>(b.columns.step)),
        c_columns_(arena.Take<int64_t>(b.columns.step)),
        packed_a_(arena.Take<Word>(b.rows.step * b.words, kCount)),
        packed_b_(arena.Take<Word>(b.column_limit * b.words, kCount)),
        keeps_sums_(b.depth.count() > 1),
        sums_(TakeMatrix<T>(arena, keeps_sums_ ? b.rows.step : kRows, b.columns.step * kCount)) {}

  void Run(int64_t task) {
    const Blocking<Math>& b = blocking_;
    // Neighbouring lanes share cache lines, so they are neighbouring tasks.
    const Range group = b.groups[task % b.groups.count()];
    const int64_t block = task / b.groups.count();
    const Range rows = b.rows[block / b.columns.count()];
    const Range columns = b.columns[block % b.columns.count()];
    height_ = rows.size(), width_ = columns.size();
    loops_.rows.FillOffsets(kA, rows, a_rows_);
    loops_.rows.FillOffsets(kC, rows, c_rows_);
    loops_.columns.FillOffsets(kB, columns, b_columns_);
    loops_.columns.FillOffsets(kC, columns, c_columns_);
    for (int64_t vector = group.begin; vector < group.end; ++vector) {
      for (int64_t step = 0; step < b.depth.count(); ++step) RunStep(b.lanes[vector], step);
    }
  }

 private:
  static constexpr int kCount = kLanes<T>;

  Block BlockOf(const void* data, Operand operand, Range lanes, Range depth) {
    const bool along_depth = loops_.depth.InnerStride(operand) == 1 && depth.size() >= kCount / 2;
    return {data, dtype_, lanes_[operand].Fill(loops_.batch, operand, lanes),
            depths_[operand].Refill(loops_.depth, operand, depth),
            along_depth ? Along::kDepth : Along::kLines};
  }

  // Packs the lines from `first` on as [word][line][lane]. Lines past `count` are zeros.
  static void PackStrip(const Block& block, const int64_t* lines, int64_t first, int64_t count,
                        int size, Word* to) {
    for (int i = 0; i < size; ++i, to += kCount) {
      Block line = block;
      if (first + i < count) {
        line.data = ElementAt(block.data, block.dtype, lines[first + i]);
        PackPanels<Math>(line, {to, 0, size * kCount});
        continue;
      }
      for (int64_t word = 0; word < WordsFor<Math>(block.depth.count); ++word) {
        StoreBits(to + word * size * kCount, Vec<Word>{});
      }
    }
  }

  void RunStep(Range lanes, int64_t step) {
    const Range depth = blocking_.depth[step];
    const int64_t words = WordsFor<Math>(depth.size());
    const Block a = BlockOf(product_.a, kA, lanes, depth),
                b = BlockOf(product_.b, kB, lanes, depth);
    const Positions c_lanes = lanes_[kC].Fill(loops_.batch, kC, lanes);
    for (int64_t first = 0; first < width_; first += blocking_.column_limit) {
      const int64_t count = Min(blocking_.column_limit, width_ - first);
      for (int64_t j = 0; j < count; j += kColumns) {
        PackStrip(b, b_columns_, first + j, width_, kColumns, packed_b_ + j * words * kCount);
      }
      for (int64_t row = 0; row < height_; row += kRows) {
        Word* strip = packed_a_ + row * words * kCount;
        if (first == 0) PackStrip(a, a_rows_, row, height_, kRows, strip);
        const Matrix<T> sums = sums_.From(keeps_sums_ ? row : 0, first * kCount);
        for (int64_t word = 0; word < words; word += kStripWords) {
          for (int64_t j = 0; j < count; j += kColumns) {
            MultiplyTile<Math>(strip + word * kRows * kCount,
                               packed_b_ + (j * words + word * kColumns) * kCount,
                               sums.From(0, j * kCount), Min(kStripWords, words - word),
                               step == 0 && word == 0 ? Into::kOverwrite : Into::kAdd);
          }
        }
        for (int64_t i = 0; i < Min(kRows, height_ - row) && depth.end == blocking_.depth.total;
             ++i) {
          WriteSums(Matrix<T>{sums.row(i), kCount},
                    {ElementAt(product_.c, dtype_, c_rows_[row + i]),
                     dtype_,
                     {count, c_columns_ + first},
                     c_lanes});
        }
      }
    }
  }

  const Product& product_;
  const Contraction& loops_;
  DType dtype_;
  const Blocking<Math>& blocking_;
  PositionTable lanes_[3], depths_[2];
  int64_t *a_rows_, *c_rows_, *b_columns_, *c_columns_;
  Word *packed_a_, *packed_b_;
  bool keeps_sums_;
  Matrix<T> sums_;
  int64_t height_ = 0, width_ = 0;
};

}  // namespace

void MultiplyAlongBatch(const Product& product, DType dtype, Context& context) {
  WithMath(dtype, [&](auto math) {
    using Math = decltype(math);
    const Blocking<Math> blocking(product.loops, context);
    context.ParallelForWithScratch(
        blocking.groups.count() * blocking.rows.count() * blocking.columns.count(),
        blocking.workers,
        [&](Arena& arena) { return Worker<Math>(product, dtype, blocking, arena); });
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
