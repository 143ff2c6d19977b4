// AlphaFold's triangle multiplication, and its gradient. With x the standardized pair:
//
//   left, right = mask * affine(x) * sigmoid(affine(x))
//   product[i, j] = sum over k of left[i, k] * right[j, k], or of left[k, i] * right[k, j]
//   output = affine(standardized product) * sigmoid(affine(x))
//
// An affine map is a matrix whose last row is the bias. It includes its norm's scale and offset.
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::triangle_multiplication {

// The columns of `projections` are left, its gate, right, its gate, and the output's gate.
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
