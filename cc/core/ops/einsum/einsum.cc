// The signatures and shape checks of einsum and its gradient.
#include "cc/core/ops/einsum/einsum.h"

#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace einsum {
namespace {

Status Parse(const Call& call, Equation& equation) {
  const Shape shapes[] = {call.input(kFirstOperand).shape, call.input(kSecondOperand).shape};
  return ParseEquation(call.attributes[kEquation].text, shapes, equation);
}

Status InferForward(const Call& call) {
  Equation equation;
  TF_FUSED_TRY(Parse(call, equation));
  call.output(kOutput).shape = equation.OutputShape();
  return {};
}

Status InferBackward(const Call& call) {
  Equation equation;
  TF_FUSED_TRY(Parse(call, equation));
  return RequireShape("upstream", call.input(kUpstream), equation.OutputShape());
}

constexpr Input kInputs[] = {{"a"}, {"b"}, {"upstream"}};
constexpr Output kOutputs[] = {{"output"}};
constexpr Output kGradients[] = {GradientOf(kFirstOperand, "da"), GradientOf(kSecondOperand, "db")};
constexpr Attribute kAttributes[] = {{"equation", AttributeKind::kText}};

}  // namespace
}  // namespace einsum

const Op kEinsum = {"Einsum",
                    "Einsum of two operands, with NumPy's rules.",
                    {einsum::kInputs, einsum::kUpstream},
                    einsum::kOutputs,
                    einsum::kAttributes,
                    einsum::InferForward};
const Op kEinsumGrad = {"EinsumGrad",        "The gradients of an einsum of two operands.",
                        einsum::kInputs,     einsum::kGradients,
                        einsum::kAttributes, einsum::InferBackward};

}  // namespace tf_fused
