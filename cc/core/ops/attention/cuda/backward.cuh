// What attention's three gradient kernels share. Each recomputes the tiles that it needs, so that
// every element of every gradient has one owner.
#pragma once

#include "cc/core/ops/attention/cuda/slice.cuh"

namespace tf_fused::cuda {

// Six tiles, and the weights and their gradients, must fit in shared memory.
inline constexpr int kBackwardTileBytes = 8 << 10;

struct BackwardInputs : AttentionInputs {
  BackwardInputs(const Call& call, const attention::Problem& problem, Context& context);

  DType dtype;
  HeadTensor upstream;
  // Both by token. The second is each row's sum(weights * dweights), which is output . upstream.
  const float* statistics;
  const float* mean_dweights;
};

// A tile of queries beside its upstream gradients, or of keys beside their values.
template <class Tiling>
using HeadPair = typename Tiling::template Heads<2>;

template <class Tiling>
TF_FUSED_DEVICE void LoadQuerySide(HeadPair<Tiling>& to, const BackwardInputs& in,
                                   const Slice<Tiling>& slice, int64_t tile) {
  Tiling::Load(to[0], slice.QueryRows(in.query, tile));
  Tiling::Load(to[1], slice.QueryRows(in.upstream, tile));
}

template <class Tiling>
TF_FUSED_DEVICE void LoadKeySide(HeadPair<Tiling>& to, const BackwardInputs& in,
                                 const Slice<Tiling>& slice, int64_t tile, uint64_t wanted) {
  Tiling::Load(to[0], slice.KeyRows(in.key, tile), wanted);
  Tiling::Load(to[1], slice.KeyRows(in.value, tile), wanted);
}

// This warp's rows of one tile.
template <class Tiling>
struct TileGradient {
  TF_FUSED_DEVICE TileGradient(const BackwardInputs& in, const Slice<Tiling>& slice,
                               HeadPair<Tiling>& query_side, HeadPair<Tiling>& key_side,
                               int64_t query_tile, int64_t key_tile) {
    float shift[2], inverse_total[2], mean[2];
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t token = slice.Token(Min(slice.OwnQuery(query_tile, i), in.queries - 1));
      shift[i] = in.statistics[2 * token];
      inverse_total[i] = InverseOrZero(in.statistics[2 * token + 1]);
      mean[i] = in.mean_dweights[token];
    }
    weights = slice.ComputeLogits(query_side[0], key_side[0], query_tile, key_tile);
    auto& dweights = dlogits;
    MultiplyAdd<Tiling::kHeadSize>(dweights, query_side[1].From(16 * Warp(), 0), key_side[1]);

    uint32_t dropped = 0;
    const auto bit = [](int i, int j) { return 1u << (16 * i + j); };
    slice.ForEachDropped(query_tile, key_tile, [&](int i, int j) { dropped |= bit(i, j); });
    weights.ForEach([&](int i, int j) {
      const float weight = ShiftedExp(weights.own[i][j], shift[i]) * inverse_total[i];
      const float factor = dropped & bit(i, j) ? 0 : in.dropout_factor;
      // A hidden value may be NaN.
      dlogits.own[i][j] = weight == 0 ? 0 : weight * fmaf(dweights.own[i][j], factor, -mean[i]);
      weights.own[i][j] = weight * factor;
    });
  }

  // After dropout.
  typename Tiling::Logits weights;
  typename Tiling::Logits dlogits;
};

void LaunchQueryGradient(const BackwardInputs& inputs, const Tensor& dquery, Context& context);
// Either gradient may be null.
void LaunchKeyGradients(const BackwardInputs& inputs, const Tensor* dkey, const Tensor* dvalue,
                        Context& context);
void LaunchBiasGradient(const BackwardInputs& inputs, const LogitTerm& bias, const Tensor& dbias,
                        Context& context);

}  // namespace tf_fused::cuda
