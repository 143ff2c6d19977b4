// The signatures and shape checks of the outer product mean and its gradient.
#include "cc/core/ops/outer_product_mean/outer_product_mean.h"

#include "cc/core/base/arithmetic.h"
#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace outer_product_mean {
namespace {

Status CheckInputs(const Call& call, Shape& output, Shape& sides) {
  TF_FUSED_TRY(RequireMinRank("msa", call.input(kMsa), 3, "[..., S, N, C]"));
  const Shape& msa = call.input(kMsa).shape;
  for (const Tensor& mask : call.inputs[kMask]) {
    TF_FUSED_TRY(RequireShape("mask", mask, msa.DropLast(1)));
  }
  const Shape& projections = call.input(kProjections).shape;
  const int64_t rows = msa.dim(-1) == kUnknown ? kUnknown : msa.dim(-1) + 1;
  TF_FUSED_REQUIRE(Compatible(projections, {rows, kUnknown}) && projections.dim(1) % 2 != 1,
                   "projections has shape ", projections, ", but must be [C + 1, 2 * H] for msa ",
                   msa);
  const int64_t both = projections.dim(1);
  const int64_t products =
      both == kUnknown ? kUnknown : SaturatingAdd(SaturatingMul(both / 2, both / 2), 1);
  TF_FUSED_TRY(RequireShape("output_map", call.input(kOutputMap), {products, kUnknown}));
  output = msa.DropLast(3).Append({msa.dim(-2), msa.dim(-2), call.input(kOutputMap).shape.dim(1)});
  sides = msa.DropLast(1).Append({both});
  return {};
}

Status InferForward(const Call& call) {
  return CheckInputs(call, call.output(kOutput).shape, call.output(kSides).shape);
}

Status InferBackward(const Call& call) {
  Shape output, sides;
  TF_FUSED_TRY(CheckInputs(call, output, sides));
  TF_FUSED_TRY(RequireShape("sides", call.input(kSavedSides), sides));
  return RequireShape("upstream", call.input(kUpstream), output);
}

constexpr Input kInputs[] = {{"msa"},
                             {"mask", TypeRule::kBool, Arity::kOptional},
                             {"projections", TypeRule::kAccumulator},
                             {"output_map", TypeRule::kAccumulator},
                             {"sides", TypeRule::kAccumulator},
                             {"upstream"}};
constexpr Output kOutputs[] = {{"output"}, {"sides", TypeRule::kAccumulator}};
constexpr Output kGradients[] = {GradientOf(kMsa, "dmsa"), GradientOf(kProjections, "dprojections"),
                                 GradientOf(kOutputMap, "doutput_map")};

}  // namespace
}  // namespace outer_product_mean

const Op kOuterProductMean = {"OuterProductMean",
                              "AlphaFold's outer product mean, which never stores the products.",
                              {outer_product_mean::kInputs, outer_product_mean::kSavedSides},
                              outer_product_mean::kOutputs,
                              {},
                              outer_product_mean::InferForward};
const Op kOuterProductMeanGrad = {"OuterProductMeanGrad",
                                  "The gradients of an outer product mean.",
                                  outer_product_mean::kInputs,
                                  outer_product_mean::kGradients,
                                  {},
                                  outer_product_mean::InferBackward};

}  // namespace tf_fused
