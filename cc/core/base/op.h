// What an op is: a signature and shape rules. Adapters derive everything else from this.
#pragma once

#include <string_view>

#include "cc/core/base/containers.h"
#include "cc/core/base/status.h"
#include "cc/core/base/tensor.h"

namespace tf_fused {

enum class TypeRule {
  kShared,       // The op's one float type.
  kAccumulator,  // AccumulatorOf(that type).
  kAnyFloat,     // A float type of its own, for each tensor.
  kIndex,        // int32 or int64, for each tensor.
  kBool,
};

// Of what SavedModels hold of the ops.
inline constexpr int kFormatVersion = 4;

enum class Arity { kOne, kOptional, kList };

struct Input {
  const char* name;
  TypeRule type = TypeRule::kShared;
  Arity arity = Arity::kOne;
  // The format version that added it. A later one than the op's own must be optional.
  int since = 1;
};

inline constexpr int kNoInput = -1;

struct Output {
  const char* name;
  TypeRule type = TypeRule::kShared;
  // If set, there is one tensor for each of this input's, by default of the same type and shape.
  int mirrors = kNoInput;
  // An input of the same shape whose buffer the kernel can overwrite, if nobody else holds it.
  int reuses = kNoInput;
  // If set, this optional output is that input itself, and the kernel never sees it.
  int aliases = kNoInput;
};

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

// Every attribute defaults to false, zero or empty.
struct Attribute {
  const char* name;
  AttributeKind kind;
  int since = 1;
};

struct AttributeValue {
  int64_t integer = 0;
  Span<const int64_t> integers;
  std::string_view text;

  // The value of a kReal attribute, or `fallback` if it is empty.
  double RealOr(double fallback) const;
};

inline constexpr int kMaxArguments = 20;

// One use of an op. Each field is indexed like the op's signature.
struct Call {
  InlineVector<Span<Tensor>, kMaxArguments> inputs;
  InlineVector<Span<Tensor>, kMaxArguments> outputs;
  InlineVector<AttributeValue, kMaxArguments> attributes;

  const Tensor& input(int i) const { return inputs[i][0]; }
  Tensor& output(int i) const { return outputs[i][0]; }
  // Null if the argument is absent or, for an output, unwanted.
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

// Checks a call and sets the type and shape of its outputs. Kernels rely on this having passed
// with every size known. The adapter supplies as many outputs as the signature calls for.
Status Infer(const Op& op, const Call& call);

// For a call that has nothing to compute. Its empty tensors may still have sizes too large to walk.
// Each device has a FillWithZeros in its Context's namespace.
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
