// Scatters rows, for scaled_index_add and for the gradient of index_select_cat. Each thread writes
// 16 bytes. A device cannot raise an error, so an index out of range scatters nothing.
#pragma once

#include "cc/core/cuda/indices/inverse_index.cuh"
#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/storage.cuh"
#include "cc/core/ops/scaled_index_add/scaled_index_add.h"

namespace tf_fused::cuda {

// A tensor seen as `count` rows of `size` elements.
template <class T>
struct Rows {
  static Rows Of(const Tensor& tensor) {
    return {tensor.as<T>(), tensor.shape.dim(0), tensor.shape.DropFirst(1).elements()};
  }
  constexpr int64_t vectors_per_row() const { return CeilDiv(size, kVectorSize<T>); }

  // Loads up to `limit` elements of a row, from column `at` on. A row out of range reads as zeros.
  TF_FUSED_DEVICE Vector<T> Load(int64_t row, int64_t at, int64_t limit = kVectorSize<T>) const {
    if (row < 0 || row >= count) return {};
    return Vector<T>::Load(data + row * size + at, Min(limit, size - at));
  }
  TF_FUSED_DEVICE void Store(int64_t row, int64_t at, Vector<T> vector,
                             int64_t limit = kVectorSize<T>) const {
    vector.Store(data + row * size + at, Min(limit, size - at));
  }

  T* data;
  int64_t count;
  int64_t size;
};

// The values of alpha * scaling along a row, in which the scaling repeats every `period` elements.
template <class T>
struct Factors {
  static Factors Of(const Call& call) {
    const Tensor* scaling = call.optional_input(scaled_index_add::kScaling);
    return {AnyArray::Of(&call.input(scaled_index_add::kAlpha)), DataOf<T>(scaling),
            scaling ? scaling->shape.dim(0) : 0};
  }

  TF_FUSED_DEVICE void Load(int64_t at, float (&factors)[kVectorSize<T>]) const {
    Vector<T> scales = {};
    if (scaling) {
      at %= period;
      scales = at + kVectorSize<T> <= period
                   ? Vector<T>::Load(scaling + at, kVectorSize<T>)
                   : Vector<T>::Of([&](int k) { return scaling[(at + k) % period]; });
    }
    const float common = alpha.data ? alpha.Real(0) : 1;
    TF_FUSED_UNROLL
    for (int k = 0; k < kVectorSize<T>; ++k) factors[k] = scaling ? common * scales[k] : common;
  }

  // An absent alpha or scaling counts as 1.
  AnyArray alpha;
  const T* scaling;
  int64_t period;
};

// Adds factors * source[i] to row index[i] of `input`, and writes that to `output` in one pass.
// `input` may be `output` itself. If it has no rows, it stands for zeros.
template <class T>
void Scatter(Rows<T> input, const Tensor& index, Rows<T> source, Factors<T> factors, Rows<T> output,
             Context& context) {
  const int64_t vectors = output.vectors_per_row();
  if (vectors == 0) return;
  const Arena::Scope scope(context.arena);
  const InverseIndex inverse = InverseIndex::Build(index, output.count, context);
  LaunchThreads(output.count * vectors, context, [=] __device__(int64_t i) {
    const int64_t row = i / vectors, at = i % vectors * kVectorSize<T>;
    const Range entries = inverse.EntriesOf(row);
    if (entries.size() == 0 && input.data == output.data) return;
    const Vector<T> start = input.Load(row, at);
    if (entries.size() == 0) return output.Store(row, at, start);
    float sums[kVectorSize<T>] = {}, factor[kVectorSize<T>];
    factors.Load(at, factor);
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const Vector<T> term = source.Load(inverse.entries[entry].position, at);
      TF_FUSED_UNROLL
      for (int k = 0; k < kVectorSize<T>; ++k) sums[k] += term[k];
    }
    output.Store(row, at, Vector<T>::Of([&](int k) { return fmaf(factor[k], sums[k], start[k]); }));
  });
}

}  // namespace tf_fused::cuda
