// The description of an op: its signature and its rule for shapes. The adapters for TensorFlow, XLA
// and Python (cc/tf and cc/python) derive everything else from it.
#pragma once

#include <string_view>

#include "cc/core/base/containers.h"
#include "cc/core/base/status.h"
#include "cc/core/base/tensor.h"

namespace tf_fused {

// Which types an input or an output may have.
enum class TypeRule {
  kShared,       // The op's float type, which is that of its first input.
  kAccumulator,  // AccumulatorOf(the op's float type).
  kAnyFloat,     // Any float type, which may differ from tensor to tensor.
  kIndex,        // int32 or int64, which may differ from tensor to tensor.
  kBool,
};

// The newest version of the ops' signatures, which SavedModels depend on. Each input and attribute
// names the version that added it, and TensorFlow lists them in the order of their versions.
inline constexpr int kFormatVersion = 4;

// How many tensors an argument holds: one, at most one, or any number.
enum class Arity { kOne, kOptional, kList };

struct Input {
  const char* name;
  TypeRule type = TypeRule::kShared;
  Arity arity = Arity::kOne;
  // The format version that added this input. If that is later than the op's first, calls must be
  // able to leave the input out.
  int since = 1;
};

inline constexpr int kNoInput = -1;

struct Output {
  const char* name;
  TypeRule type = TypeRule::kShared;
  // The position of an input that this output mirrors. The output then has one tensor for each of
  // that input's, by default of the same type and shape.
  int mirrors = kNoInput;
  // The position of an input of the same shape, whose buffer this output may take over if nothing
  // else holds it.
  int reuses = kNoInput;
  // The position of an input that this optional output just passes on. The kernel never sees such
  // an output.
  int aliases = kNoInput;
};

// Describes the output that is the gradient of the input at position `input`.
constexpr Output GradientOf(int input, const char* name, int reuses = kNoInput) {
  return {name, TypeRule::kShared, input, reuses};
}

enum class AttributeKind {
  kBool,
  kInteger,
  kIntegers,
  kText,
  // A float64 written as text, because TensorFlow's float attributes are float32.
  kReal,
};

// An option of an op that is not a tensor. Every attribute defaults to false, zero or empty.
struct Attribute {
  const char* name;
  AttributeKind kind;
  int since = 1;
};

// An attribute's value in a call. Only the field for its kind is set, and a kBool uses `integer`.
struct AttributeValue {
  int64_t integer = 0;
  Span<const int64_t> integers;
  std::string_view text;

  // The value of a kReal attribute, or `fallback` if it is empty.
  double RealOr(double fallback) const;
};

inline constexpr int kMaxArguments = 20;

// The arguments of one call of an op, in the order of the op's signature.
struct Call {
  InlineVector<Span<Tensor>, kMaxArguments> inputs;
  InlineVector<Span<Tensor>, kMaxArguments> outputs;
  InlineVector<AttributeValue, kMaxArguments> attributes;

  const Tensor& input(int i) const { return inputs[i][0]; }
  Tensor& output(int i) const { return outputs[i][0]; }
  // These return null if the input is absent, or if the output is absent or unwanted.
  const Tensor* optional_input(int i) const { return inputs[i].empty() ? nullptr : &inputs[i][0]; }
  const Tensor* wanted_output(int i, int position = 0) const {
    const bool wanted = position < outputs[i].size() && outputs[i][position].wanted;
    return wanted ? &outputs[i][position] : nullptr;
  }
};

struct Op {
  const char* name;
  const char* summary;
  Span<const Input> inputs;
  Span<const Output> outputs;
  Span<const Attribute> attributes;
  // Checks the input shapes, which may hold kUnknown, and sets the output shapes.
  Status (*infer_shapes)(const Call& call);

  // Whether every output is a gradient, so that any of them may be unwanted.
  bool is_gradient() const;
};

// Checks a call, and sets the type and shape of its outputs. A kernel may run only after this has
// passed with every size known. The caller supplies as many outputs as the signature has.
Status Infer(const Op& op, const Call& call);

// Fills every wanted output with zeros, for a call that has nothing to compute. Kernels return
// through this early, because an empty tensor's other sizes may be too large to loop over. Each
// device defines FillWithZeros in the namespace of its Context.
template <class Context>
Status ZeroOutputs(const Call& call, Context& context) {
  for (const Span<Tensor>& outputs : call.outputs) {
    for (const Tensor& output : outputs) {
      if (output.wanted) FillWithZeros(output, context);
    }
  }
  return {};
}

// Shape checks that several ops share. `layout` spells out the expected shape for the user.
Status RequireMinRank(const char* name, const Tensor& tensor, int rank, const char* layout);
Status RequireShape(const char* name, const Tensor& tensor, const Shape& expected);

}  // namespace tf_fused
