// Turns a two-operand einsum, or one of its gradients, into the loops of a strided product.
#pragma once

#include "cc/core/contraction.h"
#include "cc/core/equation.h"

namespace tf_fused {

// The three tensors of an einsum. Any one of them, or rather its gradient, is a product of the
// other two over the same labels.
enum EinsumTensor { kFirst, kSecond, kResult };

struct EinsumPlan {
  Contraction loops;
  EinsumTensor a;
  EinsumTensor b;
  // The product writes only a diagonal of its target, whose other elements must be zeroed.
  bool writes_diagonal;
};

// `equation` was parsed with these two shapes, which hold no unknown size.
EinsumPlan PlanEinsum(const Equation& equation, const Shape& first, const Shape& second,
                      EinsumTensor target);

}  // namespace tf_fused
