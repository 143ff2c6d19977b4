// The exponential of a softmax.
#pragma once

#include <cmath>

#include "cc/core/cuda/hardware.cuh"

namespace tf_fused::cuda {

// What a row's logits are measured from. A row that is -inf throughout then gets weights of zero.
TF_FUSED_DEVICE float ShiftFor(float largest) { return largest == -INFINITY ? 0 : largest; }

// exp(logit - shift). Changing to base 2 before subtracting would overflow at float's minimum.
TF_FUSED_DEVICE float ShiftedExp(float logit, float shift) {
  return Exp2((logit - shift) * 1.44269504f);
}

TF_FUSED_DEVICE float InverseOrZero(float total) { return total == 0 ? 0 : 1 / total; }

}  // namespace tf_fused::cuda
