// A result that blocks add to in place, without atomics. It is kept as float32 copies that start at
// zero. No two blocks of one launch may add to the same element of the same copy.
#pragma once

#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/storage.cuh"

namespace tf_fused::cuda {

struct RunningSum {
  // Takes the copies from scratch and clears them. `tensor` is null if the result is not wanted.
  RunningSum(const Tensor* tensor, int64_t copies, Context& context);

  // The number of elements in one copy, padding included.
  constexpr int64_t size() const { return rows * pitch; }
  // Adds up the copies in order, and stores their sum times `factor` in the result.
  void Finish(float factor, Context& context) const;

  AnyArray result;
  // Rows of `width` elements are padded to an even `pitch`, so that every pair is aligned.
  int64_t width, pitch, rows, copies;
  float* data;
};

}  // namespace tf_fused::cuda
