// softmax(scale * query @ key^T + sum(biases)) @ value, and its gradient.
#pragma once

#include "cc/core/base/op.h"
#include "cc/core/ops/attention/visibility.h"

namespace tf_fused::attention {

enum Inputs {
  kQuery,
  kKey,
  kValue,
  kBiases,
  kMask,
  kQueryOffset,
  kSeed,
  // The gradient op alone takes these.
  kSavedOutput,
  kSavedStatistics,
  kUpstream,
};
// The statistics are [..., Lq, H, 2]: each row's largest logit, and its sum of exp(logit - that).
// Kept apart, neither can swallow the other.
enum Outputs { kOutput, kStatistics };
enum Gradients { kDQuery, kDKey, kDValue, kDBiases };
enum Attributes { kScale, kCausal, kDropoutRate };

inline constexpr int kMaxBiases = 32;
inline constexpr int kMaxGpuHeadSize = 256;

// A tensor that broadcasts to the logits [..., H, Lq, Lk]: a stride is 0 where it does.
struct LogitTerm {
  const Tensor* tensor = nullptr;
  Shape leading_strides;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;
};

// The sizes and options of a valid call, forward or backward.
struct Problem {
  explicit Problem(const Call& call);

  // Where entry `batch` of the flattened leading dimensions starts in `term`.
  int64_t BatchOffset(const LogitTerm& term, int64_t batch) const;
  Visibility VisibilityOf(int64_t batch) const;

  Shape leading;
  int64_t batches;
  int64_t queries;
  int64_t keys;
  int64_t heads;
  int64_t key_heads;
  int64_t group;  // Query heads for each key head.
  int64_t key_size;
  int64_t value_size;
  double scale;
  double dropout_rate;
  bool causal;
  InlineVector<LogitTerm, kMaxBiases> biases;
  LogitTerm mask;
  const Tensor* query_offset;
  const Tensor* seed;
};

}  // namespace tf_fused::attention
