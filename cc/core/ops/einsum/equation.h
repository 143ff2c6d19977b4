// Einsum equations, in NumPy's grammar, bound to the shapes of their operands.
#pragma once

#include <string_view>

#include "cc/core/base/status.h"
#include "cc/core/base/tensor.h"

namespace tf_fused {

// A label is a number that names a dimension. For a letter it is the ASCII code. For a dimension
// under an ellipsis it is the distance from the end of the ellipsis, which is below any letter.
inline constexpr int kLabelCount = 128;
inline constexpr int kMaxOperands = 64;

using Labels = InlineVector<uint8_t, kMaxRank>;

struct Equation {
  InlineVector<Labels, kMaxOperands> operands;
  Labels output;
  // The size of each label that occurs, after broadcasting. May be kUnknown.
  int64_t sizes[kLabelCount];

  Shape OutputShape() const;
};

Status ParseEquation(std::string_view text, Span<const Shape> shapes, Equation& equation);

}  // namespace tf_fused
