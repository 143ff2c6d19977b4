// Decides how the packed route (packed.cc) cuts products into tasks, and a task into blocks that
// fit the caches.
//
// The order of a sum depends on the shapes alone. Only the cuts of the batch, the rows and the
// columns depend on the number of threads.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/matmul/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// About the longest side of a task's packed a, and of its unfinished sums. A square of floats with
// this side takes 4 MB.
inline constexpr int64_t kBlockEdge = 1024;
// Packing one vector costs about as much as this many multiply-adds.
inline constexpr double kPackCost = 8;
// How many rows of a are packed at a time. It is a whole number of strips, and of the squares that
// transposing works in.
inline constexpr int kPackRows = RoundUp(48, kStripRows);
// The next block of b is prefetched during this many of a task's last rows. That is long enough for
// it to arrive, and too short for a to push it out of L2 again.
inline constexpr int kRowsBeforeNextB = 3 * kPackRows;

// Lays the columns, or the depths, of joined products (see Products) end to end, so that one index
// runs through all of them. Each product's part is padded to a multiple of `multiple`.
class Concatenation {
 public:
  Concatenation(const Products& products, Join join, Axes Contraction::* axes, int64_t multiple) {
    const int parts = products.join == join ? products.parts.size() : 1;
    for (int i = 0; i < parts; ++i) {
      const int64_t size = (products.parts[i].loops.*axes).extent();
      spans_.push_back({size_, SaturatingAdd(size_, size)});
      size_ = SaturatingAdd(size_, RoundUp(Min(size, kMaxSize / 4), multiple));
    }
    multiple_ = multiple;
  }

  int64_t size() const { return size_; }

  // Cuts `range` into even blocks of at most `limit` that each lie within one part, and calls
  // visit(part, block within the part, start of the block within `range`).
  template <class Visit>
  void ForEachBlock(Range range, int64_t limit, const Visit& visit) const {
    for (int part = 0; part < spans_.size(); ++part) {
      const int64_t begin = Max(range.begin, spans_[part].begin);
      const int64_t size = Max(0, Min(range.end, spans_[part].end) - begin);
      const Partition blocks = Partition::AtMost(size, limit, multiple_);
      const int64_t start = begin - spans_[part].begin;
      for (int64_t i = 0; i < blocks.count(); ++i) {
        visit(part, Range{start + blocks[i].begin, start + blocks[i].end},
              begin - range.begin + blocks[i].begin);
      }
    }
  }

  int64_t CountBlocks(Range range, int64_t limit) const {
    int64_t count = 0;
    for (const Range& span : spans_) {
      count += CeilDiv(Max(0, Min(range.end, span.end) - Max(range.begin, span.begin)), limit);
    }
    return count;
  }

 private:
  InlineVector<Range, 3> spans_;
  int64_t size_ = 0;
  int64_t multiple_;
};

// The block of the result that a task is computing. Its columns are indices into the Concatenation
// of all joined products.
struct ResultBlock {
  int64_t batch;
  Range rows;
  Range columns;
};

// All the sizes of tasks and blocks for one call of the packed route.
template <class Math>
struct Blocking {
  using T = typename Math::Sum;
  static constexpr int kPanel = kPanelWidth<Math>;
  // The width of the tiles in which sums are computed and written. A tile is one strip tall and
  // four cache lines wide. With AMX it is wider, to repay fetching the strip.
  static constexpr int kTileWidth = (kUsesAmx ? 16 : 4) * kCacheLine / sizeof(T);

  Blocking(const Products& products, DType dtype, const Context& context)
      : products(products),
        dtype(dtype),
        real_rows(products.parts[0].loops.rows.extent()),
        all_columns(products, Join::kColumns, &Contraction::columns, kPanel),
        all_depth(products, Join::kDepth, &Contraction::depth, Math::kDepthPerWord) {
    const int64_t batch = products.parts[0].loops.batch.extent();
    // The column sums of b are computed as one more row of the result, from a row of ones in a.
    const int64_t height = real_rows + products.sums_columns;
    const int64_t width = all_columns.size();
    const int64_t words = Max(1, WordsFor<Math>(all_depth.size()));
    const double cycles = Cost(height, width) * words;
    workers = context.WorkersFor(cycles * batch);
    batches = Partition::Into(batch, 16 * workers);
    // A small result has too few blocks to keep the threads busy, so its sum is cut into splits.
    const int64_t elements = Max(1, batch * RoundUp(height, kStripRows) * width);
    splits = Partition::Into(Max(1, all_depth.size()),
                             Clamp(Min((1 << 19) / elements, words / kBlockEdge), 1, 32),
                             kLanes<T> * Math::kDepthPerWord);
    depth_limit = Min(splits.step, WordsPerBlock(height, width, words) * Math::kDepthPerWord);
    depth_words = WordsFor<Math>(depth_limit);
    keeps_sums = splits.count() > 1 || all_depth.CountBlocks(splits[0], depth_limit) > 1;
    ChooseTaskSize(height, width);
    const int64_t fitting = BytesForPackedB() / (depth_words * sizeof(T));
    column_limit = Clamp(fitting / kPanel * kPanel, kPanel, Min(columns.step, 2 * kBlockEdge));
  }

  // The depth of a block, in words. A short sum is one block, whose results go straight from the
  // registers to c. A long sum must keep its sums in memory anyway, so its blocks are shallow
  // enough for the current and the prefetched block of each operand to fit in L2. They are
  // shallower still if the sums fit there too.
  static int64_t WordsPerBlock(int64_t height, int64_t width, int64_t words) {
    if (words <= kBlockEdge) return kBlockEdge;
    return SaturatingMul(height, width) <= kBlockEdge * kBlockEdge / 4 ? 256 : 512;
  }

  // The estimated cycles to pack and multiply one word of depth, for a result of this size.
  static double Cost(int64_t height, int64_t width) {
    return (static_cast<double>(height) * width + kPackCost * (height + width)) / kLanes<T>;
  }

  // Sets `rows` and `columns` to the cut that should finish first, among those that respect the
  // limits on scratch. Threads start late and run unevenly, so the estimate adds part of a task for
  // waiting on the last of them.
  void ChooseTaskSize(int64_t height, int64_t width) {
    const double waiting = workers > 1 ? 0.25 : 0;
    const int64_t min_rows = CeilDiv(height, kBlockEdge + kStripRows);
    const int64_t min_columns = keeps_sums ? CeilDiv(width, kBlockEdge) : 1;
    const int64_t choices = workers > 1 ? 8 * workers : 1;
    double best = kInfinity<double>;
    for (int64_t r = 0; r < choices; r += 1 + r / 8) {
      for (int64_t c = 0; (r + 1) * c < choices; c += 1 + c / 8) {
        const Partition down = Partition::Into(height, min_rows + r, kStripRows);
        const Partition across = Partition::Into(width, min_columns + c, kPanel);
        const int64_t count = batches.count() * splits.count() * down.count() * across.count();
        const double time = (CeilDiv(count, workers) + waiting) * Cost(down.step, across.step);
        if (time < best) best = time, rows = down, columns = across;
      }
    }
  }

  // Removes the row of ones, which exists only for the column sums, from a range of rows.
  Range RealRows(Range range) const { return {range.begin, Min(range.end, real_rows)}; }
  int64_t blocks_per_batch() const { return rows.count() * columns.count(); }
  int64_t blocks() const { return batches.count() * blocks_per_batch(); }
  int64_t sums_per_block() const { return rows.step * columns.step; }
  // The number of partial sums that one split keeps. Each split has its own for every block.
  int64_t sums_per_split() const { return batches.total * blocks_per_batch() * sums_per_block(); }

  const Products& products;
  DType dtype;
  int64_t real_rows;
  Concatenation all_columns;
  Concatenation all_depth;
  int workers;
  Partition batches, rows, columns, splits;
  // The most terms (also given in words) and the most columns in a packed block of b.
  int64_t depth_limit, depth_words, column_limit;
  // Whether the depth takes several blocks, so that sums must wait in memory between them.
  bool keeps_sums;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
