// Writes the result c of the packed route, tile by tile.
#pragma once

#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/packed_operands.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// The unit in which sums are written: one strip of rows by a few panels. Its rows count from the
// start of the task's, and its columns from the start of the current block of columns.
struct Tile {
  Range rows;
  Range columns;
};

template <class Math>
class TilesOfC {
 public:
  using T = typename Math::Sum;

  TilesOfC(const Blocking<Math>& blocking, Arena& arena)
      : blocking_(blocking),
        row_table_(arena, blocking.rows.step),
        column_table_(arena, blocking.column_limit) {}

  // Moves to a block of the result. Later tiles lie in this block.
  void Select(const Product& product, const ResultBlock& result, Range columns) {
    const DType dtype = blocking_.dtype;
    const Contraction& loops = product.loops;
    const Range rows = blocking_.RealRows(result.rows);
    block_ = DestinationIn(product, dtype, loops.batch.OffsetAt(kC, result.batch),
                           row_table_.Refill(loops.rows, kC, rows),
                           column_table_.Refill(loops.columns, kC, columns), {rows.begin, 1, 0},
                           {columns.begin, 0, 1});
    block_.stream = Streams(product);
    column_sums_ =
        product.column_sums ? ElementAt(product.column_sums, dtype, columns.begin) : nullptr;
  }

  Destination DestinationOf(Tile tile) const {
    return Slice(block_, {tile.rows.begin, Min(tile.rows.end, block_.rows.count)}, tile.columns);
  }

  // Whether WriteTile can store the tile straight from the registers. If not, the tile goes through
  // Write.
  bool TakesRegisters(Tile tile) const {
    if (tile.rows.end > block_.rows.count) return false;
    // A streamed cache line must be filled at once, so it must lie within one panel.
    const int unit = block_.stream ? kCacheLine / SizeOf(block_.dtype) : kLanes<T>;
    if (block_.stream && unit > kPanelWidth<Math>) return false;
    for (int64_t j = tile.columns.begin; j < tile.columns.end; j += unit) {
      if (!block_.columns.Adjacent(j, unit)) return false;
    }
    return true;
  }

  // Writes a tile's sums from memory, and the column sums too if the tile holds their row.
  void Write(Tile tile, Matrix<T> sums) const {
    const Destination to = DestinationOf(tile);
    WriteSums(sums, to);
    const bool holds_column_sums = to.rows.count < tile.rows.size();
    if (!holds_column_sums || !column_sums_) return;
    WriteSums(
        sums.From(to.rows.count),
        {ElementAt(column_sums_, to.dtype, tile.columns.begin), to.dtype, {1}, {to.columns.count}});
  }

 private:
  // Whether the result is stored past the cache. It must be large, and lie in whole cache lines.
  // Otherwise little of it could be streamed, and prefetching it is better.
  bool Streams(const Product& product) const {
    const Contraction& loops = product.loops;
    const int64_t size = SizeOf(blocking_.dtype);
    const int64_t elements =
        blocking_.batches.total * blocking_.real_rows * blocking_.all_columns.size();
    if (!WorthStreaming(elements * size) || product.addend == product.c ||
        product.gate == product.c || loops.columns.InnerStride(kC) != 1) {
      return false;
    }
    const Axis& run = loops.columns.back();
    uintptr_t boundaries = reinterpret_cast<uintptr_t>(product.c) | run.size * size;
    for (const Axes* group : {&loops.batch, &loops.rows, &loops.columns}) {
      for (const Axis& axis : *group) boundaries |= &axis == &run ? 0 : axis.stride[kC] * size;
    }
    return boundaries % kCacheLine == 0;
  }

  const Blocking<Math>& blocking_;
  PositionTable row_table_, column_table_;
  Destination block_ = {};
  void* column_sums_ = nullptr;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
