// The arithmetic that the softmax kernels share.
#pragma once

#include <cmath>

#include "cc/core/cuda/hardware.cuh"

namespace tf_fused::cuda {

// The number to subtract from a row's logits before exp: the largest of them. If that is -inf it is
// 0 instead, so that the row gets weights of zero and not NaN.
TF_FUSED_DEVICE float ShiftFor(float largest) { return largest == -INFINITY ? 0 : largest; }

// exp(logit - shift). It subtracts before it changes to base 2, since the other order would
// overflow for a logit near the lowest float.
TF_FUSED_DEVICE float ShiftedExp(float logit, float shift) {
  return Exp2((logit - shift) * 1.44269504f);
}

TF_FUSED_DEVICE float InverseOrZero(float total) { return total == 0 ? 0 : 1 / total; }

}  // namespace tf_fused::cuda
