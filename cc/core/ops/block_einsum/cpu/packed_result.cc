// Computes the kept blocks of a block-sparse c from a dense a and a dense b. Here a strip is the
// part of a that belongs to one row of blocks, or the part of b that belongs to one column of
// blocks. Each kept block is the product of two strips. All of b's strips are packed first. A strip
// of a is packed by the task that uses it, and so stays in L2.
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/wanted_lines.h"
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
        strips_per_batch_(product.layout.columns) {}

  void Run(Context& context) {
    // The depth is cut into slabs and the batch into rounds, so that the strips of b for one slab
    // of one round fit in the last-level cache.
    const int64_t budget =
        MachineCaches().last_level / 2 / sizeof(Word) / (strips_per_batch_ * width_);
    const Partition slabs = Partition::AtMost(p_.plan.depth.extent(),
                                              Clamp(budget, 64, kLongestSlab) * Math::kDepthPerWord,
                                              Math::kDepthPerWord);
    words_ = WordsFor<Math>(slabs.step);
    const Partition rounds = Partition::AtMost(p_.plan.batch.extent(), budget / words_);
    strips_ = context.arena.Take<Word>(rounds.step * words_, strips_per_batch_ * width_);
    keeps_sums_ = slabs.count() > 1;
    sums_ = context.arena.Take<T>(keeps_sums_ ? rounds.step * p_.layout.blocks : 0, size_ * width_);
    workers_ = p_.Workers(context, p_.plan.depth.extent() + kLanes<T>);
    for (int64_t step = 0; step < rounds.count() * slabs.count(); ++step) {
      batches_ = rounds[step / slabs.count()];
      slab_ = slabs[step % slabs.count()];
      PackStripsOfB(context);
      MultiplyBlocks(context);
    }
  }

 private:
  // The most words of depth in a slab. It bounds the size of a task's strip of a.
  static constexpr int64_t kLongestSlab = 512;

  Matrix<Word> Strip(int64_t batch, int64_t strip) const {
    return {strips_ + (batch * strips_per_batch_ + strip) * words_ * width_, width_};
  }

  void PackStripsOfB(Context& context) const {
    const Axes& depth = p_.plan.depth;
    const Along along = ChooseDirection(p_.Blocked(), depth, kB);
    // The tasks are cut so that each reads a few long runs of memory, whichever way b is
    // contiguous.
    const Partition down = {slab_.size(), along == Along::kLines ? 16 : 1024};
    const Partition across = {strips_per_batch_,
                              CeilDiv(along == Along::kLines ? 4096 : 256, size_)};
    const int64_t per_batch = down.count() * across.count();
    context.ParallelForWithScratch(batches_.size() * per_batch, workers_, [&](Arena& arena) {
      return Task{[&, line_table = PositionTable(arena, size_),
                   depth_table = PositionTable(arena, down.step)](int64_t task) mutable {
        const int64_t batch = task / per_batch;
        const Range terms = down[task % per_batch / across.count()];
        const Range own = across[task % across.count()];
        const int64_t start = p_.plan.batch.OffsetAt(kB, batches_.begin + batch);
        Block block = {
            nullptr, p_.b.dtype, line_table.Fill(p_.Blocked(), kB, {0, size_}),
            depth_table.Fill(depth, kB, {slab_.begin + terms.begin, slab_.begin + terms.end}),
            along};
        for (int64_t i = own.begin; i < own.end; ++i) {
          if (!p_.index.UsesAny({i, i + 1})) continue;
          block.data =
              ElementAt(p_.b.data, p_.b.dtype, start + i * size_ * p_.plan.blocked_stride[kB]);
          PackPanels<Math>(block, Strip(batch, i).From(WordsFor<Math>(terms.begin)).AsPanels());
        }
      }};
    });
  }

  // One thread's scratch.
  struct Room {
    PositionTable lines, depth, rows_of_block;
    // The packed strip of a. It is stored transposed, except with AMX, which can load only rows.
    Matrix<Word> strip;
    WantedLines next_strip;
    T* sums;
  };

  void MultiplyBlocks(Context& context) const {
    // Each task takes the same number of blocks, so it does not matter if some rows keep more.
    const Partition pieces =
        Partition::Into(p_.layout.blocks, CeilDiv(8 * workers_, batches_.size()));
    context.ParallelForWithScratch(batches_.size() * pieces.count(), workers_, [&](Arena& arena) {
      Room room = {{arena, size_},
                   {arena, words_ * Math::kDepthPerWord},
                   {arena, size_},
                   kUsesAmx ? TakeMatrix<Word>(arena, size_, words_)
                            : Matrix<Word>{arena.Take<Word>(words_, width_), width_},
                   WantedLines::ForWords<Word>(arena, words_ * width_),
                   arena.Take<T>(size_, width_)};
      return Task{[&, room](int64_t task) mutable {
        MultiplyPiece(task / pieces.count(), pieces[task % pieces.count()], room);
      }};
    });
  }

  // Computes a range of the kept blocks, and packs the strip of a for each row that they lie in.
  void MultiplyPiece(int64_t batch, Range blocks, Room& room) const {
    const Block first_strip = {
        ElementAt(p_.a.data, p_.a.dtype, p_.plan.batch.OffsetAt(kA, batches_.begin + batch)),
        p_.a.dtype, room.lines.Fill(p_.Blocked(), kA, {0, size_}),
        room.depth.Fill(p_.plan.depth, kA, slab_),
        ChooseDirection(p_.Blocked(), p_.plan.depth, kA)};
    const auto strip_of = [&](int64_t row) {
      Block strip = first_strip;
      strip.data = ElementAt(strip.data, strip.dtype, row * size_ * p_.plan.blocked_stride[kA]);
      return strip;
    };
    const auto row_of = [&](int64_t block, int64_t row) {
      while (p_.index.EntriesOf(row).end <= block) ++row;
      return row;
    };
    const Positions rows = room.rows_of_block.Fill({{size_, {size_}}}, kA, {0, size_});
    for (int64_t block = blocks.begin, row = 0; block < blocks.end;) {
      row = row_of(block, row);
      const int64_t end = Min(blocks.end, p_.index.EntriesOf(row).end);
      kUsesAmx ? PackRows<Math>(strip_of(row), room.strip)
               : PackPanels<Math>(strip_of(row), room.strip.AsPanels());
      if (end < blocks.end) room.next_strip.List(strip_of(row_of(end, row)));
      for (; block < end; ++block) MultiplyBlock(batch, block, rows, room);
    }
  }

  void MultiplyBlock(int64_t batch, int64_t block, Positions rows, Room& room) const {
    const int64_t start = p_.plan.batch.OffsetAt(kC, batches_.begin + batch);
    const Destination to = {
        ElementAt(p_.c.data, p_.c.dtype, start + block * size_ * size_), p_.c.dtype, rows, {size_}};
    const bool last = slab_.end == p_.plan.depth.extent();
    if (last) PrefetchForWrite(to);
    const Matrix<T> sums = {
        keeps_sums_ ? sums_ + (batch * p_.layout.blocks + block) * size_ * width_ : room.sums,
        width_};
    const Left<Word> left = kUsesAmx ? room.strip.AsLeft() : room.strip.AsLeftTransposed();
    MultiplyInChains<Math>(left, Strip(batch, p_.index[block].across).AsPanels(), sums, size_,
                           size_, WordsFor<Math>(slab_.size()),
                           slab_.begin == 0 ? Into::kOverwrite : Into::kAdd,
                           &room.next_strip.wanted);
    if (last) WriteSums(sums, to);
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
