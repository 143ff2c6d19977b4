// Turns a two-operand einsum, or one of its gradients, into the loops of a strided product.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/ops/einsum/equation.h"

namespace tf_fused {

// The three tensors of an einsum. Any one of them, or rather its gradient, is a product of the
// other two over the same labels.
enum EinsumTensor { kFirst, kSecond, kResult };

// What the outputs of an einsum op are, and those of its gradient op.
inline constexpr EinsumTensor kForwardRoles[] = {kResult};
inline constexpr EinsumTensor kBackwardRoles[] = {kFirst, kSecond};

struct EinsumPlan {
  Contraction loops;
  EinsumTensor a;
  EinsumTensor b;
  // The product writes only a diagonal of its target, whose other elements must be zeroed.
  bool writes_diagonal;
};

// The shapes hold no unknown size. Recent plans are remembered.
Status PlanEinsum(std::string_view text, const Shape (&shapes)[2], EinsumTensor target,
                  EinsumPlan& plan);

// How one tensor holds each label. One that it lacks or broadcasts has stride 0 and is absent.
struct LabelStrides {
  // `labels` name the first dimensions of `shape`.
  LabelStrides(const Labels& labels, const Shape& shape);

  int64_t stride[kLabelCount] = {};
  bool present[kLabelCount] = {};
  bool has_diagonal = false;
};

}  // namespace tf_fused
