// Supplies the kept blocks of a block-sparse operand to the microkernel, as its left operand.
#pragma once

#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/cpu/routes.h"
#include "cc/core/ops/block_einsum/cpu/product.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// Blocks of float32 or float64 are read in place. Blocks of a half type must be converted to words,
// which is called widening here. They are all widened beforehand if several panels use them and
// they fit in the last-level cache, and otherwise each time that one is used.
template <class Math>
class KeptBlocks {
 public:
  using Word = typename Math::Word;

  KeptBlocks(const BlockProduct& product, int64_t panels, int workers, Context& context)
      : a_(product.a),
        size_(product.size()),
        transposed_(product.plan.transposed),
        by_columns_(transposed_ && !kUsesAmx),
        widens_(SizeOf(a_.dtype) != sizeof(Word)),
        stride_(RoundUp(by_columns_ ? size_ : WordsFor<Math>(size_), kLanes<Word>)),
        block_words_(stride_ * (by_columns_ ? WordsFor<Math>(size_) : size_)) {
    if (!widens_) return;
    const int64_t count = a_.shape.DropLast(2).elements();
    const bool once = panels > 2 && SaturatingMul(count, block_words_ * sizeof(Word)) <=
                                        MachineCaches().last_level;
    Report(once ? Route::kBlocksWidenedOnce : Route::kBlocksWidenedOnUse);
    if (once) WidenAll(count, workers, context);
  }

  // One thread's access to the blocks.
  class Reader {
   public:
    Reader(const KeptBlocks& blocks, Arena& arena)
        : blocks_(blocks),
          table_(arena, blocks.size_),
          own_(arena.Take<Word>(blocks.widens_ ? blocks.block_words_ : 0)) {}

    // Whether several blocks can be in use at once. If not, a block is valid only until the next
    // one is asked for.
    bool keeps_all() const { return !blocks_.widens_ || blocks_.widened_; }

    Left<Word> operator[](int64_t block) {
      const KeptBlocks& b = blocks_;
      const Matrix<Word> matrix =
          !b.widens_   ? Matrix<Word>{b.a_.template as<Word>() + block * b.size_ * b.size_, b.size_}
          : b.widened_ ? b.Widened(block)
                       : Widen(block, {own_, b.stride_});
      return b.by_columns_ ? matrix.AsLeftTransposed() : matrix.AsLeft();
    }

    Matrix<Word> Widen(int64_t block, Matrix<Word> to) {
      const int64_t size = blocks_.size_;
      const DType dtype = blocks_.a_.dtype;
      if (!rows_.offsets) rows_ = table_.Fill({{size, {size}}}, kA, {0, size});
      const void* from = ElementAt(blocks_.a_.data, dtype, block * size * size);
      const Block source = blocks_.transposed_ ? Block{from, dtype, {size}, rows_, Along::kLines}
                                               : Block{from, dtype, rows_, {size}, Along::kDepth};
      blocks_.by_columns_ ? PackPanels<Math>(source, to.AsPanels()) : PackRows<Math>(source, to);
      return to;
    }

   private:
    const KeptBlocks& blocks_;
    PositionTable table_;
    Positions rows_ = {};
    Word* own_;
  };

 private:
  Matrix<Word> Widened(int64_t block) const { return {widened_ + block * block_words_, stride_}; }

  void WidenAll(int64_t count, int workers, Context& context) {
    const Partition tasks = {count, CeilDiv(1 << 15, size_ * size_)};
    widened_ = context.arena.Take<Word>(count, block_words_);
    context.ParallelForWithScratch(tasks.count(), workers, [&](Arena& arena) {
      return Task{[&, reader = Reader(*this, arena)](int64_t task) mutable {
        for (int64_t block = tasks[task].begin; block < tasks[task].end; ++block) {
          reader.Widen(block, Widened(block));
        }
      }};
    });
  }

  const Tensor& a_;
  int64_t size_;
  bool transposed_;
  // Whether the microkernel reads a transposed block down its columns. AMX can load only rows, so
  // there packing transposes the block instead.
  bool by_columns_;
  bool widens_;
  int64_t stride_, block_words_;
  Word* widened_ = nullptr;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
