// Attention and its gradient, as both devices see them. Over the keys that each query sees:
//
//   output = softmax(cap(scale * query @ key^T) + biases) @ value
#pragma once

#include "cc/core/base/op.h"
#include "cc/core/ops/attention/hiding.h"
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
  // Only the gradient op takes the remaining inputs.
  kSavedOutput,
  kSavedStatistics,
  kUpstream,
  kDLogSumExp,
};
// The inputs that come last in both ops. hiding.h explains hidden biases, the ceiling and faint
// keys.
enum Options {
  kQueryIds,
  kKeyIds,
  kRelativeBias,
  kSinks,
  kHiddenBiases,
  kCeiling,
  kFaint,
  kQueryMask,
  kOptionCount
};
// The statistics are [..., Lq, H, 2]: each row's largest logit, and its sum of exp(logit -
// largest). They are not merged into a log-sum-exp, in which a huge logit would round the sum away.
// A sink, which is an extra logit that has no value, counts in both.
enum Outputs { kOutput, kStatistics };
enum Gradients { kDQuery, kDKey, kDValue, kDBiases, kDRelativeBias, kDSinks, kDHiddenBiases };
enum Attributes {
  kScale,
  kCausal,
  kDropoutRate,
  kWindow,
  kSoftCap,
  kWithLogSumExp,
  kHiddenAdds,
  kHiddenZeroes
};

// The most biases in a call, counting the ordinary and the hidden ones together.
inline constexpr int kMaxBiases = 32;
inline constexpr int kMaxGpuHeadSize = 256;

// A tensor that broadcasts to the logits [..., H, Lq, Lk]. Its stride is 0 along each axis that it
// broadcasts along.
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
  int64_t QueryOffset(int64_t batch) const;
  // Whether the query mask leaves this query without any key, even a hidden one. This reads the
  // mask, so it works only for tensors on the host.
  bool IsPadding(int64_t batch, int64_t query) const {
    return query_mask.tensor &&
           !query_mask.tensor->as<uint8_t>()[BatchOffset(query_mask, batch) + query];
  }
  Visibility VisibilityOf(int64_t batch) const {
    return {window, QueryOffset(batch), queries, keys};
  }
  Distances DistancesOf(int64_t batch) const { return {table_size, QueryOffset(batch)}; }
  int64_t tokens() const { return batches * queries * heads; }
  // Whether every result is zero or empty. Kernels must then return early, because the sizes may be
  // too large to loop over.
  bool is_trivial() const {
    return tokens() == 0 || (value_size == 0 && !with_logsumexp) || (keys == 0 && !sinks.tensor);
  }
  // Whether some row may be exact, and so need the hidden or faint keys (see hiding.h).
  bool may_be_exact() const { return hiding.stays || faint.tensor; }
  // The gradient of entry `bias` of `biases`, or null if it is not wanted.
  const Tensor* BiasGradient(const Call& call, int bias) const {
    return bias < own_biases ? call.wanted_output(kDBiases, bias)
                             : call.wanted_output(kDHiddenBiases, bias - own_biases);
  }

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
  double soft_cap;  // 0 if there is no cap.
  Window window;    // With `causal`, its right bound is 0.
  bool with_logsumexp;
  // The first `own_biases` are the ordinary ones, and the rest the hidden ones.
  InlineVector<LogitTerm, kMaxBiases> biases;
  int own_biases;
  LogitTerm mask, faint;
  Hiding hiding;
  const Tensor* ceiling;
  // For these four, only the leading strides and the head stride apply. Their last axis is not an
  // axis of the logits, and is contiguous.
  LogitTerm query_ids, key_ids, relative_bias, query_mask;
  // The length of the relative bias's last axis, or 0 if there is none.
  int64_t table_size;
  LogitTerm sinks;
  const Tensor* query_offset;
  const Tensor* seed;
};

}  // namespace tf_fused::attention
