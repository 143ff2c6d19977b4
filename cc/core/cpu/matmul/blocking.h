// How the matrix engine cuts products into tasks, and a task into blocks that fit the caches.
//
// The order of a sum depends on the shapes alone. Only rows and columns are cut by thread count.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/matmul/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A task's packed a and its unfinished sums are each at most about this squared (4 MB of floats).
inline constexpr int64_t kBlockEdge = 1024;
// Packing one vector costs about as much as this many multiply-adds.
inline constexpr double kPackCost = 8;
// Rows of a that are packed at a time: whole strips, and whole squares of a transposition.
inline constexpr int kPackRows = RoundUp(48, kStripRows);
// The next block of b is prefetched during a task's last rows. That is time enough for it to
// arrive, and too little for a to push it out of L2 again.
inline constexpr int kRowsBeforeNextB = 3 * kPackRows;

// Lays the columns, or the depths, of joined products end to end, each padded to a multiple.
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

// What a task is working on. Its columns are counted along those of all joined products.
struct ResultBlock {
  int64_t batch;
  Range rows;
  Range columns;
};

template <class Math>
struct Blocking {
  using T = typename Math::Sum;
  static constexpr int kPanel = kPanelWidth<Math>;
  // Sums are computed and written in tiles of one strip by four cache lines. AMX needs more
  // columns to repay fetching the strip.
  static constexpr int kTileWidth = (kUsesAmx ? 16 : 4) * kCacheLine / sizeof(T);

  Blocking(const Products& products, DType dtype, const Context& context)
      : products(products),
        dtype(dtype),
        real_rows(products.parts[0].loops.rows.extent()),
        all_columns(products, Join::kColumns, &Contraction::columns, kPanel),
        all_depth(products, Join::kDepth, &Contraction::depth, Math::kDepthPerWord) {
    const int64_t batch = products.parts[0].loops.batch.extent();
    // Column sums are one more row of a, all ones.
    const int64_t height = real_rows + products.sums_columns;
    const int64_t width = all_columns.size();
    const int64_t words = Max(1, WordsFor<Math>(all_depth.size()));
    const double cycles = Cost(height, width) * words;
    workers = context.WorkersFor(cycles * batch);
    batches = Partition::Into(batch, 16 * workers);
    // A small result has too few blocks to share out, so its sum is cut instead.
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

  // A short sum is one block, whose results go from the registers to their place. A long one keeps
  // its sums in memory anyway. Its blocks are shallow, so that two of each operand, the current one
  // and the prefetched one, fit in L2. That pays more if the sums fit there too.
  static int64_t WordsPerBlock(int64_t height, int64_t width, int64_t words) {
    if (words <= kBlockEdge) return kBlockEdge;
    return SaturatingMul(height, width) <= kBlockEdge * kBlockEdge / 4 ? 256 : 512;
  }

  // Cycles for one word of depth.
  static double Cost(int64_t height, int64_t width) {
    return (static_cast<double>(height) * width + kPackCost * (height + width)) / kLanes<T>;
  }

  // Among the cuts fine enough for the scratch limits, takes the one that finishes first. Threads
  // start late and run unevenly, so part of a task is reckoned as waiting for the last of them.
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

  // Without the row of ones.
  Range RealRows(Range range) const { return {range.begin, Min(range.end, real_rows)}; }
  int64_t blocks_per_batch() const { return rows.count() * columns.count(); }
  int64_t blocks() const { return batches.count() * blocks_per_batch(); }
  int64_t sums_per_block() const { return rows.step * columns.step; }
  // With several splits, each block has its own sums for each of them.
  int64_t sums_per_split() const { return batches.total * blocks_per_batch() * sums_per_block(); }

  const Products& products;
  DType dtype;
  int64_t real_rows;
  Concatenation all_columns;
  Concatenation all_depth;
  int workers;
  Partition batches, rows, columns, splits;
  int64_t depth_limit, depth_words, column_limit;
  // Whether sums outlive one block of depth.
  bool keeps_sums;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
