// Packed c = dense a * dense b. Both are first cut into strips, one for each row or column of
// blocks; a kept block is then the product of two strips.
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/cpu/routes.h"
#include "cc/core/ops/block_einsum/cpu/product.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

template <class Math>
class PackedResult {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  explicit PackedResult(const BlockProduct& product)
      : p_(product),
        size_(product.size()),
        width_(RoundUp(size_, kLanes<T>)),
        strips_per_batch_(product.layout.rows + product.layout.columns) {}

  void Run(Context& context) {
    // The depth goes in slabs, and the batch in rounds, whose strips fit the last-level cache.
    const int64_t budget =
        MachineCaches().last_level / 2 / sizeof(Word) / (strips_per_batch_ * width_);
    const Partition slabs = Partition::AtMost(
        p_.plan.depth.extent(), Max(budget, 64) * Math::kDepthPerWord, Math::kDepthPerWord);
    words_ = WordsFor<Math>(slabs.step);
    const Partition rounds = Partition::AtMost(p_.plan.batch.extent(), budget / words_);
    strips_ = context.arena.Take<Word>(rounds.step * words_, strips_per_batch_ * width_);
    keeps_sums_ = slabs.count() > 1;
    sums_ = context.arena.Take<T>(keeps_sums_ ? rounds.step * p_.layout.blocks : 0, size_ * width_);
    workers_ = p_.Workers(context, p_.plan.depth.extent() + kLanes<T>);
    for (int64_t step = 0; step < rounds.count() * slabs.count(); ++step) {
      batches_ = rounds[step / slabs.count()];
      slab_ = slabs[step % slabs.count()];
      PackStrips(p_.a, kA, {0, p_.layout.rows}, context);
      PackStrips(p_.b, kB, {p_.layout.rows, strips_per_batch_}, context);
      MultiplyBlocks(context);
    }
  }

 private:
  Matrix<Word> Strip(int64_t batch, int64_t strip) const {
    return {strips_ + (batch * strips_per_batch_ + strip) * words_ * width_, width_};
  }

  void PackStrips(const Tensor& tensor, Operand operand, Range strips, Context& context) const {
    const Axes& depth = p_.plan.depth;
    const Along along = ChooseDirection(p_.Blocked(), depth, operand);
    // A task reads a few long runs of memory, whichever way they go.
    const Partition down = {slab_.size(), along == Along::kLines ? 16 : 1024};
    const Partition across = {strips.size(), CeilDiv(along == Along::kLines ? 4096 : 256, size_)};
    const int64_t per_batch = down.count() * across.count();
    context.ParallelForWithScratch(batches_.size() * per_batch, workers_, [&](Arena& arena) {
      return Task{[&, line_table = PositionTable(arena, size_),
                   depth_table = PositionTable(arena, down.step)](int64_t task) mutable {
        const int64_t batch = task / per_batch;
        const Range terms = down[task % per_batch / across.count()];
        const Range own = across[task % across.count()];
        const int64_t start = p_.plan.batch.OffsetAt(operand, batches_.begin + batch);
        Block block = {
            nullptr, tensor.dtype, line_table.Fill(p_.Blocked(), operand, {0, size_}),
            depth_table.Fill(depth, operand, {slab_.begin + terms.begin, slab_.begin + terms.end}),
            along};
        for (int64_t i = own.begin; i < own.end; ++i) {
          if (operand == kA ? p_.index.EntriesOf(i).size() == 0 : !p_.index.UsesAny({i, i + 1}))
            continue;
          block.data = ElementAt(tensor.data, tensor.dtype,
                                 start + i * size_ * p_.plan.blocked_stride[operand]);
          PackPanels<Math>(
              block, Strip(batch, strips.begin + i).From(WordsFor<Math>(terms.begin)).AsPanels());
        }
      }};
    });
  }

  void MultiplyBlocks(Context& context) const {
    // Equal numbers of blocks, so uneven rows do not matter.
    const Partition pieces =
        Partition::Into(p_.layout.blocks, CeilDiv(16 * workers_, batches_.size()));
    context.ParallelForWithScratch(batches_.size() * pieces.count(), workers_, [&](Arena& arena) {
      return Task{[&, table = PositionTable(arena, size_),
                   own = arena.Take<T>(size_, width_)](int64_t task) mutable {
        const int64_t batch = task / pieces.count();
        const Range blocks = pieces[task % pieces.count()];
        const int64_t start = p_.plan.batch.OffsetAt(kC, batches_.begin + batch);
        const Positions rows = table.Fill({{size_, {size_}}}, kA, {0, size_});
        for (int64_t block = blocks.begin, row = 0; block < blocks.end; ++block) {
          while (p_.index.EntriesOf(row).end <= block) ++row;
          const Destination to = {ElementAt(p_.c.data, p_.c.dtype, start + block * size_ * size_),
                                  p_.c.dtype,
                                  rows,
                                  {size_}};
          const bool last = slab_.end == p_.plan.depth.extent();
          if (last) PrefetchForWrite(to);
          const Matrix<T> sums = {
              keeps_sums_ ? sums_ + (batch * p_.layout.blocks + block) * size_ * width_ : own,
              width_};
          MultiplyInChains<Math>(Strip(batch, row).AsLeftTransposed(),
                                 Strip(batch, p_.layout.rows + p_.index[block].across).AsPanels(),
                                 sums, size_, size_, WordsFor<Math>(slab_.size()),
                                 slab_.begin == 0 ? Into::kOverwrite : Into::kAdd);
          if (last) WriteSums(sums, to);
        }
      }};
    });
  }

  const BlockProduct& p_;
  int64_t size_, width_, strips_per_batch_;
  int64_t words_ = 0;
  int workers_ = 1;
  bool keeps_sums_ = false;
  Word* strips_ = nullptr;
  T* sums_ = nullptr;
  Range batches_ = {}, slab_ = {};
};

}  // namespace

void MultiplyIntoPacked(const BlockProduct& product, Context& context) {
  Report(Route::kBlocksIntoPacked);
  WithMath(product.c.dtype, [&](auto math) { PackedResult<decltype(math)>(product).Run(context); });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
