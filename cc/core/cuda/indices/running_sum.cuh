// A result that blocks add to in place, without atomics: float32 copies that start at zero, of
// which no two blocks of a launch touch the same element.
#pragma once

#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/storage.cuh"

namespace tf_fused::cuda {

struct RunningSum {
  // A null `tensor` is a result that nobody wants.
  RunningSum(const Tensor* tensor, int64_t copies, Context& context);

  // Of one copy.
  constexpr int64_t size() const { return rows * pitch; }
  // Adds the copies in their order, and stores that times `factor`.
  void Finish(float factor, Context& context) const;

  AnyArray result;
  // The last axis is padded to `pitch`, so that every pair is aligned.
  int64_t width, pitch, rows, copies;
  float* data;
};

}  // namespace tf_fused::cuda
