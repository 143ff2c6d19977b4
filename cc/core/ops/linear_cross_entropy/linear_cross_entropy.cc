// The signatures and checks of linear_cross_entropy and its gradient.
#include "cc/core/ops/linear_cross_entropy/linear_cross_entropy.h"

#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace linear_cross_entropy {
namespace {

constexpr Input kInputs[] = {{"hidden"},
                             {"kernel"},
                             {"labels", TypeRule::kIndex},
                             {"bias", TypeRule::kShared, Arity::kOptional},
                             {"weights", TypeRule::kAnyFloat, Arity::kOptional},
                             {"upstream", TypeRule::kAccumulator},
                             {"unit_dhidden", TypeRule::kAccumulator},
                             {"unit_dkernel", TypeRule::kAccumulator},
                             {"unit_dbias", TypeRule::kAccumulator}};
constexpr Output kOutputs[] = {{"loss", TypeRule::kAccumulator},
                               {"predictions", TypeRule::kIndex},
                               {"unit_dhidden", TypeRule::kAccumulator},
                               {"unit_dkernel", TypeRule::kAccumulator},
                               {"unit_dbias", TypeRule::kAccumulator}};
constexpr Output kGradients[] = {GradientOf(kHidden, "dhidden", kFirstUnitInput + kDHidden),
                                 GradientOf(kKernel, "dkernel", kFirstUnitInput + kDKernel),
                                 GradientOf(kBias, "dbias")};
constexpr Attribute kAttributes[] = {
    {"transpose_kernel", AttributeKind::kBool}, {"soft_cap", AttributeKind::kReal},
    {"label_smoothing", AttributeKind::kReal},  {"ignore_label", AttributeKind::kIntegers},
    {"reduction", AttributeKind::kText},        {"with_predictions", AttributeKind::kBool},
    {"with_dhidden", AttributeKind::kBool},     {"with_dkernel", AttributeKind::kBool},
    {"with_dbias", AttributeKind::kBool}};

Reduction ReductionOf(const Call& call) {
  const std::string_view text = call.attributes[kReduction].text;
  return text == "none" ? Reduction::kNone : text == "sum" ? Reduction::kSum : Reduction::kMean;
}

Status CheckOptions(const Call& call) {
  const double cap = call.attributes[kSoftCap].RealOr(1);
  TF_FUSED_REQUIRE(1e-30 <= cap && cap <= 1e30, "soft_cap is ", cap,
                   ", but must be from 1e-30 to 1e30");
  const double smoothing = call.attributes[kLabelSmoothing].RealOr(0);
  TF_FUSED_REQUIRE(0 <= smoothing && smoothing <= 1, "label_smoothing is ", smoothing,
                   ", but must be from 0 to 1");
  const int ignored = call.attributes[kIgnoreLabel].integers.size();
  TF_FUSED_REQUIRE(ignored <= 1, "ignore_label holds ", ignored,
                   " labels, but must hold at most one");
  const std::string_view reduction = call.attributes[kReduction].text;
  TF_FUSED_REQUIRE(
      reduction.empty() || reduction == "mean" || ReductionOf(call) != Reduction::kMean,
      "reduction is '", reduction, "', but must be 'mean', 'sum' or 'none'");
  for (int gradient = 0; gradient < kGradientCount; ++gradient) {
    TF_FUSED_REQUIRE(!HasUnitGradient(call, gradient) || reduction != "none",
                     kAttributes[kFirstWithUnit + gradient].name,
                     " is set, but needs the reduction 'mean' or 'sum'");
  }
  TF_FUSED_REQUIRE(!HasUnitGradient(call, kDBias) || call.optional_input(kBias),
                   "with_dbias is set, but there is no bias");
  return {};
}

bool Broadcasts(const Shape& from, const Shape& to) {
  if (from.rank() > to.rank()) return false;
  for (int axis = -from.rank(); axis < 0; ++axis) {
    if (from.dim(axis) != 1 && !Compatible({from.dim(axis)}, {to.dim(axis)})) return false;
  }
  return true;
}

struct Results {
  Shape loss, predictions, units[kGradientCount];
};

Status CheckInputs(const Call& call, Results& results) {
  TF_FUSED_TRY(CheckOptions(call));
  TF_FUSED_TRY(RequireMinRank("hidden", call.input(kHidden), 1, "[..., C]"));
  const Shape& hidden = call.input(kHidden).shape;
  const bool transposed = call.attributes[kTransposeKernel].integer;
  Shape kernel = transposed ? Shape{kUnknown, hidden.dim(-1)} : Shape{hidden.dim(-1), kUnknown};
  TF_FUSED_REQUIRE(Unify(kernel, call.input(kKernel).shape), "kernel has shape ",
                   call.input(kKernel).shape, ", but must be ", transposed ? "[V, C]" : "[C, V]",
                   " with the C of hidden ", hidden);
  Shape tokens = hidden.DropLast(1);
  TF_FUSED_TRY(RequireShape("labels", call.input(kLabels), tokens));
  Unify(tokens, call.input(kLabels).shape);
  for (const Tensor& weights : call.inputs[kWeights]) {
    TF_FUSED_REQUIRE(Broadcasts(weights.shape, tokens), "weights has shape ", weights.shape,
                     ", but must broadcast to the shape of labels, ", tokens);
  }
  const Shape words = {kernel.dim(transposed ? 0 : 1)};
  for (const Tensor& bias : call.inputs[kBias]) TF_FUSED_TRY(RequireShape("bias", bias, words));

  results = {ReductionOf(call) == Reduction::kNone ? tokens : Shape(),
             call.attributes[kWithPredictions].integer ? tokens : Shape{0},
             {hidden, kernel, words}};
  for (int gradient = 0; gradient < kGradientCount; ++gradient) {
    if (!HasUnitGradient(call, gradient)) results.units[gradient] = {0};
  }
  return {};
}

Status InferForward(const Call& call) {
  Results results;
  TF_FUSED_TRY(CheckInputs(call, results));
  call.output(kLoss).shape = results.loss;
  call.output(kPredictions).shape = results.predictions;
  for (int i = 0; i < kGradientCount; ++i)
    call.output(kFirstUnitOutput + i).shape = results.units[i];
  return {};
}

Status InferBackward(const Call& call) {
  Results results;
  TF_FUSED_TRY(CheckInputs(call, results));
  for (int i = 0; i < kGradientCount; ++i) {
    const int input = kFirstUnitInput + i;
    TF_FUSED_TRY(RequireShape(kInputs[input].name, call.input(input), results.units[i]));
  }
  return RequireShape("upstream", call.input(kUpstream), results.loss);
}

}  // namespace

Problem::Problem(const Call& call)
    : tokens(call.input(kLabels).shape.elements()),
      channels(call.input(kHidden).shape.dim(-1)),
      transposed(call.attributes[kTransposeKernel].integer),
      soft_cap(call.attributes[kSoftCap].RealOr(0)),
      smoothing(call.attributes[kLabelSmoothing].RealOr(0)),
      reduction(ReductionOf(call)) {
  words = call.input(kKernel).shape.dim(transposed ? 0 : 1);
  const Span<const int64_t> ignored = call.attributes[kIgnoreLabel].integers;
  ignore_label = ignored.empty() ? nullptr : ignored.begin();
}

}  // namespace linear_cross_entropy

const Op kLinearCrossEntropy = {"LinearCrossEntropy",
                                "A product and its softmax cross-entropy, without the logits.",
                                {linear_cross_entropy::kInputs, linear_cross_entropy::kUpstream},
                                linear_cross_entropy::kOutputs,
                                linear_cross_entropy::kAttributes,
                                linear_cross_entropy::InferForward};
const Op kLinearCrossEntropyGrad = {
    "LinearCrossEntropyGrad",          "The gradients of a linear cross-entropy.",
    linear_cross_entropy::kInputs,     linear_cross_entropy::kGradients,
    linear_cross_entropy::kAttributes, linear_cross_entropy::InferBackward};

}  // namespace tf_fused
