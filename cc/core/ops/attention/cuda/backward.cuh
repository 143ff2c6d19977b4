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
  // Both by token. The second is each row's sum(weights * dweights), which is output . upstream,
  // less the gradient of its log-sum-exp.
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

// Whose gradient `dlogits` is: they differ by the soft cap.
enum class Of { kBiases, kProducts };

// This warp's rows of one tile.
template <class Tiling, Of kOf = Of::kProducts>
struct TileGradient {
  TF_FUSED_DEVICE TileGradient(const BackwardInputs& in, const Slice<Tiling>& slice,
                               HeadPair<Tiling>& query_side, HeadPair<Tiling>& key_side,
                               int64_t query_tile, int64_t key_tile) {
    const auto token = [&](int i) {
      return slice.Token(Min(slice.OwnQuery(query_tile, i), in.queries - 1));
    };
    uint32_t dropped = 0;
    const auto bit = [](int i, int j) { return 1u << (16 * i + j); };
    slice.ForEachDropped(query_tile, key_tile, [&](int i, int j) { dropped |= bit(i, j); });
    const auto factor = [&](int i, int j) { return dropped & bit(i, j) ? 0 : in.dropout_factor; };

    // First all but the weight, so that the cap's slope needs no registers of its own.
    MultiplyAdd<Tiling::kHeadSize>(dlogits, query_side[1].From(16 * Warp(), 0), key_side[1]);
    const float mean[] = {in.mean_dweights[token(0)], in.mean_dweights[token(1)]};
    dlogits.ForEach(
        [&](int i, int j) { dlogits.own[i][j] = fmaf(dlogits.own[i][j], factor(i, j), -mean[i]); });
    weights = slice.ComputeLogits(query_side[0], key_side[0], query_tile, key_tile,
                                  [&](int i, int j, float slope) {
                                    if (kOf == Of::kProducts) dlogits.own[i][j] *= slope;
                                  });

    const float shift[] = {in.statistics[2 * token(0)], in.statistics[2 * token(1)]};
    const float inverse_total[] = {InverseOrZero(in.statistics[2 * token(0) + 1]),
                                   InverseOrZero(in.statistics[2 * token(1) + 1])};
    weights.ForEach([&](int i, int j) {
      const float weight = ShiftedExp(weights.own[i][j], shift[i]) * inverse_total[i];
      // A hidden value may be NaN.
      dlogits.own[i][j] = weight == 0 ? 0 : weight * dlogits.own[i][j];
      weights.own[i][j] = weight * factor(i, j);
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
void LaunchTableGradient(const BackwardInputs& inputs, const Tensor& dtable, Context& context);

}  // namespace tf_fused::cuda
