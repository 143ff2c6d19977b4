// The signatures and shape checks of scaled_index_add and its gradient.
#include "cc/core/ops/scaled_index_add/scaled_index_add.h"

#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace scaled_index_add {
namespace {

Status CheckInputs(const Call& call, const char* input_name, Shape& output) {
  const Shape& input = call.input(kInput).shape;
  const Shape& index = call.input(kIndex).shape;
  TF_FUSED_TRY(RequireMinRank(input_name, call.input(kInput), 2, "[B, ..., D]"));
  TF_FUSED_REQUIRE(index.rank() == 1, "index has shape ", index, ", but must be a vector");
  Shape source = index.Append(input.DropFirst(1));
  TF_FUSED_REQUIRE(Unify(source, call.input(kSource).shape), "source has shape ",
                   call.input(kSource).shape, ", but must have shape ", source, ": one row of ",
                   input_name, " for each entry of index");
  for (const Tensor& scaling : call.inputs[kScaling]) {
    TF_FUSED_TRY(RequireShape("scaling", scaling, {source.dim(-1)}));
    Unify(source.back(), scaling.shape.dim(0));
  }
  output = input.First(1).Append(source.DropFirst(1));
  return RequireShape("alpha", call.input(kAlpha), {});
}

Status InferForward(const Call& call) {
  return CheckInputs(call, "input", call.output(kOutput).shape);
}

Status InferBackward(const Call& call) {
  Shape output;
  return CheckInputs(call, "upstream", output);
}

constexpr Input kInputs[] = {{"input"},
                             {"index", TypeRule::kIndex},
                             {"source"},
                             {"scaling", TypeRule::kShared, Arity::kOptional},
                             {"alpha", TypeRule::kAnyFloat}};
constexpr Input kGradientInputs[] = {
    {"upstream"}, kInputs[kIndex], kInputs[kSource], kInputs[kScaling], kInputs[kAlpha]};
constexpr Output kOutputs[] = {{"output", TypeRule::kShared, kNoInput, /*reuses=*/kInput}};
constexpr Output kGradients[] = {GradientOf(kSource, "dsource"), GradientOf(kScaling, "dscaling")};

}  // namespace
}  // namespace scaled_index_add

const Op kScaledIndexAdd = {"ScaledIndexAdd",
                            "Adds scaled rows of source to chosen rows of input.",
                            scaled_index_add::kInputs,
                            scaled_index_add::kOutputs,
                            {},
                            scaled_index_add::InferForward};
const Op kScaledIndexAddGrad = {"ScaledIndexAddGrad",
                                "The gradients of a scaled index add.",
                                scaled_index_add::kGradientInputs,
                                scaled_index_add::kGradients,
                                {},
                                scaled_index_add::InferBackward};

}  // namespace tf_fused
