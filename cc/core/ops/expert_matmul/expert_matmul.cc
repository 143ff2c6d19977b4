// The signatures and shape checks of expert_matmul and its gradient.
#include "cc/core/ops/expert_matmul/expert_matmul.h"

#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace expert_matmul {
namespace {

constexpr Input kInputs[] = {{"x"},
                             {"kernels"},
                             {"index", TypeRule::kIndex},
                             {"biases", TypeRule::kShared, Arity::kOptional},
                             {"upstream"}};
constexpr Output kOutputs[] = {{"y"}};
constexpr Output kGradients[] = {GradientOf(kX, "dx"), GradientOf(kKernels, "dkernels"),
                                 GradientOf(kBiases, "dbiases")};
constexpr Attribute kAttributes[] = {{"transpose_kernels", AttributeKind::kBool}};

Status CheckInputs(const Call& call, Shape& y) {
  TF_FUSED_TRY(RequireMinRank("index", call.input(kIndex), 1, "[..., K]"));
  TF_FUSED_TRY(RequireMinRank("x", call.input(kX), 2, "[..., K, C] or [..., 1, C]"));
  const Shape& x = call.input(kX).shape;
  const Shape& index = call.input(kIndex).shape;
  Shape tokens = index.DropLast(1);
  int64_t choices = index.dim(-1);
  TF_FUSED_REQUIRE(Unify(tokens, x.DropLast(2)) && (x.dim(-2) == 1 || Unify(choices, x.dim(-2))),
                   "x has shape ", x, ", but must be [..., K, C] or [..., 1, C], where index ",
                   index, " is [..., K]");
  const bool transposed = call.attributes[kTransposeKernels].integer;
  Shape kernels = {kUnknown, kUnknown, kUnknown};
  kernels[transposed ? 2 : 1] = x.dim(-1);
  TF_FUSED_REQUIRE(Unify(kernels, call.input(kKernels).shape), "kernels has shape ",
                   call.input(kKernels).shape, ", but must be ",
                   transposed ? "[E, M, C]" : "[E, C, M]", " with the C of x ", x);
  const int64_t outputs = kernels[transposed ? 1 : 2];
  for (const Tensor& biases : call.inputs[kBiases]) {
    TF_FUSED_TRY(RequireShape("biases", biases, {kernels[0], outputs}));
  }
  y = tokens.Append({choices, outputs});
  return {};
}

Status InferForward(const Call& call) { return CheckInputs(call, call.output(kY).shape); }

Status InferBackward(const Call& call) {
  Shape y;
  TF_FUSED_TRY(CheckInputs(call, y));
  return RequireShape("upstream", call.input(kUpstream), y);
}

}  // namespace

Problem::Problem(const Call& call) : transposed(call.attributes[kTransposeKernels].integer) {
  const Shape& index = call.input(kIndex).shape;
  const Shape& kernels = call.input(kKernels).shape;
  slots = index.elements();
  experts = kernels[0];
  channels = kernels[transposed ? 2 : 1];
  outputs = kernels[transposed ? 1 : 2];
  slots_per_row = slots > 0 && call.input(kX).shape.dim(-2) == 1 ? index.dim(-1) : 1;
  has_nothing_to_sum = slots == 0 || experts == 0 || outputs == 0 ||
                       (channels == 0 && !call.optional_input(kBiases));
}

}  // namespace expert_matmul

const Op kExpertMatmul = {"ExpertMatmul",
                          "Multiplies each token by the kernels of the experts that it chose.",
                          {expert_matmul::kInputs, expert_matmul::kUpstream},
                          expert_matmul::kOutputs,
                          expert_matmul::kAttributes,
                          expert_matmul::InferForward};
const Op kExpertMatmulGrad = {"ExpertMatmulGrad",         "The gradients of the experts' products.",
                              expert_matmul::kInputs,     expert_matmul::kGradients,
                              expert_matmul::kAttributes, expert_matmul::InferBackward};

}  // namespace tf_fused
