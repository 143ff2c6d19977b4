// A result whose sums are split into parts among blocks, without atomics. Each part is stored in a
// float32 copy of the result, and the copies are then added in a fixed order.
#pragma once

#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/storage.cuh"

namespace tf_fused::cuda {

// Into how many parts to cut a sum of `terms` terms so that it fills a card, if the uncut sum would
// occupy `blocks` blocks. Each part gets at least `least_terms` terms.
constexpr int64_t PartsFor(int64_t blocks, int64_t terms, int64_t least_terms) {
  return Max(1, Min(kEnoughBlocks / Max(1, blocks), terms / least_terms));
}

struct SplitSum {
  // Takes the copies from scratch. `tensor` is null if the result is not wanted.
  SplitSum(const Tensor* tensor, int64_t parts, Context& context);

  // Stores one part of element `i`. Every part must store every element once.
  TF_FUSED_DEVICE void Store(int64_t part, int64_t i, float sum) const {
    if (size == 0) return;
    if (parts == 1) return result.Store(i, sum);
    copies[part * size + i] = sum;
  }
  // Like Store, for the first `count` elements of a vector. T is the result's type.
  template <class T>
  TF_FUSED_DEVICE void StoreVector(int64_t part, int64_t i, const float (&sums)[kVectorSize<T>],
                                   int64_t count) const {
    if (size == 0) return;
    if (parts == 1) {
      return Vector<T>::Of([&](int k) { return sums[k]; }).Store(result.As<T>() + i, count);
    }
    TF_FUSED_UNROLL
    for (int at = 0; at < kVectorSize<T>; at += kVectorSize<float>) {
      Vector<float>::Of([&](int k) {
        return sums[at + k];
      }).Store(copies + part * size + i + at, count - at);
    }
  }

  // Adds up the parts into the result, after the kernel that stores them. No parts give zeros.
  void Finish(Context& context) const;

  AnyArray result;
  int64_t size;
  int64_t parts;
  float* copies;
};

// Launches a kernel that sets every element of `tensor` to zero.
void FillWithZeros(const Tensor& tensor, Context& context);

}  // namespace tf_fused::cuda
