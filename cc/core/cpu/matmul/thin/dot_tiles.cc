// The dot-tile route, which multiplies a large operand that is contiguous along the sum by a narrow
// one. Vectors run along the sum, so the large operand needs no packing, and no lane is idle
// however narrow the other is. In this file a is the large operand.
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// A tile is 4 rows by 6 columns with 32 registers (24 hold sums, 6 hold b and 1 holds a), and 4 by
// 3 with 16.
constexpr int kRows = 4;
constexpr int kColumns = 3 * kRegisters / 16;
// How many rows have their results rounded and written together.
constexpr int kGroup = 64;

// One thread's buffers, and the code that runs a task in them.
template <class Math, class S>
class Worker {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  // `swapped` says that a and b were exchanged to make a the large one. The bias and the mask still
  // follow the columns and the rows of the original product.
  Worker(const Product& product, bool swapped, DType dtype, Partition batches, Partition rows,
         Arena& arena)
      : product_(product),
        swapped_(swapped),
        dtype_(dtype),
        batches_(batches),
        rows_(rows),
        columns_(product.loops.columns.extent()),
        depth_(product.loops.depth.extent()),
        a_rows_(arena, kGroup),
        c_rows_(arena, kGroup),
        b_columns_(arena, columns_),
        c_columns_(arena, columns_),
        b_depth_(arena, depth_),
        b_(TakeMatrix<Word>(arena, columns_, WordsFor<Math>(depth_))),
        sums_(TakeMatrix<T>(arena, columns_, kGroup)) {}

  void Run(int64_t task) {
    const Contraction& loops = product_.loops;
    const Range batches = batches_[task / rows_.count()], rows = rows_[task % rows_.count()];
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) {
      PackRows<Math>({static_cast<const S*>(product_.b) + loops.batch.OffsetAt(kB, batch), dtype_,
                      b_columns_.Refill(loops.columns, kB, {0, columns_}),
                      b_depth_.Refill(loops.depth, kB, {0, depth_}),
                      ChooseDirection(loops.columns, loops.depth, kB)},
                     b_);
      for (int64_t first = rows.begin; first < rows.end; first += kGroup) {
        const Range group = {first, Min(first + kGroup, rows.end)};
        Multiply(static_cast<const S*>(product_.a) + loops.batch.OffsetAt(kA, batch),
                 a_rows_.Refill(loops.rows, kA, group));
        Write(batch, group);
      }
    }
  }

 private:
  static constexpr int kStep = kLanes<T> * Math::kDepthPerWord;

  TF_FUSED_INLINE static Vec<Word> LoadWords(const S* from, int64_t count) {
    if constexpr (Math::kDepthPerWord == 2) {
      return BitCast<Vec<Word>>(LoadBits<Vec<uint16_t>>(from, count));
    } else {
      return Load(from, count);
    }
  }

  void Multiply(const S* a, const Positions& rows) const {
    const int64_t tiles = CeilDiv(columns_, kColumns);
    // Each tile prefetches two of the next kRows rows, which keeps memory busy all the time.
    const int64_t ahead = kRows * product_.loops.rows.InnerStride(kA);
    for (int64_t row = 0; row < rows.count; row += kRows) {
      const S* from[kRows];
      for (int r = 0; r < kRows; ++r) from[r] = a + rows.offset(Min(row + r, rows.count - 1));
      for (int64_t i = 0; i < tiles; ++i) {
        const int64_t first = 2 * i % kRows;
        const S* wanted[2] = {from[first] + ahead, from[first + 1] + ahead};
        MultiplyTile(from, wanted, row, {i * columns_ / tiles, (i + 1) * columns_ / tiles});
      }
    }
  }

  template <int kWidth = kColumns>
  [[gnu::noinline]] void MultiplyTile(const S* const (&a)[kRows], const S* const (&wanted)[2],
                                      int64_t row, Range columns) const {
    if constexpr (kWidth > 1) {
      if (columns.size() < kWidth) return MultiplyTile<kWidth - 1>(a, wanted, row, columns);
    }
    const Matrix<Word> b = b_.From(columns.begin);
    Vec<T> sums[kWidth][kRows] = {};
    const auto add = [&](int64_t k, int64_t count) TF_FUSED_LAMBDA {
      Vec<Word> factors[kWidth];
      TF_FUSED_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        factors[j] = LoadBits<Vec<Word>>(b.row(j) + k / Math::kDepthPerWord);
        KeepInRegister(factors[j]);
      }
      TF_FUSED_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Vec<Word> words = LoadWords(a[r] + k, count);
        KeepInRegister(words);
        TF_FUSED_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          sums[j][r] = Math::MultiplyAdd(words, factors[j], sums[j][r]);
        }
      }
    };
    const int64_t depth = depth_, whole = depth / kStep * kStep;
    if (whole < depth) add(whole, depth - whole);
    for (int64_t k = 0; k < whole; k += kStep) {
      __builtin_prefetch(wanted[0] + k, 0, 2);
      __builtin_prefetch(wanted[1] + k, 0, 2);
      add(k, kStep);
    }
    constexpr int kAtOnce = Min(kRows, kLanes<T>);
    TF_FUSED_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      TF_FUSED_UNROLL
      for (int r = 0; r < kRows; r += kAtOnce) {
        const Vec<T> totals = SumEach<kAtOnce>(sums[j] + r);
        std::memcpy(sums_.row(columns.begin + j) + row + r, &totals, kAtOnce * sizeof(T));
      }
    }
  }

  void Write(int64_t batch, Range rows) {
    const Contraction& loops = product_.loops;
    const Course down = {0, 1, 0}, along = {rows.begin, 0, 1};
    WriteSums(sums_, DestinationIn(product_, dtype_, loops.batch.OffsetAt(kC, batch),
                                   c_columns_.Refill(loops.columns, kC, {0, columns_}),
                                   c_rows_.Refill(loops.rows, kC, rows), swapped_ ? down : along,
                                   swapped_ ? along : down));
  }

  const Product& product_;
  bool swapped_;
  DType dtype_;
  Partition batches_, rows_;
  int64_t columns_, depth_;
  PositionTable a_rows_, c_rows_, b_columns_, c_columns_, b_depth_;
  Matrix<Word> b_;
  // The sums of a group of rows, transposed: it has one row for each column of the result.
  Matrix<T> sums_;
};

}  // namespace

void MultiplyByDotTiles(const Product& given, DType dtype, Context& context) {
  const bool swaps = given.loops.rows.extent() < given.loops.columns.extent();
  Product product = given;
  if (swaps) product.loops = given.loops.Transposed(), std::swap(product.a, product.b);
  const Contraction& loops = product.loops;
  const int64_t batch = loops.batch.extent(), height = loops.rows.extent();
  const double elements = static_cast<double>(batch) * height * loops.depth.extent();
  const int workers = context.WorkersFor(elements * (4 + loops.columns.extent()) / kLanes<float>);
  // Each task packs b again, so it takes at least two groups of rows to repay that.
  const Partition batches = Partition::Into(batch, 8 * workers);
  const Partition rows = Partition::Into(height, CeilDiv(8 * workers, batch), 2 * kGroup);
  WithMath(dtype, [&](auto math) {
    WithOperandType<decltype(math)>(dtype, [&](auto tag) {
      context.ParallelForWithScratch(batches.count() * rows.count(), workers, [&](Arena& arena) {
        return Worker<decltype(math), TF_FUSED_TYPE_OF(tag)>(product, swaps, dtype, batches, rows,
                                                             arena);
      });
    });
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
