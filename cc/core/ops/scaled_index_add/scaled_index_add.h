// The arguments of scaled_index_add and its gradient. The op returns `input` with alpha * scaling *
// source[i] added to row index[i].
#pragma once

namespace tf_fused::scaled_index_add {

// The gradient op takes the upstream gradient in the place of `input`. That is also the gradient
// of `input`, so the op does not return it.
enum Inputs { kInput, kIndex, kSource, kScaling, kAlpha, kUpstream = kInput };
enum Outputs { kOutput };
enum Gradients { kDSource, kDScaling };

}  // namespace tf_fused::scaled_index_add
