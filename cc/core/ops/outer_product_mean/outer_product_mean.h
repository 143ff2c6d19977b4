// AlphaFold's outer product mean, and its gradient. Let x be the sequence alignment `msa`, with
// each position's channels standardized to mean 0 and variance 1. Then:
//
//   left, right = mask * affine(x)
//   outer[i, j] = sum over s of the outer product of left[s, i] and right[s, j]
//   output = affine(outer) / (0.001 + sum over s of mask[s, i] * mask[s, j])
//
// Each affine map is given as a matrix whose last row is the bias. The caller folds the scale and
// offset of the layer norm before it into that matrix.
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::outer_product_mean {

// `projections` is the map from x to left and right, and the output `sides` saves those two for the
// gradient. Both have the columns of left first.
enum Inputs { kMsa, kMask, kProjections, kOutputMap, kSavedSides, kUpstream };
enum Outputs { kOutput, kSides };
enum Gradients { kDMsa, kDProjections, kDOutputMap };

}  // namespace tf_fused::outer_product_mean
