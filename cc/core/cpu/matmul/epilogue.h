// The epilogue, which moves finished sums into a product's result. It adds the bias, applies the
// activation, the mask and the gate, adds the addend, and rounds to the storage type. It writes
// through tables of offsets, so the result may have any layout.
//
// A microkernel passes sums that are still in registers to WriteTile. Sums that are in memory, or
// whose lanes are not adjacent in the result, go through WriteSums.
#pragma once

#include "cc/core/cpu/matmul/microkernel.h"
#include "cc/core/cpu/matmul/positions.h"
#include "cc/core/cpu/simd/streaming.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A bias or a mask, which varies along only one side of a block. Its value for element (i, j) is
// data[i * row_step + j * column_step], where each step is 0 or 1.
struct Broadcast {
  const void* data = nullptr;
  int row_step = 0;
  int column_step = 0;
};

// A block of a result, with the operands of its epilogue. Element (i, j) is at data[rows.offset(i)
// + columns.offset(j)].
struct Destination {
  void* data;
  DType dtype;
  Positions rows;
  Positions columns;
  // Whether stores bypass the cache. WriteTile then needs vectors that fill whole cache lines,
  // which its caller must check.
  bool stream = false;
  // These mean what they do in Product.
  Broadcast bias = {}, mask = {};
  Activation activation = Activation::kNone;
  const void* gate = nullptr;
  const void* addend = nullptr;
};

// Maps element (i, j) of a block to a row, or to a column, of the whole product. That index is
// first + i * row_step + j * column_step. The mask is read by the row, and the bias by the column.
struct Course {
  int64_t first;
  int row_step;
  int column_step;
};

// Returns the block of the product's result whose positions count from `offset`.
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

// Prefetches the cache lines of a block, or of its addend. Call it before computing the sums, so
// that the lines arrive meanwhile.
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

// Applies the epilogue to some vectors of sums. For vector v, bias(v) and mask(v) return those
// operands, and read(tensor, v) loads from a tensor that is laid out like the result.
template <class V, int kCount, class Bias, class Mask, class Read>
TF_FUSED_INLINE void ApplyEpilogue(V (&sums)[kCount], const Destination& to, const Bias& bias,
                                   const Mask& mask, const Read& read) {
  const auto step = [](bool needed, const auto& change) TF_FUSED_LAMBDA {
    if (!needed) return;
    TF_FUSED_UNROLL
    for (int v = 0; v < kCount; ++v) change(v);
  };
  step(to.bias.data, [&](int v) TF_FUSED_LAMBDA { sums[v] += bias(v); });
  step(to.activation == Activation::kSigmoid,
       [&](int v) TF_FUSED_LAMBDA { sums[v] = Sigmoid(sums[v]); });
  step(to.mask.data, [&](int v) TF_FUSED_LAMBDA { sums[v] *= mask(v); });
  step(to.gate, [&](int v) TF_FUSED_LAMBDA { sums[v] *= read(to.gate, v); });
  step(to.addend, [&](int v) TF_FUSED_LAMBDA { sums[v] += read(to.addend, v); });
}

// Applies the epilogue to a tile of sums, and stores it at (row, column) of `to`. Rows past the end
// of `to` are dropped. The bias must vary along the columns and the mask along the rows. Each
// vector covers kSpan columns, which is 1 if its lanes are batch entries, and its lanes must be
// adjacent in the result.
template <class Math, int kSpan, class V, int kRows, int kVectors>
TF_FUSED_INLINE void WriteTile(V (&sums)[kRows][kVectors], const Destination& to, int64_t row,
                               int64_t column) {
  using T = typename Math::Sum;
  const int64_t* const columns = to.columns.offsets + column;
  const int64_t end = Min(row + kRows, to.rows.count);
  const int64_t last = kSpan > 1 ? to.columns.count - column - (kVectors - 1) * kSpan : kLanes<T>;
  const auto lanes = [&](int v) TF_FUSED_LAMBDA { return v + 1 < kVectors ? kLanes<T> : last; };
  WithOperandType<Math>(to.dtype, [&](auto tag) TF_FUSED_LAMBDA {
    using S = TF_FUSED_TYPE_OF(tag);
    const auto typed = [](const void* x) TF_FUSED_LAMBDA { return static_cast<const S*>(x); };
    // Each turn writes sums[0] and moves the other rows up, so one copy of the code serves all
    // rows.
#pragma GCC unroll 1
    for (int64_t i = row; i < end; ++i) {
      const int64_t start = to.rows.offsets[i];
      ApplyEpilogue(
          sums[0], to,
          [&](int v) TF_FUSED_LAMBDA {
            const S* const bias = typed(to.bias.data) + column + v * kSpan;
            return kSpan > 1 ? Load(bias, lanes(v)) : Splat(LoadScalar<T>(bias));
          },
          [&](int) TF_FUSED_LAMBDA { return Splat(LoadScalar<T>(typed(to.mask.data) + i)); },
          [&](const void* x, int v)
              TF_FUSED_LAMBDA { return Load(typed(x) + start + columns[v * kSpan], lanes(v)); });
      S* const data = static_cast<S*>(to.data) + start;
      const auto store = [&](bool streams) TF_FUSED_LAMBDA {
        TF_FUSED_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          S* const place = data + columns[v * kSpan];
          streams ? StreamBits(place, Narrow<S>(sums[0][v])) : Store(place, sums[0][v], lanes(v));
        }
      };
      to.stream ? store(true) : store(false);
      TF_FUSED_UNROLL
      for (int r = 1; r < kRows; ++r) {
        TF_FUSED_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r - 1][v] = sums[r][v];
      }
    }
  });
}

// Applies the epilogue to sums in memory, and stores them in `to`. T must be the accumulator type
// of `to.dtype`.
template <class T>
void WriteSums(Matrix<T> sums, const Destination& to);

// Like WriteSums, for `count` adjacent elements from `offset` on in a product's result. They must
// lie along one of the product's loops.
template <class T>
void WriteRun(T* sums, const Product& product, DType dtype, int64_t offset, int64_t count);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
