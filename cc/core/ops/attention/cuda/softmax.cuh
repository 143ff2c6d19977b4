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
    float peak[] = {largest[0], largest[1]}, shift[2], added[2] = {}, per_unit[2], rescale[2];
    logits.ForEach([&](int i, int j) { peak[i] = fmaxf(peak[i], logits.own[i][j]); });
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      peak[i] = MaxAcross(Logits::kLanesPerRow, peak[i]);
      shift[i] = ShiftFor(peak[i]);
    }
    logits.ForEach([&](int i, int j) {
      added[i] += logits.own[i][j] = ShiftedExp(logits.own[i][j], shift[i]);
    });
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float decay = ShiftedExp(largest[i], shift[i]), old_unit = UnitFor(total[i]);
      largest[i] = peak[i];
      total[i] = fmaf(total[i], decay, SumAcross(Logits::kLanesPerRow, added[i]));
      per_unit[i] = InverseOfUnit(UnitFor(total[i]));
      rescale[i] = decay * (old_unit * per_unit[i]);
    }
    logits.ForEach([&](int i, int j) { logits.own[i][j] *= per_unit[i]; });
    sums.ForEach([&](int i, int j) { sums.own[i][j] *= rescale[i]; });
  }

  // Divides the sums by the total weight, after the last tile. A row without weight gives zeros.
  TF_FUSED_DEVICE void Normalize() {
    const auto inverse_of = [](float total) { return UnitFor(total) * InverseOrZero(total); };
    const float inverse[] = {inverse_of(total[0]), inverse_of(total[1])};
    sums.ForEach(
        [&](int i, int j) { sums.own[i][j] = total[i] == 0 ? 0 : sums.own[i][j] * inverse[i]; });
  }

  float largest[2];
  float total[2];
  WarpTile<16, Tiling::kHeadSize> sums;

 private:
  // Weights are divided by a unit, which is the next power of two above their total. That rounds
  // nothing, and keeps a weighted sum below the largest of its values, so it cannot overflow.
  // Float16 values are too small to need it.
  static constexpr bool kCanOverflow = !std::is_same_v<typename Tiling::T, Float16>;
  TF_FUSED_DEVICE static float UnitFor(float total) {
    return kCanOverflow ? FloatFromBits((BitsOf(fmaxf(total, 1)) & 0x7F800000) + 0x00800000) : 1;
  }
  TF_FUSED_DEVICE static float InverseOfUnit(float unit) {
    return kCanOverflow ? FloatFromBits(0x7F000000 - BitsOf(unit)) : 1;
  }
};

}  // namespace tf_fused::cuda
