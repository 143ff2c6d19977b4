// Moves finished sums into a product's result. Every route ends here: this adds the bias, applies
// the activation, the gate and the mask, accumulates, rounds, and lays out the heads.
//
// A microkernel hands its registers to WriteTile. Sums that end in memory, or whose lanes are not
// adjacent in the result, go through WriteSums.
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
  // For WriteTile, the caller has checked that the vectors fill whole cache lines.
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

// The epilogue itself. For vector v of the sums, bias(v) and mask(v) give those operands' lanes,
// and read(tensor, v) the lanes of a tensor that is laid out like the result.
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

// Finishes the tile at (row, column) of `to`, as far as that has rows. The bias goes by its columns
// and the mask by its rows. Each vector spans kSpan of the columns, and its lanes are adjacent.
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
    // The rows move up through the registers, so that the code for one of them serves all.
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

// `sums` has the accumulator's type.
template <class T>
void WriteSums(Matrix<T> sums, const Destination& to);

// The same for `count` adjacent elements of a product's result, within one of its loops.
template <class T>
void WriteRun(T* sums, const Product& product, DType dtype, int64_t offset, int64_t count);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
