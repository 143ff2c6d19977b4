// Supplies the operands a and b of the packed route, one block at a time, in the form that the
// microkernel reads.
#pragma once

#include "cc/core/cpu/matmul/blocking.h"
#include "cc/core/cpu/matmul/wanted_lines.h"
#include "cc/core/cpu/routes.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// Where batch entry `batch` starts in `data`, which is the given operand or laid out like it.
template <class Byte>
Byte* AtBatch(Byte* data, DType dtype, const Product& product, Operand operand, int64_t batch) {
  return data ? ElementAt(data, dtype, product.loops.batch.OffsetAt(operand, batch)) : nullptr;
}

// Whether the microkernel can multiply the block's elements as they are, without widening them.
template <class Math>
bool HoldsWords(const Block& block) {
  return SizeOf(block.dtype) == sizeof(typename Math::Word) && block.depth.count > 0;
}

template <class Word>
Word* FirstWordOf(const Block& block) {
  return static_cast<Word*>(const_cast<void*>(block.data)) + block.lines.offset(0) +
         block.depth.offset(0);
}

// The work that a task does with one packed block of b: all the task's rows, by one block of
// columns, over one block of depth.
struct Piece {
  const Product* product;
  ResultBlock result;
  // These are indices into `product`, not into all the joined products.
  Range columns, depth;
  // Where `columns` start among the task's columns. If it is 0, the piece starts a new block of a.
  int64_t first_column;
  Into into;
  // Whether this is the last block of depth, so that the piece writes its sums to the result.
  bool writes;
};

// Supplies a, strip by strip. Rows are packed just before their first use, so that they are still
// in the cache for it.
template <class Math>
class StripsOfA {
 public:
  using Word = typename Math::Word;

  StripsOfA(const Blocking<Math>& blocking, Arena& arena)
      : blocking_(blocking),
        // A short task packs all its rows at once. Otherwise its last few rows would leave too
        // little time to prefetch the next piece.
        chunk_(blocking.rows.step < 2 * kPackRows ? blocking.rows.step : kPackRows),
        next_(WantedLines::ForWords<Word>(arena, chunk_ * blocking.depth_words)),
        row_table_(arena, blocking.rows.step),
        depth_table_(arena, blocking.depth_limit),
        keeps_all_(blocking.all_columns.CountBlocks({0, kMaxSize}, blocking.column_limit) > 1),
        packed_(TakeMatrix<Word>(arena, keeps_all_ ? blocking.rows.step : chunk_,
                                 blocking.depth_words)) {}

  // Moves to `piece`. `following` is the task's next piece, or null, and must stay alive while this
  // piece's strips are in use.
  void Select(const Piece& piece, const Piece* following) {
    following_ = following;
    if (piece.first_column > 0) return;
    product_ = piece.product, result_ = piece.result, rows_ready_ = 0;
    block_ = BlockOf(piece);
    in_place_ = CanBeReadInPlace() ? InPlace() : Left<Word>{};
  }

  // Returns the strip that starts at `row`. The first requests for the strips must come in order.
  Left<Word> Strip(int64_t row) {
    if (row == rows_ready_) PrepareMoreRows();
    if (row % chunk_ == 0) WantRowsFrom(row + chunk_);
    if (!in_place_.data) return Packed(row).AsLeft();
    return {in_place_.data + row * in_place_.row_stride, in_place_.row_stride,
            in_place_.depth_stride};
  }

  // The lines that are read next, for the microkernel to prefetch.
  WantedLines& next() { return next_; }

 private:
  Block BlockOf(const Piece& piece) {
    const Contraction& loops = piece.product->loops;
    return {AtBatch(piece.product->a, blocking_.dtype, *piece.product, kA, piece.result.batch),
            blocking_.dtype,
            row_table_.Refill(loops.rows, kA, blocking_.RealRows(piece.result.rows)),
            depth_table_.Refill(loops.depth, kA, piece.depth),
            ChooseDirection(loops.rows, loops.depth, kA)};
  }

  Block RowsFrom(Block block, int64_t first) const {
    block.lines = block.lines.Slice({first, Min(first + chunk_, block.lines.count)});
    return block;
  }

  // Lists the rows from `row` on for prefetching or, past the last row, the next piece's first
  // rows.
  void WantRowsFrom(int64_t row) {
    if (row < result_.rows.size()) {
      if (row == rows_ready_) next_.List(RowsFrom(block_, row));
    } else if (following_ && following_->first_column == 0) {
      // All of this block's rows are packed by now, so BlockOf may overwrite their tables.
      next_.List(RowsFrom(BlockOf(*following_), 0));
    }
  }

  // Whether the microkernel should read a straight from its tensor, without packing.
  bool CanBeReadInPlace() const {
    const Contraction& loops = product_->loops;
    if (!HoldsWords<Math>(block_) || loops.rows.size() > 1 || blocking_.products.sums_columns) {
      return false;
    }
    const int64_t row_stride = loops.rows.InnerStride(kA), width = loops.columns.extent();
    if (block_.depth.runs[0] == block_.depth.count) {
      // With a stride of 4096 bytes, all rows fall into one set of the L1 cache. That set holds the
      // rows of a wide tile, but not those of a narrow one, which is twice as tall.
      return row_stride * sizeof(Word) % 4096 != 0 || 2 * width > kPanelWidth<Math>;
    }
    // Reading a transposed a in place costs a cache line for each word of depth. That is cheaper
    // than transposing it, if few panels use it and the hardware prefetcher can follow the stride.
    return row_stride == 1 && loops.depth.size() == 1 && width <= 8 * kPanelWidth<Math> &&
           loops.depth.InnerStride(kA) * sizeof(Word) <= 2048;
  }

  Left<Word> InPlace() const {
    Report(Route::kPackedLeftInPlace);
    const Contraction& loops = product_->loops;
    return {FirstWordOf<Word>(block_), loops.rows.InnerStride(kA), loops.depth.InnerStride(kA)};
  }

  Matrix<Word> Packed(int64_t row) const { return packed_.From(keeps_all_ ? row : row % chunk_); }

  void PrepareMoreRows() {
    const int64_t first = std::exchange(rows_ready_, rows_ready_ + chunk_);
    if (in_place_.data) return;
    const Block rows = RowsFrom(block_, first);
    PackRows<Math>(rows, Packed(first));
    const int64_t end = first + rows.lines.count;
    if (end < Min(rows_ready_, result_.rows.size())) FillWithOnes(Packed(end).data);
  }

  // Fills the extra row of a whose products are the column sums of b.
  void FillWithOnes(Word* row) const {
    constexpr uint32_t kTwoBFloat16Ones = 0x3F803F80;
    std::fill_n(row, WordsFor<Math>(block_.depth.count),
                Math::kDepthPerWord == 2 ? kTwoBFloat16Ones : 1);
  }

  const Blocking<Math>& blocking_;
  // How many rows are packed, or prefetched, at a time.
  int64_t chunk_;
  WantedLines next_;
  PositionTable row_table_, depth_table_;
  // Whether all packed rows are kept, because another block of columns will use them again.
  bool keeps_all_;
  Matrix<Word> packed_;

  const Product* product_ = nullptr;
  const Piece* following_ = nullptr;
  ResultBlock result_ = {};
  Block block_ = {};
  Left<Word> in_place_ = {};
  int64_t rows_ready_ = 0;
};

// Supplies b, in blocks that fit in part of the L2 cache.
template <class Math>
class PanelsOfB {
 public:
  using Word = typename Math::Word;

  PanelsOfB(const Blocking<Math>& blocking, Arena& arena)
      : dtype_(blocking.dtype),
        next_(WantedLines::ForWords<Word>(arena, blocking.column_limit * blocking.depth_words)),
        column_table_(arena, blocking.column_limit),
        depth_table_(arena, blocking.depth_limit),
        packed_(arena.Take<Word>(blocking.column_limit, blocking.depth_words)) {}

  // Prepares the block of `piece`, and lists that of `following`, if any, for prefetching.
  void Pack(const Piece& piece, const Piece* following) {
    const Block block = BlockOf(piece);
    const Axes& depth = piece.product->loops.depth;
    if (CanBeReadInPlace(block, depth)) {
      Report(Route::kPackedRightInPlace);
      panels_ = Matrix<Word>{FirstWordOf<Word>(block), depth.InnerStride(kB)}.AsPanels();
    } else {
      panels_ = {packed_, WordsFor<Math>(block.depth.count) * kPanel, kPanel};
      PackPanels<Math>(block, panels_);
    }
    following ? next_.List(BlockOf(*following)) : next_.Clear();
  }

  Panels<Word> From(int64_t column) const {
    return {panels_.data + column / kPanel * panels_.panel_stride, panels_.panel_stride,
            panels_.depth_stride};
  }

  // The lines that are read next, for the microkernel to prefetch.
  WantedLines& next() { return next_; }

 private:
  static constexpr int kPanel = kPanelWidth<Math>;

  // Whether packing can be skipped. A block of whole vectors that is nearly dense in memory fits
  // the caches as well as a packed copy would.
  static bool CanBeReadInPlace(const Block& block, const Axes& depth) {
    const int64_t stride = depth.InnerStride(kB), width = block.lines.count;
    return HoldsWords<Math>(block) && depth.size() == 1 && block.lines.runs[0] == width &&
           (width | stride) % kLanes<Word> == 0 && stride <= 2 * width;
  }

  Block BlockOf(const Piece& piece) {
    const Contraction& loops = piece.product->loops;
    return {AtBatch(piece.product->b, dtype_, *piece.product, kB, piece.result.batch), dtype_,
            column_table_.Refill(loops.columns, kB, piece.columns),
            depth_table_.Refill(loops.depth, kB, piece.depth),
            ChooseDirection(loops.columns, loops.depth, kB)};
  }

  DType dtype_;
  WantedLines next_;
  PositionTable column_table_, depth_table_;
  Word* packed_;
  Panels<Word> panels_ = {};
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
