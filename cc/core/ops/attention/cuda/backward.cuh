// What attention's gradient kernels share: their inputs, and the code that recomputes the weights
// of one tile and the gradients of its logits. As elsewhere, dx is the gradient of x.
#pragma once

#include "cc/core/cuda/exponential.cuh"
#include "cc/core/ops/attention/cuda/logits.cuh"

namespace tf_fused::cuda {

// The size of a tile in the backward pass. Six tiles, the weights and their gradients must fit in
// shared memory.
inline constexpr int kBackwardTileBytes = 8 << 10;

struct BackwardInputs : AttentionInputs {
  // Launches the kernel that finds `mean_dweights`.
  BackwardInputs(const Call& call, const attention::Problem& problem, Context& context);

  DType dtype;
  HeadTensor upstream;
  // Both arrays are indexed by Slice::Token. `statistics` come from the forward pass.
  // `mean_dweights` holds each row's sum(weights * dweights), less the gradient of its log-sum-exp.
  // If it is null, zeros are used.
  const float* statistics;
  const float* mean_dweights = nullptr;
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
                                 const Slice<Tiling>& slice, int64_t tile) {
  Tiling::Load(to[0], slice.KeyRows(in.key, tile));
  Tiling::Load(to[1], slice.KeyRows(in.value, tile));
}

// What a TileGradient's `dlogits` is the gradient of: the biases, which are added after the soft
// cap, or the scaled products before it. The two differ by the cap's slope.
enum class Of { kBiases, kProducts };

// Which keys' dlogits are wanted: those of all keys, of the keys whose logits come from the
// products and the ordinary biases, or of the hidden keys.
enum class Keys { kAll, kOwn, kHidden };

// Recomputes the weights and dlogits of this warp's 16 rows of one tile, with two products.
template <class Tiling, Of kOf = Of::kProducts>
struct TileGradient {
  using Elements = typename Slice<Tiling>::Elements;

  TF_FUSED_DEVICE TileGradient(const BackwardInputs& in, const BiasedSlice<Tiling>& slice,
                               HeadPair<Tiling>& query_side, HeadPair<Tiling>& key_side,
                               const char* biases, int64_t query_tile, int64_t key_tile,
                               Cover cover, Keys keys = Keys::kOwn) {
    float mean[2], shift[2], inverse_total[2];
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t token = slice.Token(slice.ClampedQuery(query_tile, i));
      mean[i] = in.mean_dweights ? in.mean_dweights[token] : 0;
      shift[i] = in.statistics[2 * token];
      inverse_total[i] = InverseOrZero(in.statistics[2 * token + 1]);
    }
    Elements dropped;
    if (in.dropout_threshold) dropped = slice.Dropped(query_tile, key_tile);
    const auto drop = [&](typename Tiling::Logits& tile) {
      if (!in.dropout_threshold) return;
      tile.ForEach(
          [&](int i, int j) { tile.own[i][j] *= dropped.Has(i, j) ? 0 : in.dropout_factor; });
    };

    // dlogits is weights * (dweights - mean). The second factor comes first, so that the cap's
    // slope can be multiplied into it and needs no registers of its own.
    MultiplyAdd<Tiling::kHeadSize>(dlogits, query_side[1].From(16 * Warp(), 0), key_side[1]);
    drop(dlogits);
    // Queries past the end are hidden too.
    const bool is_partial =
        cover == Cover::kPartial || (query_tile + 1) * Tiling::kTile > in.queries;
    Elements hidden;
    if (is_partial) hidden = slice.Hidden(query_tile, key_tile);
    if (in.hiding.zeroes) hidden.Fill(dlogits, 0);
    dlogits.ForEach([&](int i, int j) { dlogits.own[i][j] -= mean[i]; });
    weights = slice.ScaledProducts(query_side[0], key_side[0]);
    slice.ApplyTerms(weights, biases, query_tile, key_tile, hidden, [&](int i, int j, float slope) {
      if (kOf == Of::kProducts) dlogits.own[i][j] *= slope;
    });
    weights.ForEach([&](int i, int j) {
      weights.own[i][j] = ShiftedExp(weights.own[i][j], shift[i]) * inverse_total[i];
      dlogits.own[i][j] *= weights.own[i][j];
    });
    drop(weights);

    // Hidden elements are cleared last, because they may hold NaN.
    if (is_partial) {
      const uint32_t all = hidden.bits, removed = slice.Removed(hidden, query_tile, key_tile).bits;
      const bool clears_dlogits = keys == Keys::kOwn && in.hiding.replaces();
      Elements{removed | all * in.hiding.zeroes}.Fill(weights, 0);
      Elements{removed | all * clears_dlogits}.Fill(dlogits, 0);
    }
    if (keys == Keys::kHidden) Elements{~hidden.bits}.Fill(dlogits, 0);
  }

  // The weights are those after dropout.
  typename Tiling::Logits weights;
  typename Tiling::Logits dlogits;
};

// Writes each token's sum(weights * dweights), less its `dlogsumexp` if there is one.
void LaunchMeans(const BackwardInputs& inputs, const Tensor& output, const float* dlogsumexp,
                 float* means, Context& context);

// The gradients that gradients.cu computes together. Any of them may be null.
struct MainGradients {
  const Tensor *dquery, *dkey, *dvalue;
  // The gradient of the bias at position `bias`. That bias must vary along both queries and keys,
  // and the call must have no soft cap.
  const Tensor* dbias;
  int bias;
};
void LaunchMainGradients(const BackwardInputs& inputs, const MainGradients& gradients,
                         Context& context);

void LaunchBiasGradient(const BackwardInputs& inputs, int bias, const Tensor& dbias,
                        Context& context);
void LaunchTableGradient(const BackwardInputs& inputs, const Tensor& dtable, Context& context);

}  // namespace tf_fused::cuda
