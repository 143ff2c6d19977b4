// An attention call as its kernels take it.
#pragma once

#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/storage.cuh"
#include "cc/core/ops/attention/attention.h"

namespace tf_fused::cuda {

// Part of a tensor [batches, length, heads, size]: the rows of one head, from some row on.
template <class T>
struct HeadRows {
  T* data;
  int64_t stride;
  int64_t count;
  int size;
};

struct HeadTensor {
  static HeadTensor Of(const Tensor* tensor) {
    return tensor ? Of(tensor->data, tensor->shape, tensor->shape.dim(-1)) : HeadTensor();
  }
  // A head starts every `pitch` elements.
  static HeadTensor Of(void* data, const Shape& shape, int64_t pitch) {
    const int64_t length = shape.dim(-3), row = shape.dim(-2) * pitch;
    return {data, length, length * row, row, pitch, static_cast<int>(shape.dim(-1))};
  }
  // For a length of 1: each `group` heads as the rows of one head.
  HeadTensor Folded(int64_t group) const {
    return {data, group, batch_stride, head_stride, group * head_stride, size};
  }

  template <class T>
  TF_FUSED_DEVICE HeadRows<T> Rows(int64_t batch, int64_t head, int64_t first) const {
    return {static_cast<T*>(data) + batch * batch_stride + first * row_stride + head * head_stride,
            row_stride, length - first, size};
  }

  // All zero for a gradient that is not wanted, which then has no rows to store.
  void* data = nullptr;
  int64_t length = 0, batch_stride = 0, row_stride = 0, head_stride = 0;
  int size = 0;
};

// A bias, or the mask. A stride is 0 where it broadcasts.
struct LogitTerm {
  static constexpr int kNotStaged = -1;

  AnyArray array;
  // A bit for each of the slice axes that it does not broadcast along.
  uint32_t own_axes;
  int64_t slice_stride;
  int64_t query_stride;
  int64_t key_stride;
  // For a bias that comes through the pipeline, the offset of its tile in a stage.
  int staged_at = kNotStaged;
};

// The leading dimensions and the heads, innermost first.
struct SliceAxes {
  // The position of `slice` along `own_axes` alone.
  TF_FUSED_DEVICE int64_t Project(int64_t slice, uint32_t own_axes) const {
    int64_t position = 0, stride = 1;
    for (int i = 0; own_axes >> i; slice /= sizes[i++]) {
      if (!(own_axes >> i & 1)) continue;
      position += slice % sizes[i] * stride;
      stride *= sizes[i];
    }
    return position;
  }
  // The slice at position `own` along `own_axes`, and `other` along the rest.
  TF_FUSED_DEVICE int64_t Combine(int64_t own, int64_t other, uint32_t own_axes) const {
    int64_t slice = 0, stride = 1;
    for (int i = 0; i < count; stride *= sizes[i++]) {
      const bool is_own = own_axes >> i & 1;
      const int64_t position = is_own ? own : other;
      slice += position % sizes[i] * stride;
      (is_own ? own : other) = position / sizes[i];
    }
    return slice;
  }

  int count = 0;
  int64_t sizes[kMaxRank];
};

// The bytes from one row of a staged bias to the next. The padding spreads rows over the banks.
constexpr int StagedPitch(int tile, DType dtype) {
  return (tile + 8) * (dtype == DType::kFloat32 ? 4 : 2);
}

struct AttentionInputs {
  // For a call that is not trivial. Launches the kernels that pack the mask and bound the ids.
  AttentionInputs(const Call& call, const attention::Problem& problem, Context& context);

  // For one query: the heads that share a key head become its rows, so that it is read once.
  void FoldGroups();
  // Gives each bias that varies along the keys a place in two stages, while `room` bytes last.
  void StageBiases(int tile, int room);

  // Whether more than the window hides keys.
  constexpr bool has_holes() const { return mask.array.data || id_bounds || query_mask.array.data; }

  TF_FUSED_DEVICE int64_t QueryOffset(int64_t batch) const {
    return query_offset.data ? query_offset.Integer(batch * query_offset_stride) : 0;
  }

  int64_t slices, heads, group, queries, keys;
  // Then all rows stand at one position.
  bool is_folded = false;
  HeadTensor query, key, value;
  float scale;
  // 0 for none.
  float soft_cap;
  attention::Window window;
  AnyArray query_offset;
  int query_offset_stride;
  AnyArray seed;
  // 0 if nothing is dropped.
  uint32_t dropout_threshold;
  float dropout_factor;
  SliceAxes axes;
  // As one bit for each key, in 64-bit words.
  LogitTerm mask;
  // Their slice strides are those of their last axes.
  LogitTerm query_ids, key_ids, relative_bias, query_mask;
  int64_t table_size;
  // For each word of 64 keys, the least of their ids and the greatest.
  const Range* id_bounds;
  AnyArray sinks;
  attention::Hiding hiding;
  const float* ceiling;
  // Whether a row that sees no key has all its results without the hidden ones.
  bool skips_blind_rows;
  // The statistics that tell which rows are exact. If null, none is.
  const float* deciding = nullptr;
  int stage_bytes = 0;
  // The ordinary biases come first, and then the hidden ones, which are never staged.
  int bias_count, all_biases;
  LogitTerm biases[attention::kMaxBiases];
};

Status CheckHeadSizes(const attention::Problem& problem);

}  // namespace tf_fused::cuda
