// The result of the packed route, which is written tile by tile.
#pragma once

#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/packed_operands.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// Counted within a task's rows, and within one block of its columns.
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
    const bool takes_sums_as_they_are = SizeOf(dtype) == sizeof(T) && !product.has_epilogue() &&
                                        !block_.stream && !blocking_.keeps_sums &&
                                        !blocking_.products.sums_columns;
    in_place_stride_ =
        takes_sums_as_they_are && loops.rows.size() == 1 ? loops.rows.InnerStride(kC) : 0;
  }

  void Prefetch(Tile tile) const { PrefetchForWrite(DestinationOf(tile)); }

  // The tile itself, if the microkernel can fill it and leave nothing to do; otherwise null.
  Matrix<T> InPlace(Tile tile) const {
    const int64_t width = tile.columns.size();
    if (!in_place_stride_ || width % kLanes<T> || block_.columns.runs[tile.columns.begin] < width) {
      return {};
    }
    Report(Route::kPackedResultInPlace);
    return {static_cast<T*>(block_.data) + block_.rows.offset(tile.rows.begin) +
                block_.columns.offset(tile.columns.begin),
            in_place_stride_};
  }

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
  // Without whole cache lines little could be streamed, and the result is better prefetched.
  bool Streams(const Product& product) const {
    const Axes& columns = product.loops.columns;
    const int64_t size = SizeOf(blocking_.dtype);
    const int64_t elements =
        blocking_.batches.total * blocking_.real_rows * blocking_.all_columns.size();
    return WorthStreaming(elements * size) && product.addend != product.c &&
           product.gate != product.c && columns.InnerStride(kC) == 1 &&
           columns.back().size * size % kCacheLine == 0;
  }

  Destination DestinationOf(Tile tile) const {
    return Slice(block_, {tile.rows.begin, Min(tile.rows.end, block_.rows.count)}, tile.columns);
  }

  const Blocking<Math>& blocking_;
  PositionTable row_table_, column_table_;
  Destination block_ = {};
  void* column_sums_ = nullptr;
  // Between the result's rows; 0 if no tile can be filled in place.
  int64_t in_place_stride_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
