// The two operands of the packed route, one block at a time, as the microkernel reads them.
#pragma once

#include "cc/core/cpu/matmul/blocking.h"
#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/cpu/routes.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// Where batch entry `batch` starts in `data`, which is the given operand or laid out like it.
template <class Byte>
Byte* AtBatch(Byte* data, DType dtype, const Product& product, Operand operand, int64_t batch) {
  return data ? ElementAt(data, dtype, product.loops.batch.OffsetAt(operand, batch)) : nullptr;
}

// Asks for what follows `block`, each of whose elements is used `uses` times.
inline void WantNext(const Block& block, const Product& product, Operand operand, int64_t uses,
                     Wanted& wanted) {
  const void* data = operand == kA ? product.a : product.b;
  if (!data || uses >= kManyUses) return;
  WantWhatFollows(block, ElementAt(data, block.dtype, product.loops.Reach(operand)), wanted);
}

// a, strip by strip. Rows are packed just before their first use, so they are still in cache for
// it.
template <class Math>
class StripsOfA {
 public:
  using Word = typename Math::Word;

  StripsOfA(const Blocking<Math>& blocking, Arena& arena)
      : blocking_(blocking),
        row_table_(arena, blocking.rows.step),
        depth_table_(arena, blocking.depth_limit),
        keeps_all_(blocking.all_columns.CountBlocks({0, kMaxSize}, blocking.column_limit) > 1),
        packed_(TakeMatrix<Word>(arena, keeps_all_ ? blocking.rows.step : kPackRows,
                                 blocking.depth_words)) {}

  void Select(const Product& product, const ResultBlock& result, Range depth) {
    const Contraction& loops = product.loops;
    product_ = &product, result_ = result, rows_ready_ = 0;
    block_ = {AtBatch(product.a, blocking_.dtype, product, kA, result.batch), blocking_.dtype,
              row_table_.Refill(loops.rows, kA, blocking_.RealRows(result.rows)),
              depth_table_.Refill(loops.depth, kA, depth),
              ChooseDirection(loops.rows, loops.depth, kA)};
    in_place_ = IsPackedAlready() ? InPlace() : Matrix<Word>{};
  }

  // Strips are first asked for in order.
  Left<Word> Strip(int64_t row) {
    if (row == rows_ready_) PrepareMoreRows();
    return (in_place_.data ? in_place_.From(row) : Packed(row)).AsLeft();
  }

  Wanted wanted;

 private:
  bool IsPackedAlready() const {
    const Contraction& loops = product_->loops;
    const bool holds_words = SizeOf(block_.dtype) == sizeof(Word);
    const bool is_row_major = loops.rows.size() <= 1 && block_.depth.count > 0 &&
                              block_.depth.runs[0] == block_.depth.count;
    // A strip's rows must not all fall into one set of the L1 cache. A tile's rows fit there.
    const bool rows_collide = loops.rows.InnerStride(kA) * sizeof(Word) % 4096 == 0 &&
                              2 * loops.columns.extent() <= kPanelWidth<Math>;
    return holds_words && is_row_major && !rows_collide && !blocking_.products.sums_columns;
  }

  Matrix<Word> InPlace() const {
    Report(Route::kPackedLeftInPlace);
    Word* data = static_cast<Word*>(const_cast<void*>(block_.data));
    return {data + block_.lines.offset(0) + block_.depth.offset(0),
            product_->loops.rows.InnerStride(kA)};
  }

  Matrix<Word> Packed(int64_t row) const {
    return packed_.From(keeps_all_ ? row : row % kPackRows);
  }

  void PrepareMoreRows() {
    const int64_t first = std::exchange(rows_ready_, rows_ready_ + kPackRows);
    Block rows = block_;
    rows.lines = block_.lines.Slice({first, Min(rows_ready_, block_.lines.count)});
    if (!in_place_.data) {
      PackRows<Math>(rows, Packed(first));
      const int64_t end = first + rows.lines.count;
      if (end < Min(rows_ready_, result_.rows.size())) FillWithOnes(Packed(end).data);
    }
    WantNext(rows, *product_, kA, result_.columns.size(), wanted);
  }

  // The row whose products are the column sums.
  void FillWithOnes(Word* row) const {
    constexpr uint32_t kTwoBFloat16Ones = 0x3F803F80;
    std::fill_n(row, WordsFor<Math>(block_.depth.count),
                Math::kDepthPerWord == 2 ? kTwoBFloat16Ones : 1);
  }

  const Blocking<Math>& blocking_;
  PositionTable row_table_, depth_table_;
  // Whether a second block of columns will come back to the same rows.
  bool keeps_all_;
  Matrix<Word> packed_;

  const Product* product_ = nullptr;
  ResultBlock result_ = {};
  Block block_ = {};
  Matrix<Word> in_place_ = {};
  int64_t rows_ready_ = 0;
};

// b, in blocks that take part of L2.
template <class Math>
class PanelsOfB {
 public:
  using Word = typename Math::Word;

  PanelsOfB(const Blocking<Math>& blocking, Arena& arena)
      : dtype_(blocking.dtype),
        column_table_(arena, blocking.column_limit),
        depth_table_(arena, blocking.depth_limit),
        packed_(arena.Take<Word>(blocking.column_limit, blocking.depth_words)) {}

  void Pack(const Product& product, const ResultBlock& result, Range columns, Range depth) {
    const Contraction& loops = product.loops;
    const Block block = {AtBatch(product.b, dtype_, product, kB, result.batch), dtype_,
                         column_table_.Refill(loops.columns, kB, columns),
                         depth_table_.Refill(loops.depth, kB, depth),
                         ChooseDirection(loops.columns, loops.depth, kB)};
    words_ = WordsFor<Math>(depth.size());
    PackPanels<Math>(block, From(0));
    WantNext(block, product, kB, result.rows.size(), wanted);
  }

  Panels<Word> From(int64_t column) const {
    return {packed_ + column * words_, words_ * kPanelWidth<Math>, kPanelWidth<Math>};
  }

  Wanted wanted;

 private:
  DType dtype_;
  PositionTable column_table_, depth_table_;
  Word* packed_;
  int64_t words_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
