// Keeps an infinity or a NaN from the rows that do not see it. A weight of zero would not: so in a
// partly hidden tile such elements are added by hand, and then zeroed before the product.
#pragma once

#include "cc/core/ops/attention/cuda/tiling.cuh"

namespace tf_fused::cuda {

template <class Tiling>
struct Isolation {
  using T = typename Tiling::T;

  // Whether this thread's share of the tile holds one.
  TF_FUSED_DEVICE static bool IsNeeded(Tile<T> tile) {
    uint32_t found = 0;
    ForEachShare(tile, [&](T* at) {
      const auto vector = Vector<T>::LoadAligned(at);
      TF_FUSED_UNROLL
      for (uint32_t word : vector.words) found |= (word & kExponents) + kLowestExponentBits;
    });
    return found & kSigns;
  }

  // This thread's row i of `sums` sees the tile's rows whose bits are in seen[i].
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

  // Needs a barrier before it and one after it.
  TF_FUSED_DEVICE static void Zero(Tile<T> tile) {
    ForEachShare(tile, [&](T* at) {
      const auto vector = Vector<T>::LoadAligned(at);
      Vector<T>::Of([&](int k) {
        return IsFinite(vector[k]) ? vector.Stored(k) : T();
      }).StoreAligned(at);
    });
  }

 private:
  // An exponent of all ones carries into the sign's place.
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
