// Computes one task's product for one expert, with the matrix engine's packed or streaming kernel.
// Every dimension of every tensor is addressed through a table of offsets, so scattered rows are
// read and written where they lie.
#pragma once

#include "cc/core/cpu/matmul/blocking.h"
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/route.h"
#include "cc/core/cpu/matmul/thin/streamed_sums.h"
#include "cc/core/cpu/matmul/wanted_lines.h"

namespace tf_fused::cpu::TF_FUSED_ISA::experts {

// The sizes of a product. The classes below size their scratch by those of the largest one.
struct Extents {
  int64_t rows, depth, columns;
};

inline Block Slice(Block block, Range lines, Range depth) {
  block.lines = block.lines.Slice(lines);
  block.depth = block.depth.Slice(depth);
  return block;
}

// A product that packs both operands. The order of each sum depends on the depth alone.
template <class Math>
class PackedProduct {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  PackedProduct(Extents most, Arena& arena)
      : most_rows_(RoundUp(Clamp(most.rows, 1, kBlockEdge), kStripRows)),
        most_words_(RoundUp(WordsFor<Math>(Clamp(most.depth, 1, kDepthLimit)), kLanes<T>)),
        most_columns_(RoundUp(Clamp(most.columns, 1, kBlockEdge), kPanel)),
        words_of_b_(Clamp(BytesForPackedB() / sizeof(Word), kPanel * most_words_,
                          most_columns_ * most_words_)),
        a_(TakeMatrix<Word>(arena, most_rows_, most_words_).data),
        b_(arena.Take<Word>(words_of_b_)),
        sums_(most.depth > kDepthLimit ? arena.Take<T>(most_rows_, most_columns_)
                                       : arena.Take<T>(kStripRows, kTileWidth)),
        next_a_(WantedLines::ForWords<Word>(arena, kPackRows * most_words_)),
        next_b_(WantedLines::ForWords<Word>(arena, words_of_b_)) {}

  // Writes a * b to `to`. `next_b`, if given, is the data of the b that is likely to come next, and
  // is laid out like this one.
  void Multiply(const Block& a, const Block& b, const Destination& to,
                const void* next_b = nullptr) {
    Report(Route::kExpertsPacked);
    const Partition depths =
        Partition::AtMost(a.depth.count, kDepthLimit, kLanes<T> * Math::kDepthPerWord);
    keeps_sums_ = depths.count() > 1;
    if (keeps_sums_) Report(Route::kExpertsKeptSums);
    const Partition rows = Partition::AtMost(a.lines.count, most_rows_, kStripRows);
    const Partition columns =
        Partition::AtMost(b.lines.count, keeps_sums_ ? most_columns_ : b.lines.count, kPanel);
    // An empty sum has one step too, which writes the bias or zeros.
    const int64_t steps = Max(1, depths.count());
    for (int64_t i = 0; i < rows.count(); ++i) {
      for (int64_t j = 0; j < columns.count(); ++j) {
        const Destination block = TF_FUSED_ISA::Slice(to, rows[i], columns[j]);
        for (int64_t k = 0; k < steps; ++k) {
          AddStep(Slice(a, rows[i], depths[k]), Slice(b, columns[j], depths[k]),
                  k ? Into::kAdd : Into::kOverwrite, k + 1 == steps ? &block : nullptr,
                  k + 1 == steps ? next_b : nullptr);
        }
      }
    }
  }

 private:
  static constexpr int kPanel = kPanelWidth<Math>;
  static constexpr int kTileWidth = Blocking<Math>::kTileWidth;
  static constexpr int64_t kDepthLimit = kBlockEdge * Math::kDepthPerWord;

  // Multiplies one block of the depth. `to` is null except for the last, which writes the result.
  void AddStep(const Block& a, const Block& b, Into into, const Destination* to,
               const void* next_b) {
    const int64_t height = a.lines.count, words = WordsFor<Math>(a.depth.count);
    const Range depth = {0, a.depth.count};
    const Matrix<Word> packed_a = {a_, PaddedStride<Word>(words)};
    const Partition blocks =
        Partition::AtMost(b.lines.count, words_of_b_ / Max(1, words) / kPanel * kPanel, kPanel);
    for (int64_t block = 0; block < blocks.count(); ++block) {
      const Range columns = blocks[block];
      PackPanels<Math>(Slice(b, columns, depth), PanelsFrom(0, words));
      const bool is_last = block + 1 == blocks.count();
      Block next = Slice(b, blocks[is_last ? 0 : block + 1], depth);
      if (is_last) next.data = next_b;
      next.data ? next_b_.List(next) : next_b_.Clear();
      for (int64_t row = 0; row < height; row += kStripRows) {
        // Rows are packed just before their first use, and kept only if more columns follow.
        const Matrix<Word> strip = packed_a.From(blocks.count() > 1 ? row : row % kPackRows);
        if (block == 0 && row % kPackRows == 0) {
          const int64_t end = Min(row + kPackRows, height);
          PackRows<Math>(Slice(a, {row, end}, depth), strip);
          next_a_.List(Slice(a, {end, Min(end + kPackRows, height)}, depth));
        }
        const bool b_is_due = height - row <= kRowsBeforeNextB;
        for (int64_t column = columns.begin; column < columns.end; column += kTileWidth) {
          AddTile(strip.AsLeft(), PanelsFrom(column - columns.begin, words), words,
                  {row, Min(row + kStripRows, height)},
                  {column, Min(column + kTileWidth, columns.end)}, into, to, a.dtype,
                  (next_a_.empty() && b_is_due ? next_b_ : next_a_).wanted);
        }
      }
    }
  }

  void AddTile(Left<Word> a, Panels<Word> b, int64_t words, Range rows, Range columns, Into into,
               const Destination* block, DType dtype, Wanted& wanted) {
    const Matrix<T> sums = keeps_sums_
                               ? Matrix<T>{sums_, most_columns_}.From(rows.begin, columns.begin)
                               : Matrix<T>{sums_, kTileWidth};
    const auto multiply = [&](const Destination* to) TF_FUSED_LAMBDA {
      MultiplyInChains<Math>(a, b, sums, rows.size(), columns.size(), words, into, &wanted, to);
    };
    if (!block) return multiply(nullptr);
    const Destination to = TF_FUSED_ISA::Slice(*block, rows, columns);
    PrefetchForWrite(to);
    // The microkernel writes only the operands' type, so other types go through `sums`.
    if (to.dtype == dtype) return multiply(&to);
    multiply(nullptr);
    WriteSums(sums, to);
  }

  Panels<Word> PanelsFrom(int64_t column, int64_t words) const {
    return {b_ + column * words, words * kPanel, kPanel};
  }

  int64_t most_rows_, most_words_, most_columns_, words_of_b_;
  Word *a_, *b_;
  T* sums_;
  WantedLines next_a_, next_b_;
  bool keeps_sums_ = false;
};

// A product that reads b in place, without packing it. It suits a few rows of a, as in decoding,
// and needs the columns of b to be adjacent in memory.
template <class S>
class StreamedProduct {
 public:
  static bool Suits(Extents product) {
    return product.rows <= kMostStreamedRows && product.depth >= 8 * product.rows &&
           product.columns >= 64;
  }

  StreamedProduct(Extents most, Arena& arena)
      : sums_(Min(most.rows, kMostStreamedRows), Min(most.columns, kLongestStreamed), arena) {}

  void Multiply(const Block& a, const Block& b, const Destination& to) {
    Report(Route::kExpertsStreamed);
    const Range rows = {0, a.lines.count};
    const Partition stretches = StreamedStretches(rows.size(), b.lines.count);
    const Partition chains = {a.depth.count, kStreamedChain};
    for (int64_t j = 0; j < stretches.count(); ++j) {
      const Range columns = stretches[j];
      sums_.Start(rows.size(), columns.size());
      for (int64_t k = 0; k < chains.count(); ++k) {
        sums_.AddChain(Slice(a, rows, chains[k]),
                       {static_cast<const S*>(b.data) + b.lines.offset(columns.begin),
                        b.depth.offsets + chains[k].begin, b.depth.offset(1), columns.size()});
      }
      WriteSums(sums_.totals(), TF_FUSED_ISA::Slice(to, rows, columns));
    }
  }

 private:
  StreamedSums<S> sums_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::experts
