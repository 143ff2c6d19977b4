#include "cc/core/cpu/matmul/epilogue.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// sum = change(sum, i, j, lanes), in the cache that the sums have just been stored to.
template <class T, class Change>
TF_FUSED_INLINE void Update(Matrix<T> sums, const Destination& to, const Change& change) {
  const int64_t rows = to.rows.count, columns = to.columns.count;
  for (int64_t i = 0; i < rows; ++i) {
    T* const row = sums.row(i);
    ForEachVector<T>(columns, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
      Store(row + j, change(Load(row + j, n), i, j, n), n);
    });
  }
}

template <class S>
TF_FUSED_INLINE Vec<ComputeType<S>> At(Broadcast x, int64_t i, int64_t j, int64_t n) {
  const S* const start = static_cast<const S*>(x.data) + i * x.row_step;
  return x.column_step ? Load(start + j, n) : Splat(LoadScalar<ComputeType<S>>(start));
}

// All that does not depend on where the result lies.
template <class S, class T>
void Activate(Matrix<T> sums, const Destination& to) {
  const Broadcast bias = to.bias, mask = to.mask;
  if (to.activation == Activation::kSigmoid) {
    Update(sums, to, [&](Vec<T> sum, int64_t i, int64_t j, int64_t n) TF_FUSED_LAMBDA {
      return Sigmoid(bias.data ? sum + At<S>(bias, i, j, n) : sum);
    });
  } else if (bias.data) {
    Update(sums, to, [&](Vec<T> sum, int64_t i, int64_t j, int64_t n) TF_FUSED_LAMBDA {
      return sum + At<S>(bias, i, j, n);
    });
  }
  if (!mask.data) return;
  Update(sums, to, [&](Vec<T> sum, int64_t i, int64_t j, int64_t n) TF_FUSED_LAMBDA {
    return sum * At<S>(mask, i, j, n);
  });
}

template <class S, class T>
void WriteSumsAs(Matrix<T> sums, const Destination to) {
  using Bits = Stored<T, S>;
  Activate<S>(sums, to);
  S* const data = static_cast<S*>(to.data);
  const S* const gate = static_cast<const S*>(to.gate);
  const S* const addend = static_cast<const S*>(to.addend);
  const int64_t columns = to.columns.count;
  // read(tensor) gives the lanes that belong to `sum`.
  const auto finished = [&](Vec<T> sum, const auto& read) TF_FUSED_LAMBDA {
    if (gate) sum *= read(gate);
    return addend ? sum + read(addend) : sum;
  };
  // Each run of adjacent columns is written row by row, which completes cache lines at once.
  for (int64_t j = 0, size; j < columns; j += size) {
    size = to.columns.offsets ? Min(to.columns.runs[j], columns - j) : columns;
    const bool scatters = size < kLanes<T> / 4;
    if (scatters) size = Min(kLanes<T>, columns - j);
    for (int64_t i = 0; i < to.rows.count; ++i) {
      const int64_t row = to.rows.offset(i);
      const int64_t start = row + to.columns.offset(j);
      const T* from = sums.row(i) + j;
      const auto total_at = [&](int64_t k, int64_t count) TF_FUSED_LAMBDA {
        return finished(Load(from + k, count),
                        [&](const S* x) TF_FUSED_LAMBDA { return Load(x + start + k, count); });
      };
      if (scatters) {
        const Vec<T> total = finished(Load(from, size), [&](const S* x) TF_FUSED_LAMBDA {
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
