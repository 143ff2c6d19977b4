// Turns a two-operand einsum, or one of its gradients, into the loops of a strided product.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/ops/einsum/equation.h"

namespace tf_fused {

// The three tensors of an einsum. The result is a product of the two operands. An operand's
// gradient is a product, over the same labels, of the other operand and the result's gradient.
enum EinsumTensor { kFirst, kSecond, kResult };

// Which tensors the einsum op computes, and which ones its gradient op computes the gradients of.
inline constexpr EinsumTensor kForwardRoles[] = {kResult};
inline constexpr EinsumTensor kBackwardRoles[] = {kFirst, kSecond};

struct EinsumPlan {
  Contraction loops;
  EinsumTensor a;
  EinsumTensor b;
  // Whether the product writes only a diagonal of its target. The caller must then zero the rest.
  bool writes_diagonal;
};

// Plans the product that makes `target` or its gradient. Every size in `shapes` must be known.
Status PlanEinsum(std::string_view text, const Shape (&shapes)[2], EinsumTensor target,
                  EinsumPlan& plan);

// The stride of each label in one tensor. A label that the tensor lacks or broadcasts has stride 0
// and is not `present`.
struct LabelStrides {
  // `labels` name the first dimensions of `shape`.
  LabelStrides(const Labels& labels, const Shape& shape);

  int64_t stride[kLabelCount] = {};
  bool present[kLabelCount] = {};
  bool has_diagonal = false;
};

}  // namespace tf_fused
