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
  Shape Statistics() const { return leading.Append({queries, heads, 2}); }
};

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

Status CheckBiasesAndMask(const Call& call, const Shape& logits) {
  const Span<Tensor> biases = call.inputs[kBiases];
  const DType dtype = call.input(kQuery).dtype;
  TF_FUSED_REQUIRE(biases.size() <= kMaxBiases, "biases holds ", biases.size(),
                   " tensors, but the limit is ", kMaxBiases);
  for (int i = 0; i < biases.size(); ++i) {
    TF_FUSED_REQUIRE(biases[i].dtype == dtype || biases[i].dtype == DType::kFloat32,
                     Entry{"biases", i}, " has type ", biases[i].dtype,
                     ", but must be float32 or have the type of query, ", dtype);
    TF_FUSED_REQUIRE(Broadcasts(biases[i].shape, logits), Entry{"biases", i}, " has shape ",
                     biases[i].shape,
                     ", but must broadcast to the logits [..., H, Lq, Lk] = ", logits);
  }
  if (const Tensor* mask = call.optional_input(kMask)) {
    const int rank = mask->shape.rank();
    TF_FUSED_REQUIRE(rank == 1 || rank == 2 || rank == logits.rank(), "mask has shape ",
                     mask->shape, ", but must have rank 1, 2 or that of the logits ", logits,
                     "; give a [B, Lq, Lk] mask its head axis with mask[:, None]");
    TF_FUSED_REQUIRE(Broadcasts(mask->shape, logits), "mask has shape ", mask->shape,
                     ", but must broadcast to the logits [..., H, Lq, Lk] = ", logits);
  }
  return {};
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

Status CheckInputs(const Call& call, Sizes& sizes) {
  TF_FUSED_TRY(CheckOperands(call, sizes));
  TF_FUSED_TRY(CheckBiasesAndMask(call, sizes.Logits()));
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
  return RequireShape("upstream", call.input(kUpstream), sizes.Output());
}

LogitTerm Broadcast(const Tensor& tensor, int logits_rank) {
  Shape strides;
  while (strides.rank() + tensor.shape.rank() < logits_rank) strides.push_back(0);
  strides = strides.Append(tensor.shape.Strides());
  return {&tensor, strides.DropLast(3), strides.dim(-3), strides.dim(-2), strides.dim(-1)};
}

constexpr Input kInputs[] = {
    {"query"},
    {"key"},
    {"value"},
    {"biases", TypeRule::kAnyFloat, Arity::kList},
    {"mask", TypeRule::kBool, Arity::kOptional},
    {"query_offset", TypeRule::kIndex, Arity::kOptional},
    {"seed", TypeRule::kIndex, Arity::kOptional},
    {"output"},
    {"statistics", TypeRule::kAccumulator},
    {"upstream"},
};
constexpr Output kOutputs[] = {{"output"}, {"statistics", TypeRule::kAccumulator}};
constexpr Output kGradients[] = {GradientOf(kQuery, "dquery"), GradientOf(kKey, "dkey"),
                                 GradientOf(kValue, "dvalue"), GradientOf(kBiases, "dbiases")};
constexpr Attribute kAttributes[] = {{"scale", AttributeKind::kReal},
                                     {"causal", AttributeKind::kBool},
                                     {"dropout_rate", AttributeKind::kReal}};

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
  causal = call.attributes[kCausal].integer != 0;
  for (const Tensor& bias : call.inputs[kBiases]) biases.push_back(Broadcast(bias, query.rank()));
  if (!call.inputs[kMask].empty()) mask = Broadcast(call.input(kMask), query.rank());
  query_offset = call.optional_input(kQueryOffset);
  seed = call.optional_input(kSeed);
}

int64_t Problem::BatchOffset(const LogitTerm& term, int64_t batch) const {
  int64_t offset = 0;
  for (int i = leading.rank() - 1; i >= 0; --i) {
    offset += batch % leading[i] * term.leading_strides[i];
    batch /= leading[i];
  }
  return offset;
}

Visibility Problem::VisibilityOf(int64_t batch) const {
  const int64_t offset =
      query_offset ? query_offset->IntegerAt(query_offset->shape.rank() ? batch : 0) : 0;
  return {causal, offset, queries, keys};
}

}  // namespace attention

const Op kAttention = {"Attention",
                       "Biased attention that never stores the logits.",
                       {attention::kInputs, attention::kSavedOutput},
                       attention::kOutputs,
                       attention::kAttributes,
                       attention::InferForward};
const Op kAttentionGrad = {"AttentionGrad",        "The gradients of attention.",
                           attention::kInputs,     attention::kGradients,
                           attention::kAttributes, attention::InferBackward};

}  // namespace tf_fused
