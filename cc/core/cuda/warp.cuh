// Exchanges and reductions among the lanes of a warp.
#pragma once

#include <cmath>

#include "cc/core/cuda/hardware.cuh"

namespace tf_fused::cuda {

inline constexpr int kWarpSize = 32;

TF_FUSED_DEVICE int Lane() { return static_cast<unsigned>(ThreadIndex()) % kWarpSize; }
TF_FUSED_DEVICE int Warp() { return static_cast<unsigned>(ThreadIndex()) / kWarpSize; }

TF_FUSED_DEVICE float Shuffle(float x, int lane) {
  return FloatFromBits(ShuffleBits(BitsOf(x), lane));
}
TF_FUSED_DEVICE int64_t Shuffle(int64_t x, int lane) {
  const uint64_t high = ShuffleBits(static_cast<uint32_t>(x >> 32), lane);
  return static_cast<int64_t>(high << 32 | ShuffleBits(static_cast<uint32_t>(x), lane));
}

// SumAcross and MaxAcross reduce `x` over each group of `lanes` neighbouring lanes, where `lanes`
// is a power of two. All lanes of a group get the same result.
TF_FUSED_DEVICE float SumAcross(int lanes, float x) {
  for (int distance = 1; distance < lanes; distance *= 2) x += Shuffle(x, Lane() ^ distance);
  return x;
}
TF_FUSED_DEVICE float MaxAcross(int lanes, float x) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    x = fmaxf(x, Shuffle(x, Lane() ^ distance));
  }
  return x;
}

// The smallest power of two that gives each of `count` items a lane, but at most a whole warp.
constexpr int LanesFor(int64_t count) {
  int lanes = 1;
  while (lanes < kWarpSize && lanes < count) lanes *= 2;
  return lanes;
}

}  // namespace tf_fused::cuda
