// Moves finished sums into a product's result: adds the bias, rounds, and lays out the heads.
#pragma once

#include "cc/core/cpu/kernels/microkernel.h"
#include "cc/core/cpu/kernels/positions.h"
#include "cc/core/cpu/kernels/streaming.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A block of a result. Element (i, j) is at data[rows.offset(i) + columns.offset(j)].
struct Destination {
  void* data;
  DType dtype;
  Positions rows;
  Positions columns;
  // Optional: one element for each column.
  const void* bias = nullptr;
  // Optional: addressed like `data`.
  const void* addend = nullptr;
  bool stream = false;
};

// Called before the sums are computed, so that the lines arrive meanwhile.
inline void PrefetchForWrite(const Destination& to) {
  if (to.stream && !to.addend) return;
  const void* data = to.addend ? to.addend : to.data;
  const int step = kCacheLine / SizeOf(to.dtype);
  for (int64_t j = 0; j < to.columns.count; j += step) {
    const void* column = ElementAt(data, to.dtype, to.columns.offset(j));
    for (int64_t i = 0; i < to.rows.count; ++i) {
      __builtin_prefetch(ElementAt(column, to.dtype, to.rows.offset(i)), 1, 2);
    }
  }
}

template <class S, class T>
void WriteSumsAs(Matrix<T> sums, const Destination to) {
  using Bits = Stored<T, S>;
  constexpr int kPerLine = kCacheLine / sizeof(S);
  S* const data = static_cast<S*>(to.data);
  const S* const addend = static_cast<const S*>(to.addend);
  const S* const bias = static_cast<const S*>(to.bias);
  // A cache line's worth of columns at a time, so that streamed lines are completed at once.
  for (int64_t j = 0; j < to.columns.count; j += kPerLine) {
    constexpr int kVectors = kPerLine / kLanes<T>;
    Vec<T> shift[kVectors] = {};
    TF_FUSED_UNROLL
    for (int v = 0; v < kVectors && bias; ++v) {
      shift[v] = Load(bias + j + v * kLanes<T>, to.columns.count - j - v * kLanes<T>);
    }
    const bool whole = j + kPerLine <= to.columns.count && to.columns.Adjacent(j, kPerLine);
    for (int64_t i = 0; i < to.rows.count && whole; ++i) {
      const int64_t offset = to.rows.offset(i) + to.columns.offset(j);
      const bool stream = to.stream && reinterpret_cast<uintptr_t>(data + offset) % kCacheLine == 0;
      TF_FUSED_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Vec<T> sum = Load(sums.row(i) + j + v * kLanes<T>) + shift[v];
        if (addend) sum += Load(addend + offset + v * kLanes<T>);
        S* target = data + offset + v * kLanes<T>;
        stream ? StreamBits(target, Narrow<S>(sum)) : Store(target, sum);
      }
    }
    for (int64_t column = j, v = 0; column < Min(j + kPerLine, to.columns.count) && !whole;
         column += kLanes<T>, ++v) {
      for (int64_t i = 0; i < to.rows.count; ++i) {
        const int64_t row = to.rows.offset(i);
        Vec<T> sum = Load(sums.row(i) + column) + shift[v];
        if (addend) sum += Widen<T, S>(LoadBitsAt<Bits>(addend + row, to.columns, column));
        StoreBitsAt(data + row, to.columns, column, Narrow<S>(sum));
      }
    }
  }
}

template <class T>
void WriteSums(Matrix<T> sums, const Destination& to) {
  WithStorageType(to.dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    if constexpr (std::is_same_v<ComputeType<S>, T>) WriteSumsAs<S>(sums, to);
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
