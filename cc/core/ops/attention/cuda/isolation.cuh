// Keeps an infinity or a NaN away from the rows that do not see it. A weight of zero is not enough,
// since 0 * inf is NaN. So in a partly hidden tile such elements are added by hand to the rows that
// see them, and are then set to zero before the product.
#pragma once

#include "cc/core/ops/attention/cuda/tiling.cuh"

namespace tf_fused::cuda {

template <class Tiling>
struct Isolation {
  using T = typename Tiling::T;

  // Whether this thread's share of the tile holds an infinity or a NaN.
  TF_FUSED_DEVICE static bool IsNeeded(Tile<T> tile) {
    uint32_t found = 0;
    ForEachShare(tile, [&](T* at) {
      const auto vector = Vector<T>::LoadAligned(at);
      TF_FUSED_UNROLL
      for (uint32_t word : vector.words) found |= (word & kExponents) + kLowestExponentBits;
    });
    return found & kSigns;
  }

  // Adds the tile's infinities and NaNs to the rows of `sums` that see them. This thread's row i
  // sees row r of the tile if bit r of seen[i] is set.
  template <int kColumns>
  TF_FUSED_DEVICE static void AddWhereSeen(WarpTile<16, kColumns>& sums, Tile<T> tile,
                                           const uint64_t (&seen)[2]) {
    TF_FUSED_UNROLL_BY(1)
    for (int row = 0; row < Tiling::kTile; ++row) {
      sums.ForEach([&](int i, int j) {
        const float x = Widen(*tile.At(row, sums.Column(j)));
        if ((seen[i] >> row & 1) && !IsFinite(x)) sums.own[i][j] += x;
      });
    }
  }

  // Sets the tile's infinities and NaNs to zero. It needs a barrier before it and one after it.
  TF_FUSED_DEVICE static void Zero(Tile<T> tile) {
    ForEachShare(tile, [&](T* at) {
      const auto vector = Vector<T>::LoadAligned(at);
      Vector<T>::Of([&](int k) {
        return IsFinite(vector[k]) ? vector.Stored(k) : T();
      }).StoreAligned(at);
    });
  }

 private:
  // The masks for IsNeeded. Adding 1 to an exponent of all ones carries into the sign bit.
  static constexpr uint32_t kSigns = kIsHalf<T> ? 0x80008000 : 0x80000000;
  static constexpr uint32_t kLowestExponentBits = !kIsHalf<T>                  ? 0x00800000
                                                  : std::is_same_v<T, Float16> ? 0x04000400
                                                                               : 0x00800080;
  static constexpr uint32_t kExponents = kSigns - kLowestExponentBits;

  TF_FUSED_DEVICE static bool IsFinite(float x) { return fabsf(x) < INFINITY; }

  template <class Visit>
  TF_FUSED_DEVICE static void ForEachShare(Tile<T> tile, const Visit& visit) {
    ForEachVector<T, Tiling::kTile, Tiling::kHeadSize, Tiling::kThreads>(
        [&](int row, int column) { visit(tile.At(row, column)); });
  }
};

}  // namespace tf_fused::cuda
