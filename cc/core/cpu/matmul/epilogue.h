// Moves finished sums into a product's result: adds the bias, rounds, and lays out the heads.
#pragma once

#include "cc/core/cpu/matmul/microkernel.h"
#include "cc/core/cpu/matmul/positions.h"
#include "cc/core/cpu/simd/streaming.h"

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

template <class S, class T>
void WriteSumsAs(Matrix<T> sums, const Destination to) {
  using Bits = Stored<T, S>;
  S* const data = static_cast<S*>(to.data);
  const S* const addend = static_cast<const S*>(to.addend);
  const S* const bias = static_cast<const S*>(to.bias);
  const int64_t columns = to.columns.count;
  // Each run of adjacent columns is written row by row, which completes cache lines at once.
  for (int64_t j = 0, size; j < columns; j += size) {
    size = to.columns.offsets ? Min(to.columns.runs[j], columns - j) : columns;
    const bool scatters = size < kLanes<T> / 4;
    if (scatters) size = Min(kLanes<T>, columns - j);
    for (int64_t i = 0; i < to.rows.count; ++i) {
      const int64_t row = to.rows.offset(i);
      const int64_t start = row + to.columns.offset(j);
      const T* from = sums.row(i) + j;
      const auto sum_at = [&](int64_t k, int64_t count) TF_FUSED_LAMBDA {
        return bias ? Load(from + k, count) + Load(bias + j + k, count) : Load(from + k, count);
      };
      const auto total_at = [&](int64_t k, int64_t count) TF_FUSED_LAMBDA {
        return addend ? sum_at(k, count) + Load(addend + start + k, count) : sum_at(k, count);
      };
      if (scatters) {
        Vec<T> sum = sum_at(0, size);
        if (addend) sum += Widen<T, S>(LoadBitsAt<Bits>(addend + row, to.columns, j));
        StoreBitsAt(data + row, to.columns, j, Narrow<S>(sum));
      } else if (to.stream &&
                 (reinterpret_cast<uintptr_t>(data + start) | size * sizeof(S)) % kCacheLine == 0) {
        for (int64_t k = 0; k < size; k += kLanes<T>) {
          StreamBits(data + start + k, Narrow<S>(total_at(k, kLanes<T>)));
        }
      } else {
        ForEachVector<T>(size, [&](int64_t k, int64_t count) TF_FUSED_LAMBDA {
          Store(data + start + k, total_at(k, count), count);
        });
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
