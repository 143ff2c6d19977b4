// Moves a tensor between its dense form and the corner of a larger, padded one.
#pragma once

#include <cstring>

#include "cc/core/base/tensor.h"

namespace tf_fused::host {

// The stretches of a tensor that are contiguous in both forms. No size may exceed its bound.
class PaddedRuns {
 public:
  PaddedRuns(DType dtype, const Shape& sizes, const Shape& bounds) : bounds_(bounds) {
    int axis = sizes.rank();
    while (axis > 0 && sizes[axis - 1] == bounds[axis - 1]) --axis;
    // The last axis that falls short still lies within a run.
    outer_ = sizes.First(axis > 0 ? axis - 1 : 0);
    bytes_ = sizes.DropFirst(outer_.rank()).elements() * SizeOf(dtype);
    padded_bytes_ = bounds.DropFirst(outer_.rank()).elements() * SizeOf(dtype);
    count_ = bytes_ > 0 ? outer_.elements() : 0;
    total_padded_bytes_ = bounds.elements() * SizeOf(dtype);
  }

  // Then the start of the padded form is the dense form.
  bool is_contiguous() const { return count_ <= 1; }
  int64_t dense_bytes() const { return count_ * bytes_; }

  void Compact(const char* padded, char* dense) const {
    for (int64_t run = 0; run < count_; ++run) {
      std::memcpy(dense + run * bytes_, padded + PaddedOffset(run), bytes_);
    }
  }

  // `data` starts with the dense form, and ends up as the padded one, with zeros for padding.
  void SpreadInPlace(char* data) const {
    int64_t end = total_padded_bytes_;
    for (int64_t run = count_; run-- > 0;) {
      const int64_t offset = PaddedOffset(run);
      std::memmove(data + offset, data + run * bytes_, bytes_);
      std::memset(data + offset + bytes_, 0, end - offset - bytes_);
      end = offset;
    }
    if (end > 0) std::memset(data, 0, end);
  }

 private:
  int64_t PaddedOffset(int64_t run) const {
    int64_t offset = 0, stride = padded_bytes_;
    for (int axis = outer_.rank(); axis-- > 0;) {
      offset += run % outer_[axis] * stride;
      run /= outer_[axis];
      stride *= bounds_[axis];
    }
    return offset;
  }

  Shape bounds_, outer_;
  int64_t count_, bytes_, padded_bytes_, total_padded_bytes_;
};

}  // namespace tf_fused::host
