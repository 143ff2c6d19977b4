// The last product of a language model with its loss, and their gradient. For each token:
//
//   z = cap(hidden * kernel + bias)
//   loss = weight * (logsumexp(z) - (1 - smoothing) * z[label] - smoothing * mean(z))
//
// The upstream gradient of a summed or averaged loss is one number. So while it has the logits, the
// forward op can compute *unit gradients*, which are those for an upstream of 1. The gradient op
// then only scales them. It computes the logits again for any gradient that has no unit gradient.
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::linear_cross_entropy {

enum Inputs {
  kHidden,
  kKernel,
  kLabels,
  kBias,
  kWeights,
  kUpstream,
  // The unit gradients start here, in the order of Gradients.
  kFirstUnitInput
};
// An output that its attribute does not ask for has the shape [0].
enum Outputs { kLoss, kPredictions, kFirstUnitOutput };
enum Gradients { kDHidden, kDKernel, kDBias, kGradientCount };
enum Attributes {
  kTransposeKernel,
  kSoftCap,
  kLabelSmoothing,
  kIgnoreLabel,
  kReduction,
  kWithPredictions,
  kFirstWithUnit
};

enum class Reduction { kMean, kSum, kNone };

// The sizes and options of a call that has passed its checks.
struct Problem {
  explicit Problem(const Call& call);

  int64_t tokens, channels, words;
  // Whether the kernel is [words, channels].
  bool transposed;
  // The cap on the logits, or 0 if there is none.
  double soft_cap;
  double smoothing;
  // The label whose tokens are left out, or null if there is none.
  const int64_t* ignore_label;
  Reduction reduction;
};

// Whether the forward op computes the unit gradient for this one of the Gradients.
inline bool HasUnitGradient(const Call& call, int gradient) {
  return call.attributes[kFirstWithUnit + gradient].integer != 0;
}

}  // namespace tf_fused::linear_cross_entropy
