// softmax(cap(scale * query @ key^T) + biases) @ value over the visible keys, and its gradient.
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
  // The gradient op alone takes these.
  kSavedOutput,
  kSavedStatistics,
  kUpstream,
  kDLogSumExp,
};
// Both ops' inputs end with these.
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
// The statistics are [..., Lq, H, 2]: each row's largest logit, and its sum of exp(logit - that).
// Kept apart, neither can swallow the other. A sink counts as a logit.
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

// Of both kinds together.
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
  int64_t QueryOffset(int64_t batch) const;
  // Whether the query mask leaves a query no key at all, not even a hidden one. On the host.
  bool IsPadding(int64_t batch, int64_t query) const {
    return query_mask.tensor &&
           !query_mask.tensor->as<uint8_t>()[BatchOffset(query_mask, batch) + query];
  }
  Visibility VisibilityOf(int64_t batch) const {
    return {window, QueryOffset(batch), queries, keys};
  }
  Distances DistancesOf(int64_t batch) const { return {table_size, QueryOffset(batch)}; }
  int64_t tokens() const { return batches * queries * heads; }
  // Whether every result is zero or empty. The sizes may then be too large to walk.
  bool is_trivial() const {
    return tokens() == 0 || (value_size == 0 && !with_logsumexp) || (keys == 0 && !sinks.tensor);
  }
  // Whether some row may need keys that others skip.
  bool may_be_exact() const { return hiding.stays || faint.tensor; }
  // Null if it is unwanted.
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
  double soft_cap;  // 0 for none.
  Window window;    // It includes the causal limit.
  bool with_logsumexp;
  // The first `own_biases` are the ordinary ones, and the rest the hidden ones.
  InlineVector<LogitTerm, kMaxBiases> biases;
  int own_biases;
  LogitTerm mask, faint;
  Hiding hiding;
  const Tensor* ceiling;
  // Each of these has only its leading strides and its head stride. Its last axis is its own.
  LogitTerm query_ids, key_ids, relative_bias, query_mask;
  int64_t table_size;
  LogitTerm sinks;
  const Tensor* query_offset;
  const Tensor* seed;
};

}  // namespace tf_fused::attention
