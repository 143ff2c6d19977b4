// The signatures and shape checks of index_select_cat and its gradient.
#include "cc/core/ops/index_select_cat/index_select_cat.h"

#include "cc/core/base/arithmetic.h"
#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace index_select_cat {
namespace {

Status CheckSelection(Span<Tensor> sources, Span<Tensor> indices, Shape& output) {
  TF_FUSED_REQUIRE(indices.size() == sources.size(), "indices holds ", indices.size(),
                   " tensors, but must hold one for each of the ", sources.size(), " sources");
  int64_t total = 0;
  for (int i = 0; i < sources.size(); ++i) {
    TF_FUSED_REQUIRE(sources[i].shape.rank() >= 1, Entry{"sources", i},
                     " is a scalar, but must have rows to select");
    TF_FUSED_REQUIRE(indices[i].shape.rank() == 1, Entry{"indices", i}, " has shape ",
                     indices[i].shape, ", but must be a vector");
    const int64_t selected = indices[i].shape.Append(sources[i].shape.DropFirst(1)).elements();
    total = total == kUnknown || selected == kUnknown ? kUnknown : SaturatingAdd(total, selected);
  }
  output = {total};
  return {};
}

Status InferForward(const Call& call) {
  return CheckSelection(call.inputs[kSources], call.inputs[kIndices], call.output(kOutput).shape);
}

Status InferBackward(const Call& call) {
  for (Tensor& gradient : call.outputs[kDSources]) {
    TF_FUSED_REQUIRE(gradient.shape.rank() >= 1 && gradient.shape.dim(0) <= 0,
                     "source_shapes holds a tensor of shape ", gradient.shape,
                     ", but each must be [0, *source.shape]");
    gradient.shape = gradient.shape.DropFirst(1);
  }
  Shape output;
  TF_FUSED_TRY(CheckSelection(call.outputs[kDSources], call.inputs[kIndices], output));
  return RequireShape("upstream", call.input(kUpstream), output);
}

constexpr Input kInputs[] = {{"sources", TypeRule::kShared, Arity::kList},
                             {"indices", TypeRule::kIndex, Arity::kList}};
constexpr Input kGradientInputs[] = {
    {"source_shapes", TypeRule::kShared, Arity::kList}, kInputs[kIndices], {"upstream"}};
constexpr Output kOutputs[] = {{"output"}};
constexpr Output kGradients[] = {GradientOf(kSourceShapes, "dsources")};

}  // namespace
}  // namespace index_select_cat

const Op kIndexSelectCat = {"IndexSelectCat",
                            "Selects rows of several sources into one flat vector.",
                            index_select_cat::kInputs,
                            index_select_cat::kOutputs,
                            {},
                            index_select_cat::InferForward};
const Op kIndexSelectCatGrad = {"IndexSelectCatGrad",
                                "The dense gradients of an index select.",
                                index_select_cat::kGradientInputs,
                                index_select_cat::kGradients,
                                {},
                                index_select_cat::InferBackward};

}  // namespace tf_fused
