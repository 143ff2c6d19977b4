// AlphaFold's triangle multiplication, and its gradient. Let x be `pair`, with each position's
// channels standardized to mean 0 and variance 1. Then:
//
//   left, right = mask * affine(x) * sigmoid(affine(x))
//   product[i, j] = sum over k of left[i, k] * right[j, k], or of left[k, i] * right[k, j]
//   output = affine(standardized product) * sigmoid(affine(x))
//
// Each affine map is given as a matrix whose last row is the bias. The caller folds the scale and
// offset of the layer norm before it into that matrix.
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::triangle_multiplication {

// `projections` holds all the affine maps of x, side by side: those for left, its gate, right, its
// gate, and the output's gate.
enum Inputs {
  kPair,
  kMask,
  kProjections,
  kOutputMap,
  kSavedLeft,
  kSavedRight,
  kSavedProduct,
  kUpstream
};
enum Outputs { kOutput, kLeft, kRight, kProduct };
enum Gradients { kDPair, kDProjections, kDOutputMap };
enum Attributes { kIncoming };

}  // namespace tf_fused::triangle_multiplication
