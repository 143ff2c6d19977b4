// The signatures and shape checks of triangle multiplication and its gradient.
#include "cc/core/ops/triangle_multiplication/triangle_multiplication.h"

#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace triangle_multiplication {
namespace {

constexpr Input kInputs[] = {{"pair"},
                             {"mask", TypeRule::kBool, Arity::kOptional},
                             {"projections", TypeRule::kAccumulator},
                             {"output_map", TypeRule::kAccumulator},
                             {"left", TypeRule::kAccumulator},
                             {"right", TypeRule::kAccumulator},
                             {"product", TypeRule::kAccumulator},
                             {"upstream"}};

Status CheckInputs(const Call& call, Shape& hidden) {
  TF_FUSED_TRY(RequireMinRank("pair", call.input(kPair), 3, "[..., N, N, C]"));
  const Shape& pair = call.input(kPair).shape;
  int64_t residues = pair.dim(-2);
  TF_FUSED_REQUIRE(Unify(residues, pair.dim(-3)), "pair has shape ", pair,
                   ", but must be [..., N, N, C]");
  for (const Tensor& mask : call.inputs[kMask]) {
    TF_FUSED_TRY(RequireShape("mask", mask, pair.DropLast(1)));
  }
  const Shape& map = call.input(kOutputMap).shape;
  const int64_t channels = pair.dim(-1);
  TF_FUSED_REQUIRE(Compatible(map, {kUnknown, channels}) && map.dim(0) != 0,
                   "output_map has shape ", map, ", but must be [H + 1, C] for pair ", pair);
  const int64_t width = map.dim(0) == kUnknown ? kUnknown : map.dim(0) - 1;
  const bool is_known = width != kUnknown && channels != kUnknown;
  hidden = pair.DropLast(1).Append({width});
  return RequireShape(
      "projections", call.input(kProjections),
      {channels == kUnknown ? kUnknown : channels + 1, is_known ? 4 * width + channels : kUnknown});
}

Status InferForward(const Call& call) {
  Shape hidden;
  TF_FUSED_TRY(CheckInputs(call, hidden));
  call.output(kOutput).shape = call.input(kPair).shape;
  for (int saved : {kLeft, kRight, kProduct}) call.output(saved).shape = hidden;
  return {};
}

Status InferBackward(const Call& call) {
  Shape hidden;
  TF_FUSED_TRY(CheckInputs(call, hidden));
  for (int saved : {kSavedLeft, kSavedRight, kSavedProduct}) {
    TF_FUSED_TRY(RequireShape(kInputs[saved].name, call.input(saved), hidden));
  }
  return RequireShape("upstream", call.input(kUpstream), call.input(kPair).shape);
}

constexpr Output kOutputs[] = {{"output"},
                               {"left", TypeRule::kAccumulator},
                               {"right", TypeRule::kAccumulator},
                               {"product", TypeRule::kAccumulator}};
constexpr Output kGradients[] = {GradientOf(kPair, "dpair"),
                                 GradientOf(kProjections, "dprojections"),
                                 GradientOf(kOutputMap, "doutput_map")};
constexpr Attribute kAttributes[] = {{"incoming", AttributeKind::kBool}};

}  // namespace
}  // namespace triangle_multiplication

const Op kTriangleMultiplication = {
    "TriangleMultiplication",
    "AlphaFold's triangle multiplication.",
    {triangle_multiplication::kInputs, triangle_multiplication::kSavedLeft},
    triangle_multiplication::kOutputs,
    triangle_multiplication::kAttributes,
    triangle_multiplication::InferForward};
const Op kTriangleMultiplicationGrad = {
    "TriangleMultiplicationGrad",         "The gradients of a triangle multiplication.",
    triangle_multiplication::kInputs,     triangle_multiplication::kGradients,
    triangle_multiplication::kAttributes, triangle_multiplication::InferBackward};

}  // namespace tf_fused
