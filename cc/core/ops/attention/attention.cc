// The signatures and checks of attention and its gradient, and the reading of a call's options.
#include "cc/core/ops/attention/attention.h"

#include <cmath>

#include "cc/core/base/arithmetic.h"
#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace attention {
namespace {

struct Sizes {
  Shape leading;
  int64_t queries, keys, heads, value_size;

  Shape Logits() const { return leading.Append({heads, queries, keys}); }
  Shape Output() const { return leading.Append({queries, heads, value_size}); }
  Shape LogSumExp() const { return leading.Append({queries, heads}); }
  Shape Statistics() const { return leading.Append({queries, heads, 2}); }
};

int PositionOf(const Call& call, Options option) {
  return call.inputs.size() - kOptionCount + option;
}
const Tensor* Option(const Call& call, Options option) {
  return call.optional_input(PositionOf(call, option));
}
Span<Tensor> HiddenBiases(const Call& call) { return call.inputs[PositionOf(call, kHiddenBiases)]; }

Status CheckOperands(const Call& call, Sizes& sizes) {
  const Shape& query = call.input(kQuery).shape;
  const Shape& key = call.input(kKey).shape;
  const Shape& value = call.input(kValue).shape;
  TF_FUSED_TRY(RequireMinRank("query", call.input(kQuery), 3, "[..., Lq, H, D]"));
  TF_FUSED_TRY(RequireMinRank("key", call.input(kKey), 3, "[..., Lk, Hk, D]"));
  TF_FUSED_TRY(RequireMinRank("value", call.input(kValue), 3, "[..., Lk, Hk, Dv]"));

  Shape key_wanted = query.DropLast(3).Append({kUnknown, kUnknown, query.dim(-1)});
  TF_FUSED_REQUIRE(Unify(key_wanted, key), "key has shape ", key,
                   ", but must have the leading dimensions and the head size of query ", query);
  Shape shared = key_wanted.DropLast(1);
  TF_FUSED_REQUIRE(Unify(shared, value.DropLast(1)), "value has shape ", value,
                   ", but must match key ", key_wanted, " in all but the last dimension");

  const int64_t heads = query.dim(-2);
  const int64_t key_heads = shared.dim(-1);
  TF_FUSED_REQUIRE(heads <= 0 || key_heads == kUnknown || (key_heads > 0 && heads % key_heads == 0),
                   "query has ", heads, " heads, which must be a multiple of the ", key_heads,
                   " heads of key");
  sizes = {shared.DropLast(2), query.dim(-3), shared.dim(-2), heads, value.dim(-1)};
  return {};
}

bool Broadcasts(const Shape& shape, const Shape& target) {
  if (shape.rank() > target.rank()) return false;
  for (int i = -shape.rank(); i < 0; ++i) {
    int64_t size = shape.dim(i);
    if (size != 1 && !Unify(size, target.dim(i))) return false;
  }
  return true;
}

template <class Name>
Status CheckTermType(const Call& call, Name name, const Tensor& term) {
  const DType dtype = call.input(kQuery).dtype;
  TF_FUSED_REQUIRE(term.dtype == dtype || term.dtype == DType::kFloat32, name, " has type ",
                   term.dtype, ", but must be float32 or have the type of query, ", dtype);
  return {};
}

Status CheckBiases(const Call& call, const char* name, Span<Tensor> biases, const Shape& logits) {
  for (int i = 0; i < biases.size(); ++i) {
    TF_FUSED_TRY(CheckTermType(call, Entry{name, i}, biases[i]));
    TF_FUSED_REQUIRE(Broadcasts(biases[i].shape, logits), Entry{name, i}, " has shape ",
                     biases[i].shape,
                     ", but must broadcast to the logits [..., H, Lq, Lk] = ", logits);
  }
  return {};
}

Status CheckMask(const char* name, const Tensor* mask, const Shape& logits) {
  if (!mask) return {};
  const int rank = mask->shape.rank();
  TF_FUSED_REQUIRE(rank == 1 || rank == 2 || rank == logits.rank(), name, " has shape ",
                   mask->shape, ", but must have rank 1, 2 or that of the logits ", logits,
                   "; give a [B, Lq, Lk] mask its head axis with mask[:, None]");
  TF_FUSED_REQUIRE(Broadcasts(mask->shape, logits), name, " has shape ", mask->shape,
                   ", but must broadcast to the logits [..., H, Lq, Lk] = ", logits);
  return {};
}

Status CheckBiasesAndMask(const Call& call, const Shape& logits) {
  const Span<Tensor> biases = call.inputs[kBiases];
  TF_FUSED_REQUIRE(biases.size() <= kMaxBiases, "biases holds ", biases.size(),
                   " tensors, but the limit is ", kMaxBiases);
  TF_FUSED_TRY(CheckBiases(call, "biases", biases, logits));
  return CheckMask("mask", call.optional_input(kMask), logits);
}

Status CheckHiding(const Call& call, const Shape& logits) {
  const Span<Tensor> biases = HiddenBiases(call);
  const int count = call.inputs[kBiases].size() + biases.size();
  TF_FUSED_REQUIRE(count <= kMaxBiases, "biases and hidden_biases hold ", count,
                   " tensors, but the limit is ", kMaxBiases);
  TF_FUSED_TRY(CheckBiases(call, "hidden_biases", biases, logits));
  TF_FUSED_TRY(CheckMask("faint", Option(call, kFaint), logits));
  const Tensor* ceiling = Option(call, kCeiling);
  TF_FUSED_REQUIRE(ceiling || (biases.empty() && !Option(call, kFaint)),
                   "ceiling is missing, but hidden_biases and faint need one");
  if (!ceiling) return {};
  const DType accumulator = AccumulatorOf(call.input(kQuery).dtype);
  TF_FUSED_REQUIRE(ceiling->dtype == accumulator, "ceiling has type ", ceiling->dtype,
                   ", but must be ", accumulator);
  return RequireShape("ceiling", *ceiling, {});
}

Status CheckOptions(const Call& call, const Shape& leading) {
  if (const Tensor* offset = call.optional_input(kQueryOffset)) {
    TF_FUSED_REQUIRE(offset->shape.rank() == 0 || Compatible(offset->shape, leading),
                     "query_offset has shape ", offset->shape,
                     ", but must be a scalar or have the leading dimensions ", leading);
  }
  const double rate = call.attributes[kDropoutRate].RealOr(0);
  TF_FUSED_REQUIRE(0 <= rate && rate < 1, "dropout_rate is ", rate, ", but must be in [0, 1)");
  const Tensor* seed = call.optional_input(kSeed);
  TF_FUSED_REQUIRE(seed || rate == 0, "seed is missing, but dropout needs one");
  return seed ? RequireShape("seed", *seed, {2}) : Status();
}

bool HasOneForEach(const Shape& shape, const Shape& leading, int64_t length) {
  return shape.rank() > 0 && Broadcasts(shape.DropLast(1), leading) && Unify(length, shape.dim(-1));
}

Status CheckIds(const char* name, const Tensor& ids, const Shape& leading, int64_t length) {
  const Shape& shape = ids.shape;
  TF_FUSED_REQUIRE(
      HasOneForEach(shape, leading, length), "segment_ids for the ", name, " have shape ", shape,
      ", but must have shape ", leading.Append({length}),
      " or broadcast along the leading dimensions; where the lengths differ, pass (query_ids, "
      "key_ids)");
  return {};
}

Status CheckVisibility(const Call& call, const Sizes& sizes) {
  const Span<const int64_t> window = call.attributes[kWindow].integers;
  TF_FUSED_REQUIRE(
      window.empty() || (window.size() == 2 && Min(window[0], window[1]) >= kUnbounded),
      "window must be empty, or two bounds that are each 0 or more, or -1 for none");
  if (const Tensor* mask = Option(call, kQueryMask)) {
    TF_FUSED_REQUIRE(HasOneForEach(mask->shape, sizes.leading, sizes.queries),
                     "query_mask has shape ", mask->shape, ", but must have shape ",
                     sizes.leading.Append({sizes.queries}),
                     " or broadcast along the leading dimensions");
  }
  const Tensor *query_ids = Option(call, kQueryIds), *key_ids = Option(call, kKeyIds);
  TF_FUSED_REQUIRE(!query_ids == !key_ids, "query_ids and key_ids must be given together");
  if (!query_ids) return {};
  TF_FUSED_TRY(CheckIds("queries", *query_ids, sizes.leading, sizes.queries));
  return CheckIds("keys", *key_ids, sizes.leading, sizes.keys);
}

Status CheckLogitOptions(const Call& call, const Sizes& sizes) {
  // Float32 must hold both the cap and its reciprocal.
  const double cap = call.attributes[kSoftCap].RealOr(1);
  TF_FUSED_REQUIRE(1e-30 <= cap && cap <= 1e30, "soft_cap is ", cap,
                   ", but must be from 1e-30 to 1e30");
  const double ratio = std::abs(call.attributes[kScale].RealOr(1)) / cap;
  TF_FUSED_REQUIRE(
      call.attributes[kSoftCap].RealOr(0) == 0 || ratio == 0 || (1e-36 <= ratio && ratio <= 1e36),
      "scale / soft_cap is ", ratio, ", but must be from 1e-36 to 1e36");
  if (const Tensor* table = Option(call, kRelativeBias)) {
    TF_FUSED_TRY(CheckTermType(call, "relative_bias", *table));
    const Shape &shape = table->shape, slices = sizes.leading.Append({sizes.heads});
    TF_FUSED_REQUIRE(
        shape.rank() > 0 && shape.dim(-1) % 2 != 0 && Broadcasts(shape.DropLast(1), slices),
        "relative_bias has shape ", shape,
        ", but must be [..., H, 2R + 1]: an odd size, "
        "after sizes that broadcast to ",
        slices);
  }
  const Tensor* sinks = Option(call, kSinks);
  if (!sinks) return {};
  TF_FUSED_TRY(CheckTermType(call, "sinks", *sinks));
  return RequireShape("sinks", *sinks, {sizes.heads});
}

Status CheckInputs(const Call& call, Sizes& sizes) {
  TF_FUSED_TRY(CheckOperands(call, sizes));
  TF_FUSED_TRY(CheckBiasesAndMask(call, sizes.Logits()));
  TF_FUSED_TRY(CheckHiding(call, sizes.Logits()));
  TF_FUSED_TRY(CheckVisibility(call, sizes));
  TF_FUSED_TRY(CheckLogitOptions(call, sizes));
  return CheckOptions(call, sizes.leading);
}

Status InferForward(const Call& call) {
  Sizes sizes;
  TF_FUSED_TRY(CheckInputs(call, sizes));
  call.output(kOutput).shape = sizes.Output();
  call.output(kStatistics).shape = sizes.Statistics();
  return {};
}

Status InferBackward(const Call& call) {
  Sizes sizes;
  TF_FUSED_TRY(CheckInputs(call, sizes));
  TF_FUSED_TRY(RequireShape("output", call.input(kSavedOutput), sizes.Output()));
  TF_FUSED_TRY(RequireShape("statistics", call.input(kSavedStatistics), sizes.Statistics()));
  for (const Tensor& gradient : call.inputs[kDLogSumExp]) {
    TF_FUSED_REQUIRE(call.attributes[kWithLogSumExp].integer, "dlogsumexp needs with_logsumexp");
    TF_FUSED_TRY(RequireShape("dlogsumexp", gradient, sizes.LogSumExp()));
  }
  return RequireShape("upstream", call.input(kUpstream), sizes.Output());
}

// Describes how `tensor` broadcasts to the logits. `shape` is the tensor's own, perhaps with more
// axes of size 1.
LogitTerm Broadcast(const Tensor& tensor, const Shape& shape, int logits_rank) {
  Shape strides;
  while (strides.rank() + shape.rank() < logits_rank) strides.push_back(0);
  strides = strides.Append(shape.Strides());
  return {&tensor, strides.DropLast(3), strides.dim(-3), strides.dim(-2), strides.dim(-1)};
}

// Like Broadcast, for an optional tensor whose last axis is not that of the keys. The axes `ones`
// are inserted before that axis, so that the others line up with the logits.
LogitTerm BroadcastOwnAxis(const Tensor* tensor, const Shape& ones, int logits_rank) {
  if (!tensor) return {};
  return Broadcast(*tensor, tensor->shape.DropLast(1).Append(ones).Append({tensor->shape.dim(-1)}),
                   logits_rank);
}

#define TF_FUSED_OPERANDS                                                       \
  {"query"}, {"key"}, {"value"}, {"biases", TypeRule::kAnyFloat, Arity::kList}, \
      {"mask", TypeRule::kBool, Arity::kOptional},                              \
      {"query_offset", TypeRule::kIndex, Arity::kOptional}, {                   \
    "seed", TypeRule::kIndex, Arity::kOptional                                  \
  }
#define TF_FUSED_OPTIONS                                           \
  {"query_ids", TypeRule::kIndex, Arity::kOptional, 2},            \
      {"key_ids", TypeRule::kIndex, Arity::kOptional, 2},          \
      {"relative_bias", TypeRule::kAnyFloat, Arity::kOptional, 2}, \
      {"sinks", TypeRule::kAnyFloat, Arity::kOptional, 2},         \
      {"hidden_biases", TypeRule::kAnyFloat, Arity::kList, 4},     \
      {"ceiling", TypeRule::kAnyFloat, Arity::kOptional, 4},       \
      {"faint", TypeRule::kBool, Arity::kOptional, 4},             \
      {"query_mask", TypeRule::kBool, Arity::kOptional, 4}

constexpr Input kInputs[] = {TF_FUSED_OPERANDS, TF_FUSED_OPTIONS};
constexpr Input kGradientInputs[] = {TF_FUSED_OPERANDS,
                                     {"output"},
                                     {"statistics", TypeRule::kAccumulator},
                                     {"upstream"},
                                     {"dlogsumexp", TypeRule::kAccumulator, Arity::kOptional, 2},
                                     TF_FUSED_OPTIONS};
constexpr Output kOutputs[] = {{"output"}, {"statistics", TypeRule::kAccumulator}};
constexpr Output kGradients[] = {GradientOf(kQuery, "dquery"),
                                 GradientOf(kKey, "dkey"),
                                 GradientOf(kValue, "dvalue"),
                                 GradientOf(kBiases, "dbiases"),
                                 GradientOf(kDLogSumExp + 1 + kRelativeBias, "drelative_bias"),
                                 GradientOf(kDLogSumExp + 1 + kSinks, "dsinks"),
                                 GradientOf(kDLogSumExp + 1 + kHiddenBiases, "dhidden_biases")};
constexpr Attribute kAttributes[] = {{"scale", AttributeKind::kReal},
                                     {"causal", AttributeKind::kBool},
                                     {"dropout_rate", AttributeKind::kReal},
                                     {"window", AttributeKind::kIntegers, 2},
                                     {"soft_cap", AttributeKind::kReal, 2},
                                     // Whether the log-sum-exp is a result, with a gradient.
                                     {"with_logsumexp", AttributeKind::kBool, 2},
                                     {"hidden_adds", AttributeKind::kBool, 4},
                                     {"hidden_zeroes", AttributeKind::kBool, 4}};

}  // namespace

Problem::Problem(const Call& call) {
  const Shape& query = call.input(kQuery).shape;
  const Shape& value = call.input(kValue).shape;
  leading = query.DropLast(3);
  batches = leading.elements();
  queries = query.dim(-3);
  keys = value.dim(-3);
  heads = query.dim(-2);
  key_heads = value.dim(-2);
  group = heads / Max(key_heads, 1);
  key_size = query.dim(-1);
  value_size = value.dim(-1);
  scale = call.attributes[kScale].RealOr(1 / std::sqrt(static_cast<double>(Max(key_size, 1))));
  dropout_rate = call.attributes[kDropoutRate].RealOr(0);
  soft_cap = call.attributes[kSoftCap].RealOr(0);
  with_logsumexp = call.attributes[kWithLogSumExp].integer != 0;
  const Span<const int64_t> bounds = call.attributes[kWindow].integers;
  if (!bounds.empty()) window = {bounds[0], bounds[1]};
  if (call.attributes[kCausal].integer) window.right = 0;
  const int rank = query.rank();
  for (const Tensor& bias : call.inputs[kBiases])
    biases.push_back(Broadcast(bias, bias.shape, rank));
  own_biases = biases.size();
  for (const Tensor& bias : HiddenBiases(call)) biases.push_back(Broadcast(bias, bias.shape, rank));
  if (const Tensor* given = Option(call, kFaint)) faint = Broadcast(*given, given->shape, rank);
  for (const Tensor& given : call.inputs[kMask]) mask = Broadcast(given, given.shape, rank);
  query_ids = BroadcastOwnAxis(Option(call, kQueryIds), {1, 1}, rank);
  key_ids = BroadcastOwnAxis(Option(call, kKeyIds), {1, 1}, rank);
  query_mask = BroadcastOwnAxis(Option(call, kQueryMask), {1, 1}, rank);
  relative_bias = BroadcastOwnAxis(Option(call, kRelativeBias), {1}, rank);
  table_size = relative_bias.tensor ? relative_bias.tensor->shape.dim(-1) : 0;
  if (const Tensor* given = Option(call, kSinks)) sinks = Broadcast(*given, {heads, 1, 1}, rank);
  query_offset = call.optional_input(kQueryOffset);
  seed = call.optional_input(kSeed);
  ceiling = Option(call, kCeiling);
  if (biases.size() > own_biases && keys > 0 &&
      (mask.tensor || window.bounded() || key_ids.tensor)) {
    hiding = {true, call.attributes[kHiddenAdds].integer != 0,
              call.attributes[kHiddenZeroes].integer != 0};
  }
}

int64_t Problem::BatchOffset(const LogitTerm& term, int64_t batch) const {
  int64_t offset = 0;
  for (int i = leading.rank() - 1; i >= 0; --i) {
    offset += batch % leading[i] * term.leading_strides[i];
    batch /= leading[i];
  }
  return offset;
}

int64_t Problem::QueryOffset(int64_t batch) const {
  return query_offset ? query_offset->IntegerAt(query_offset->shape.rank() ? batch : 0) : 0;
}

}  // namespace attention

const Op kAttention = {"Attention",
                       "Biased attention that never stores the logits.",
                       attention::kInputs,
                       attention::kOutputs,
                       attention::kAttributes,
                       attention::InferForward};
const Op kAttentionGrad = {
    "AttentionGrad",       "The gradients of attention.", attention::kGradientInputs,
    attention::kGradients, attention::kAttributes,        attention::InferBackward};

}  // namespace tf_fused
