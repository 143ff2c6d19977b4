// Moves finished sums into a product's result. Every route ends here: this adds the bias, applies
// the activation, the gate and the mask, accumulates, rounds, and lays out the heads.
#pragma once

#include "cc/core/cpu/matmul/microkernel.h"
#include "cc/core/cpu/matmul/positions.h"
#include "cc/core/cpu/simd/streaming.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// An operand of the epilogue that varies along one side of a block only. Each step is 0 or 1.
struct Broadcast {
  const void* data = nullptr;
  int row_step = 0;
  int column_step = 0;
};

// A block of a result. Element (i, j) is at data[rows.offset(i) + columns.offset(j)].
struct Destination {
  void* data;
  DType dtype;
  Positions rows;
  Positions columns;
  bool stream = false;
  // As in Product.
  Broadcast bias = {}, mask = {};
  Activation activation = Activation::kNone;
  const void* gate = nullptr;
  const void* addend = nullptr;
};

// Where a block lies among a product's rows, or among its columns: the index at its corner, and how
// far that moves with each of the block's own rows and columns.
struct Course {
  int64_t first;
  int row_step;
  int column_step;
};

// The block whose positions count from `offset` in the product's result.
inline Destination DestinationIn(const Product& product, DType dtype, int64_t offset,
                                 Positions rows, Positions columns, Course row, Course column) {
  const auto from = [dtype](auto* data, int64_t i) {
    return data ? ElementAt(data, dtype, i) : nullptr;
  };
  return {from(product.c, offset),
          dtype,
          rows,
          columns,
          false,
          {from(product.bias, column.first), column.row_step, column.column_step},
          {from(product.mask, row.first), row.row_step, row.column_step},
          product.activation,
          from(product.gate, offset),
          from(product.addend, offset)};
}

inline Destination Slice(Destination to, Range rows, Range columns) {
  to.rows = to.rows.Slice(rows);
  to.columns = to.columns.Slice(columns);
  for (Broadcast* x : {&to.bias, &to.mask}) {
    if (!x->data) continue;
    x->data =
        ElementAt(x->data, to.dtype, rows.begin * x->row_step + columns.begin * x->column_step);
  }
  return to;
}

// Called before the sums are computed, so that the lines arrive meanwhile.
inline void PrefetchForWrite(const Destination& to) {
  if (!to.data || (to.stream && !to.addend)) return;
  const void* data = to.addend ? to.addend : to.data;
  const int step = kCacheLine / SizeOf(to.dtype);
  for (int64_t j = 0; j < to.columns.count; j += step) {
    const void* column = ElementAt(data, to.dtype, to.columns.offset(j));
    for (int64_t i = 0; i < to.rows.count; ++i) {
      __builtin_prefetch(ElementAt(column, to.dtype, to.rows.offset(i)), 1, 2);
    }
  }
}

// `sums` has the accumulator's type, and is left undefined.
template <class T>
void WriteSums(Matrix<T> sums, const Destination& to);

// The same for `count` adjacent elements of a product's result, within one of its loops.
template <class T>
void WriteRun(T* sums, const Product& product, DType dtype, int64_t offset, int64_t count);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
