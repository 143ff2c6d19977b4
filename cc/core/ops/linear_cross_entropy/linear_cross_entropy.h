// The last product of a language model with its loss, and their gradient. For each token:
//
//   z = cap(hidden * kernel + bias)
//   loss = weight * (logsumexp(z) - (1 - smoothing) * z[label] - smoothing * mean(z))
//
// A loss that is summed or averaged has one upstream number. So the forward op can make gradients
// for an upstream of 1 while it has the logits, and the gradient op then only scales these "unit"
// gradients. It makes the logits again for any gradient that the forward op did not make.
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
  // One for each of the Gradients, in their order.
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
  // 0 for no cap.
  double soft_cap;
  double smoothing;
  // Null if no label is ignored.
  const int64_t* ignore_label;
  Reduction reduction;
};

inline bool HasUnitGradient(const Call& call, int gradient) {
  return call.attributes[kFirstWithUnit + gradient].integer != 0;
}

}  // namespace tf_fused::linear_cross_entropy
