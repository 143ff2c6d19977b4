// The signatures and shape checks of additive scores and their gradient.
#include "cc/core/ops/additive_scores/additive_scores.h"

#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace additive_scores {
namespace {

Status CheckInputs(const Call& call, Shape& scores) {
  const Shape& query = call.input(kQuery).shape;
  const Shape& keys = call.input(kKeys).shape;
  TF_FUSED_TRY(RequireMinRank("query", call.input(kQuery), 2, "[..., Tq, N]"));
  Shape unified = query.DropLast(2).Append({kUnknown, query.dim(-1)});
  TF_FUSED_REQUIRE(Unify(unified, keys), "keys has shape ", keys,
                   ", but must be [..., Tk, N] with the leading dimensions and N of query ", query);
  TF_FUSED_TRY(RequireShape("weight", call.input(kWeight), {unified.dim(-1)}));
  for (const Tensor& bias : call.inputs[kBias]) {
    TF_FUSED_TRY(RequireShape("bias", bias, {unified.dim(-1)}));
  }
  scores = unified.DropLast(2).Append({query.dim(-2), keys.dim(-2)});
  return {};
}

Status InferForward(const Call& call) { return CheckInputs(call, call.output(kScores).shape); }

Status InferBackward(const Call& call) {
  Shape scores;
  TF_FUSED_TRY(CheckInputs(call, scores));
  return RequireShape("upstream", call.input(kUpstream), scores);
}

constexpr Input kInputs[] = {
    {"query"}, {"keys"}, {"weight"}, {"bias", TypeRule::kShared, Arity::kOptional}, {"upstream"}};
constexpr Output kOutputs[] = {{"scores"}};
constexpr Output kGradients[] = {GradientOf(kQuery, "dquery"), GradientOf(kKeys, "dkeys"),
                                 GradientOf(kWeight, "dweight"), GradientOf(kBias, "dbias")};

}  // namespace

Problem::Problem(const Call& call)
    : batches(call.input(kQuery).shape.DropLast(2).elements()),
      queries(call.input(kQuery).shape.dim(-2)),
      keys(call.input(kKeys).shape.dim(-2)),
      channels(call.input(kQuery).shape.dim(-1)) {}

}  // namespace additive_scores

const Op kAdditiveScores = {"AdditiveScores",
                            "Bahdanau scores that never store the hidden activations.",
                            {additive_scores::kInputs, additive_scores::kUpstream},
                            additive_scores::kOutputs,
                            {},
                            additive_scores::InferForward};
const Op kAdditiveScoresGrad = {"AdditiveScoresGrad",
                                "The gradients of additive scores.",
                                additive_scores::kInputs,
                                additive_scores::kGradients,
                                {},
                                additive_scores::InferBackward};

}  // namespace tf_fused
