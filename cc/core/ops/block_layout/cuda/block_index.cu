// The kernel that builds a BlockIndex from a layout's mask.
#include "cc/core/ops/block_layout/cuda/block_index.cuh"

#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/warp.cuh"

namespace tf_fused::cuda {
namespace {

// Lists the kept blocks. One CUDA block does it all, since a mask is small and each launch has a
// cost. Each thread counts the kept places in its own run of the mask, learns how many come before
// that run, and then lists its own.
struct ListBlocks {
  static constexpr int kWarps = 16;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kMinBlocks = 1;
  struct Shared {
    int64_t warp_totals[kWarps];
  };

  TF_FUSED_DEVICE void Run(int64_t, Shared& shared) const {
    const Range run = Partition::Into(rows * columns, kThreads)[ThreadIndex()];
    int64_t count = 0;
    ForEachPlace(run, [&](int32_t, int32_t, int64_t place) { count += IsKept(place); });

    int64_t through = count;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int64_t earlier = Shuffle(through, (Lane() + kWarpSize - distance) % kWarpSize);
      if (Lane() >= distance) through += earlier;
    }
    if (Lane() == kWarpSize - 1) shared.warp_totals[Warp()] = through;
    SyncBlock();
    int64_t next = through - count, total = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < Warp()) next += shared.warp_totals[warp];
      total += shared.warp_totals[warp];
    }

    ForEachPlace(run, [&](int32_t line, int32_t across, int64_t place) {
      if (across == 0) index.starts[line] = Min(next, blocks);
      const bool kept = IsKept(place) && next < blocks;
      if (!by_column) index.block_at[place] = kept ? next : BlockIndex::kAbsent;
      if (kept) index.entries[next++] = {index.block_at[place], line, across};
    });
    // If the mask keeps fewer than num_blocks, the extra blocks join the last row, so that no
    // output stays unwritten.
    for (int64_t i = total + ThreadIndex(); i < blocks; i += kThreads) index.entries[i] = {i, 0, 0};
    if (ThreadIndex() == 0) index.starts[index.lines] = by_column ? total : blocks;
    for (int64_t i = ThreadIndex(); i < index.lines && rows * columns == 0; i += kThreads) {
      index.starts[i] = 0;
    }
  }

  TF_FUSED_DEVICE bool IsKept(int64_t place) const {
    return by_column ? index.block_at[place] != BlockIndex::kAbsent : mask[place] != 0;
  }

  // Calls visit(line, position along the line, offset in the mask) for each position in `run`.
  // Positions are counted line by line.
  template <class Visit>
  TF_FUSED_DEVICE void ForEachPlace(Range run, const Visit& visit) const {
    if (run.size() <= 0) return;
    const int64_t width = by_column ? rows : columns;
    auto line = static_cast<int32_t>(run.begin / width);
    auto across = static_cast<int32_t>(run.begin % width);
    for (int64_t i = run.begin; i < run.end; ++i) {
      visit(line, across, by_column ? across * columns + line : i);
      if (++across == width) across = 0, ++line;
    }
  }

  const uint8_t* mask;
  int64_t rows, columns, blocks;
  // Whether lines are columns. That pass reads the `block_at` that a pass by rows has written.
  bool by_column;
  BlockIndex index;
};

}  // namespace

BlockIndex BlockIndex::Build(const block_layout::Layout& layout, bool by_column, Context& context) {
  BlockIndex index;
  index.lines = by_column ? layout.columns : layout.rows;
  index.starts = context.arena.Take<int64_t>(index.lines + 1);
  index.entries = context.arena.Take<Entry>(layout.blocks);
  index.block_at = by_column ? Build(layout, false, context).block_at
                             : context.arena.Take<int64_t>(layout.rows, layout.columns);
  Launch(ListBlocks{layout.mask.as<uint8_t>(), layout.rows, layout.columns, layout.blocks,
                    by_column, index},
         1, context);
  return index;
}

}  // namespace tf_fused::cuda
