// An index of the kept blocks of a layout, line by line. A line is a row of blocks, or with
// `by_column` a column of blocks.
//
// The mask is on the device, so no error can be raised if it disagrees with num_blocks. The results
// then mean nothing, but every entry still names a block and a place that exist.
#pragma once

#include "cc/core/cuda/context.h"
#include "cc/core/ops/block_layout/block_layout.h"

namespace tf_fused::cuda {

struct BlockIndex {
  struct Entry {
    int64_t block;  // The block's position in the packed tensor.
    int32_t line;
    int32_t across;  // The block's position along its line.
  };
  static constexpr int64_t kAbsent = -1;

  // Launches the kernels that build the index. If lines are rows, entry i is block i.
  static BlockIndex Build(const block_layout::Layout& layout, bool by_column, Context& context);

  constexpr Range EntriesOf(int64_t line) const { return {starts[line], starts[line + 1]}; }

  int64_t lines = 0;
  int64_t* starts = nullptr;
  Entry* entries = nullptr;
  // For each place in the mask, the position of its block in the packed tensor, or kAbsent.
  int64_t* block_at = nullptr;
};

}  // namespace tf_fused::cuda
