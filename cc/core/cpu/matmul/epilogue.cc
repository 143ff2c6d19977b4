// The epilogue for sums that are in memory.
#include "cc/core/cpu/matmul/epilogue.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// Loads a bias or a mask for the `n` elements that start at (i, j).
template <class S>
TF_FUSED_INLINE Vec<ComputeType<S>> At(Broadcast x, int64_t i, int64_t j, int64_t n) {
  const S* const start = static_cast<const S*>(x.data) + i * x.row_step;
  return x.column_step ? Load(start + j, n) : Splat(LoadScalar<ComputeType<S>>(start));
}

template <class S, class T>
void WriteSumsAs(Matrix<T> sums, const Destination to) {
  using Bits = Stored<T, S>;
  S* const data = static_cast<S*>(to.data);
  const int64_t columns = to.columns.count;
  // Returns the finished vector at (i, j). read(tensor) must load the same elements of a tensor
  // that is laid out like the result.
  const auto finished = [&](int64_t i, int64_t j, int64_t count, const auto& read) TF_FUSED_LAMBDA {
    Vec<T> sum[] = {Load(sums.row(i) + j, count)};
    ApplyEpilogue(
        sum, to, [&](int) TF_FUSED_LAMBDA { return At<S>(to.bias, i, j, count); },
        [&](int) TF_FUSED_LAMBDA { return At<S>(to.mask, i, j, count); },
        [&](const void* x, int) TF_FUSED_LAMBDA { return read(static_cast<const S*>(x)); });
    return sum[0];
  };
  // Each run of adjacent columns is written row by row, which completes cache lines at once.
  for (int64_t j = 0, size; j < columns; j += size) {
    size = to.columns.offsets ? Min(to.columns.runs[j], columns - j) : columns;
    const bool scatters = size < kLanes<T> / 4;
    if (scatters) size = Min(kLanes<T>, columns - j);
    for (int64_t i = 0; i < to.rows.count; ++i) {
      const int64_t row = to.rows.offset(i);
      const int64_t start = row + to.columns.offset(j);
      const auto total_at = [&](int64_t k, int64_t count) TF_FUSED_LAMBDA {
        return finished(i, j + k, count,
                        [&](const S* x) TF_FUSED_LAMBDA { return Load(x + start + k, count); });
      };
      if (scatters) {
        const Vec<T> total = finished(i, j, size, [&](const S* x) TF_FUSED_LAMBDA {
          return Widen<T, S>(LoadBitsAt<Bits>(x + row, to.columns, j));
        });
        StoreBitsAt(data + row, to.columns, j, Narrow<S>(total));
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

}  // namespace

template <class T>
void WriteSums(Matrix<T> sums, const Destination& to) {
  WithStorageType(to.dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    if constexpr (std::is_same_v<ComputeType<S>, T>) WriteSumsAs<S>(sums, to);
  });
}

template <class T>
void WriteRun(T* sums, const Product& product, DType dtype, int64_t offset, int64_t count) {
  Course row = {}, column = {};
  if (product.bias || product.mask) {
    const auto first = product.loops.PlaceOf(offset);
    const auto next = count > 1 ? product.loops.PlaceOf(offset + 1) : first;
    row = {first.first, 0, next.first != first.first};
    column = {first.second, 0, next.second != first.second};
  }
  WriteSums(Matrix<T>{sums, 0}, DestinationIn(product, dtype, offset, {1}, {count}, row, column));
}

template void WriteSums(Matrix<float>, const Destination&);
template void WriteSums(Matrix<double>, const Destination&);
template void WriteRun(float*, const Product&, DType, int64_t, int64_t);
template void WriteRun(double*, const Product&, DType, int64_t, int64_t);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
