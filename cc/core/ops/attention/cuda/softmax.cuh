// The running softmax of a warp's 16 queries, and their weighted sums of values.
#pragma once

#include "cc/core/cuda/exponential.cuh"
#include "cc/core/cuda/tile.cuh"

namespace tf_fused::cuda {

template <class Tiling>
class RunningSoftmax {
  using Logits = typename Tiling::Logits;

 public:
  TF_FUSED_DEVICE RunningSoftmax(float first_sink, float second_sink)
      : largest{first_sink, second_sink} {
    total[0] = first_sink != -INFINITY;
    total[1] = second_sink != -INFINITY;
  }

  // Turns logits into weights relative to the largest logit so far, and rescales the sums to match.
  TF_FUSED_DEVICE void Absorb(Logits& logits) {
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      float peak = largest[i];
      TF_FUSED_UNROLL
      for (float logit : logits.own[i]) peak = fmaxf(peak, logit);
      peak = MaxAcross(Logits::kLanesPerRow, peak);
      const float shift = ShiftFor(peak), decay = ShiftedExp(largest[i], shift);
      float added = 0;
      TF_FUSED_UNROLL
      for (float& logit : logits.own[i]) added += logit = ShiftedExp(logit, shift);
      const float old_unit = UnitFor(total[i]);
      largest[i] = peak;
      total[i] = fmaf(total[i], decay, SumAcross(Logits::kLanesPerRow, added));
      const float per_unit = InverseOfUnit(UnitFor(total[i]));
      TF_FUSED_UNROLL
      for (float& weight : logits.own[i]) weight *= per_unit;
      TF_FUSED_UNROLL
      for (float& sum : sums.own[i]) sum *= decay * (old_unit * per_unit);
    }
  }

  TF_FUSED_DEVICE void Normalize() {
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float inverse = UnitFor(total[i]) * InverseOrZero(total[i]);
      TF_FUSED_UNROLL
      for (float& sum : sums.own[i]) sum = total[i] == 0 ? 0 : sum * inverse;
    }
  }

  float largest[2];
  float total[2];
  WarpTile<16, Tiling::kHeadSize> sums;

 private:
  // Weights count in units of the power of two above their total. That rounds nothing, and keeps a
  // sum below the largest value. Float16's values are too small to need it.
  static constexpr bool kCanOverflow = !std::is_same_v<typename Tiling::T, Float16>;
  TF_FUSED_DEVICE static float UnitFor(float total) {
    return kCanOverflow ? FloatFromBits((BitsOf(fmaxf(total, 1)) & 0x7F800000) + 0x00800000) : 1;
  }
  TF_FUSED_DEVICE static float InverseOfUnit(float unit) {
    return kCanOverflow ? FloatFromBits(0x7F000000 - BitsOf(unit)) : 1;
  }
};

}  // namespace tf_fused::cuda
