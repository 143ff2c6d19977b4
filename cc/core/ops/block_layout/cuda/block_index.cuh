// The kept blocks of a layout, listed line by line. A line is a row of blocks, or a column.
//
// The mask is on the device, so nothing can raise if it disagrees with num_blocks. The results then
// mean nothing, but every entry still names a block and a place that exist.
#pragma once

#include "cc/core/cuda/context.h"
#include "cc/core/ops/block_layout/block_layout.h"

namespace tf_fused::cuda {

struct BlockIndex {
  struct Entry {
    int64_t block;  // Its position in the packed tensor.
    int32_t line;
    int32_t across;  // Its column in a row, or its row in a column.
  };
  static constexpr int64_t kAbsent = -1;

  // Launches the kernels that fill it. By rows, entry i is block i.
  static BlockIndex Build(const block_layout::Layout& layout, bool by_column, Context& context);

  constexpr Range EntriesOf(int64_t line) const { return {starts[line], starts[line + 1]}; }

  int64_t lines = 0;
  int64_t* starts = nullptr;
  Entry* entries = nullptr;
  // Shaped like the mask: the block in each place, or kAbsent.
  int64_t* block_at = nullptr;
};

}  // namespace tf_fused::cuda
