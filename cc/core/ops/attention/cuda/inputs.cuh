// The tensors and options of an attention call, in the form that its CUDA kernels take. A slice is
// one head of one entry of the leading dimensions.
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

// A view of a tensor [batches, length, heads, size], such as the query.
struct HeadTensor {
  static HeadTensor Of(const Tensor* tensor) {
    return tensor ? Of(tensor->data, tensor->shape, tensor->shape.dim(-1)) : HeadTensor();
  }
  // Views `data` as a tensor of `shape` in which a head starts every `pitch` elements.
  static HeadTensor Of(void* data, const Shape& shape, int64_t pitch) {
    const int64_t length = shape.dim(-3), row = shape.dim(-2) * pitch;
    return {data, length, length * row, row, pitch, static_cast<int>(shape.dim(-1))};
  }
  // For a tensor of length 1: views every `group` heads as the rows of one head.
  HeadTensor Folded(int64_t group) const {
    return {data, group, batch_stride, head_stride, group * head_stride, size};
  }

  template <class T>
  TF_FUSED_DEVICE HeadRows<T> Rows(int64_t batch, int64_t head, int64_t first) const {
    return {static_cast<T*>(data) + batch * batch_stride + first * row_stride + head * head_stride,
            row_stride, length - first, size};
  }

  // All fields are zero for a gradient that is not wanted, which then has no rows to store.
  void* data = nullptr;
  int64_t length = 0, batch_stride = 0, row_stride = 0, head_stride = 0;
  int size = 0;
};

// A tensor that broadcasts to the logits, such as a bias or the mask. Its stride is 0 along each
// axis that it broadcasts along.
struct LogitTerm {
  static constexpr int kNotStaged = -1;

  AnyArray array;
  // Bit i is set if the tensor varies along axis i of SliceAxes.
  uint32_t own_axes;
  int64_t slice_stride;
  int64_t query_stride;
  int64_t key_stride;
  // A staged bias is copied to shared memory by the pipeline. This is the offset of its tile in
  // each of the pipeline's buffers, in bytes.
  int staged_at = kNotStaged;
};

// The axes that number the slices: the heads and the leading dimensions, innermost first.
struct SliceAxes {
  // The flat index of `slice` when only the axes in `own_axes` are counted.
  TF_FUSED_DEVICE int64_t Project(int64_t slice, uint32_t own_axes) const {
    int64_t position = 0, stride = 1;
    for (int i = 0; own_axes >> i; slice /= sizes[i++]) {
      if (!(own_axes >> i & 1)) continue;
      position += slice % sizes[i] * stride;
      stride *= sizes[i];
    }
    return position;
  }
  // The slice whose flat index is `own` along the axes in `own_axes`, and `other` along the rest.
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
  // Launches the kernels that pack the mask and find `id_bounds`. The call must not be trivial.
  AttentionInputs(const Call& call, const attention::Problem& problem, Context& context);

  // For a call with one query, turns the heads that share a key head into the rows of one head. The
  // keys are then read only once.
  void FoldGroups();
  // Chooses the biases to stage: those that vary along the keys, as long as two buffers of their
  // tiles fit in `room` bytes.
  void StageBiases(int tile, int room);

  // Whether anything but the window hides keys.
  constexpr bool has_holes() const { return mask.array.data || id_bounds || query_mask.array.data; }

  TF_FUSED_DEVICE int64_t QueryOffset(int64_t batch) const {
    return query_offset.data ? query_offset.Integer(batch * query_offset_stride) : 0;
  }

  int64_t slices, heads, group, queries, keys;
  // Whether FoldGroups was called. All rows then stand at the position of the one query.
  bool is_folded = false;
  HeadTensor query, key, value;
  float scale;
  // The cap on the logits, or 0 if there is none.
  float soft_cap;
  attention::Window window;
  AnyArray query_offset;
  int query_offset_stride;
  AnyArray seed;
  // A weight is dropped if its random draw is below this, so 0 means no dropout.
  uint32_t dropout_threshold;
  float dropout_factor;
  SliceAxes axes;
  // The mask is packed into 64-bit words, with one bit for each key.
  LogitTerm mask;
  // For these four, `slice_stride` is the length of the last axis.
  LogitTerm query_ids, key_ids, relative_bias, query_mask;
  int64_t table_size;
  // For every 64 keys, the least and the greatest of their segment ids.
  const Range* id_bounds;
  AnyArray sinks;
  attention::Hiding hiding;
  const float* ceiling;
  // Whether a row that sees no key can skip the hidden keys too, because no result depends on them.
  bool skips_blind_rows;
  // The statistics that tell which rows are exact (see ../hiding.h). If null, no row is.
  const float* deciding = nullptr;
  int stage_bytes = 0;
  // The first `bias_count` biases are the ordinary ones. The rest, up to `all_biases`, are the
  // hidden ones, which are never staged.
  int bias_count, all_biases;
  LogitTerm biases[attention::kMaxBiases];
};

Status CheckHeadSizes(const attention::Problem& problem);

}  // namespace tf_fused::cuda
