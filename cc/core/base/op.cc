// The checks that every op's call goes through, and the inference of its outputs.
#include "cc/core/base/op.h"

#include <charconv>
#include <cmath>

#include "cc/core/base/arithmetic.h"

namespace tf_fused {
namespace {

bool ParseReal(std::string_view text, double& value) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  return error == std::errc() && stop == end && std::isfinite(value);
}

// The type that `rule` gives a tensor, if the op's float type is `shared`. An op may take indices
// of either integer type, but returns them as int64.
DType TypeUnder(TypeRule rule, DType shared) {
  return rule == TypeRule::kAccumulator ? AccumulatorOf(shared)
         : rule == TypeRule::kIndex     ? DType::kInt64
         : rule == TypeRule::kBool      ? DType::kBool
                                        : shared;
}

Status CheckType(const Input& input, DType dtype, DType shared) {
  if (input.type == TypeRule::kIndex) {
    TF_FUSED_REQUIRE(dtype == DType::kInt32 || dtype == DType::kInt64, input.name, " has type ",
                     dtype, ", but must be int32 or int64");
  } else if (input.type == TypeRule::kAnyFloat || input.type == TypeRule::kShared) {
    TF_FUSED_REQUIRE(dtype <= DType::kFloat64, input.name, " has type ", dtype,
                     ", but must have a float type");
  }
  if (input.type == TypeRule::kIndex || input.type == TypeRule::kAnyFloat) return {};
  TF_FUSED_REQUIRE(dtype == TypeUnder(input.type, shared), input.name, " has type ", dtype,
                   ", but must be ", TypeUnder(input.type, shared));
  return {};
}

// Checks a tensor's rank and number of elements. A size of 0 counts as 1 here, because kernels
// multiply the other sizes even of an empty tensor.
Status CheckSize(const char* name, const Shape& shape) {
  TF_FUSED_REQUIRE(shape.rank() <= kMaxRank, name, " has rank ", shape.rank(),
                   ", but the limit is ", kMaxRank);
  int64_t product = 1;
  for (int64_t size : shape) product = SaturatingMul(product, Max(size, 1));
  TF_FUSED_REQUIRE(product <= int64_t{1} << kElementBits, name, " has shape ", shape,
                   ", but the product of its sizes must not exceed 2^", kElementBits);
  return {};
}

Status CheckInputs(const Op& op, const Call& call) {
  TF_FUSED_REQUIRE(!call.inputs[0].empty(), op.inputs[0].name, " must hold at least one tensor");
  for (int i = 0; i < op.inputs.size(); ++i) {
    const Input& input = op.inputs[i];
    const int count = call.inputs[i].size();
    TF_FUSED_REQUIRE(input.arity == Arity::kList || count == 1 ||
                         (input.arity == Arity::kOptional && count == 0),
                     input.name, " must be one tensor, but holds ", count);
    for (const Tensor& tensor : call.inputs[i]) {
      TF_FUSED_TRY(CheckType(input, tensor.dtype, call.input(0).dtype));
      TF_FUSED_TRY(CheckSize(input.name, tensor.shape));
    }
  }
  return {};
}

Status CheckAttributes(const Op& op, const Call& call) {
  for (int i = 0; i < op.attributes.size(); ++i) {
    const std::string_view text = call.attributes[i].text;
    double value = 0;
    TF_FUSED_REQUIRE(
        op.attributes[i].kind != AttributeKind::kReal || text.empty() || ParseReal(text, value),
        op.attributes[i].name, " is '", text, "', but must be a finite number");
  }
  return {};
}

}  // namespace

double AttributeValue::RealOr(double fallback) const {
  double value = 0;
  return ParseReal(text, value) ? value : fallback;
}

bool Op::is_gradient() const {
  return std::all_of(outputs.begin(), outputs.end(),
                     [](const Output& output) { return output.mirrors != kNoInput; });
}

Status Infer(const Op& op, const Call& call) {
  TF_FUSED_TRY(CheckInputs(op, call));
  TF_FUSED_TRY(CheckAttributes(op, call));
  for (int i = 0; i < op.outputs.size(); ++i) {
    const Output& output = op.outputs[i];
    const int model = output.mirrors != kNoInput ? output.mirrors : output.aliases;
    for (int position = 0; position < call.outputs[i].size(); ++position) {
      Tensor& tensor = call.outputs[i][position];
      if (model == kNoInput) {
        tensor.dtype = TypeUnder(output.type, call.input(0).dtype);
        continue;
      }
      TF_FUSED_REQUIRE(position < call.inputs[model].size(), output.name,
                       " must be at most one tensor");
      tensor.dtype = call.inputs[model][position].dtype;
      tensor.shape = call.inputs[model][position].shape;
    }
  }
  TF_FUSED_TRY(op.infer_shapes(call));
  for (int i = 0; i < op.outputs.size(); ++i) {
    for (const Tensor& tensor : call.outputs[i]) {
      TF_FUSED_TRY(CheckSize(op.outputs[i].name, tensor.shape));
    }
  }
  return {};
}

Status RequireMinRank(const char* name, const Tensor& tensor, int rank, const char* layout) {
  TF_FUSED_REQUIRE(tensor.shape.rank() >= rank, name, " has shape ", tensor.shape, ", but must be ",
                   layout);
  return {};
}

Status RequireShape(const char* name, const Tensor& tensor, const Shape& expected) {
  TF_FUSED_REQUIRE(Compatible(tensor.shape, expected), name, " has shape ", tensor.shape,
                   ", but must have shape ", expected);
  return {};
}

}  // namespace tf_fused
