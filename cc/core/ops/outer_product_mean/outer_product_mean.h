// AlphaFold's outer product mean, and its gradient. With x the standardized alignment:
//
//   left, right = mask * affine(x)
//   outer[i, j] = sum over s of the outer product of left[s, i] and right[s, j]
//   output = affine(outer) / (0.001 + sum over s of mask[s, i] * mask[s, j])
//
// An affine map is a matrix whose last row is the bias. It includes its norm's scale and offset.
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::outer_product_mean {

// `projections` and `sides` have left's columns and then right's.
enum Inputs { kMsa, kMask, kProjections, kOutputMap, kSavedSides, kUpstream };
enum Outputs { kOutput, kSides };
enum Gradients { kDMsa, kDProjections, kDOutputMap };

}  // namespace tf_fused::outer_product_mean
