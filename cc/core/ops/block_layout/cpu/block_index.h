// An index of the kept blocks of a layout, line by line. A line is a row of blocks, or with
// `by_column` a column of blocks.
#pragma once

#include "cc/core/cpu/context.h"
#include "cc/core/ops/block_layout/block_layout.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

class BlockIndex {
 public:
  struct Entry {
    int64_t block;   // The block's position in the packed tensor.
    int64_t across;  // The block's position along its line.
  };

  BlockIndex(const block_layout::Layout& layout, bool by_column, Arena& arena)
      : layout_(layout),
        by_column_(by_column),
        starts_(arena.Take<int64_t>(lines() + 2)),
        entries_(arena.Take<Entry>(layout.blocks)),
        used_(arena.Take<bool>(width())) {}

  int64_t lines() const { return by_column_ ? layout_.columns : layout_.rows; }
  int64_t width() const { return by_column_ ? layout_.rows : layout_.columns; }
  Range EntriesOf(int64_t line) const { return {starts_[line], starts_[line + 1]}; }
  const Entry& operator[](int64_t i) const { return entries_[i]; }

  // Whether any line keeps a block at one of the positions `across`.
  bool UsesAny(Range across) const {
    return std::count(used_ + across.begin, used_ + across.end, true) > 0;
  }

  // Cuts the lines into `pieces` runs of about equal work, and returns run `piece`. The work of a
  // line is the number of its blocks, plus one.
  Range BalancedLines(int64_t piece, int64_t pieces) const {
    const auto boundary = [&](int64_t i) {
      const int64_t work = CeilDiv(layout_.blocks + lines(), pieces) * i;
      const auto before = [&](const int64_t& start) { return start + (&start - starts_) < work; };
      return std::partition_point(starts_, starts_ + lines(), before) - starts_;
    };
    return {boundary(piece), boundary(piece + 1)};
  }

  Status Build(Context& context) {
    int64_t kept = layout_.blocks;
    context.Once([&] {
      // This is a counting sort. A line's count is stored two entries later, so that after the
      // second pass starts_[line] is where that line starts.
      std::fill_n(starts_, lines() + 2, 0);
      std::fill_n(used_, width(), false);
      kept = ForEachKept([&](int64_t line, Entry entry) {
        ++starts_[line + 2];
        used_[entry.across] = true;
      });
      if (kept != layout_.blocks) return;
      for (int64_t line = 0; line < lines(); ++line) starts_[line + 2] += starts_[line + 1];
      ForEachKept([&](int64_t line, Entry entry) { entries_[starts_[line + 1]++] = entry; });
    });
    TF_FUSED_REQUIRE(kept == layout_.blocks, "num_blocks is ", layout_.blocks,
                     ", but block_mask keeps ", kept);
    return {};
  }

 private:
  template <class Visit>
  int64_t ForEachKept(const Visit& visit) const {
    const uint8_t* mask = layout_.mask.as<uint8_t>();
    int64_t block = 0;
    for (int64_t row = 0; row < layout_.rows; ++row) {
      for (int64_t column = 0; column < layout_.columns; ++column) {
        if (*mask++) visit(by_column_ ? column : row, Entry{block++, by_column_ ? row : column});
      }
    }
    return block;
  }

  const block_layout::Layout& layout_;
  bool by_column_;
  int64_t* starts_;
  Entry* entries_;
  bool* used_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
