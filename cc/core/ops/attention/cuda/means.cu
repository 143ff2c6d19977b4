// Computes each row's mean, sum(weights * dweights), which the softmax's gradient subtracts from
// dweights.
//
// The mean equals the dot product of the output and its upstream gradient. But if the values share
// an offset or one key dominates, the subtraction leaves only digits that the rounded output has
// lost. So the sum is taken from the weights, at the cost of two products. In float32 the roundings
// of that sum would show too, so there it only corrects the estimate from the output.
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/ops/attention/cuda/backward.cuh"

namespace tf_fused::cuda {
namespace {

// The kernel for the means. A block takes a tile of queries, and loops over the keys.
template <class Tiling>
struct AttentionMeans {
  static constexpr int kTile = Tiling::kTile;
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kMinBlocks = 1;
  struct Tiles {
    HeadPair<Tiling> query_side;
    HeadPair<Tiling> key_side[2];
  };
  using Shared = WithBiasStages<Tiles>;

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const BiasedSlice<Tiling> slice(in, block / tiles);
    const int64_t tile = tiles - 1 - block % tiles;
    LoadQuerySide(shared.query_side, in, slice, tile);

    float sums[2] = {};
    const Range key_tiles = slice.KeyTiles(tile);
    Pipeline(
        key_tiles.begin,
        [&](int64_t from) { return slice.FindKeyTile(tile, {from, key_tiles.end}); },
        [&](TileStep step, int stage) {
          LoadKeySide(shared.key_side[stage], in, slice, step.index);
          slice.LoadBiases(shared.Biases(in, stage), tile, step.index);
        },
        [&](TileStep step, int stage) {
          const TileGradient<Tiling, Of::kBiases> gradient(
              in, slice, shared.query_side, shared.key_side[stage], shared.Biases(in, stage), tile,
              step.index, step.cover, Keys::kAll);
          gradient.dlogits.ForEach([&](int i, int j) { sums[i] += gradient.dlogits.own[i][j]; });
        });
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      float sum = SumAcross(Tiling::Logits::kLanesPerRow, sums[i]);
      const int64_t query = slice.OwnQuery(tile, i), token = slice.Token(query);
      if (query >= in.queries || Tiling::Logits::Column(0) != 0) continue;
      if (in.mean_dweights) {
        // The estimate was subtracted under every weight but the sink's, so add back that much.
        const float sink = ShiftedExp(slice.Sink(query), in.statistics[2 * token]) *
                           InverseOrZero(in.statistics[2 * token + 1]);
        sum += fmaf(-sink, in.mean_dweights[token], in.mean_dweights[token]);
      }
      means[token] = dlogsumexp ? sum - dlogsumexp[token] : sum;
    }
  }

  BackwardInputs in;
  int64_t tiles;
  const float* dlogsumexp;
  float* means;
};

void LaunchRowDots(const float* a, const float* b, int64_t rows, int size, float* dots,
                   Context& context) {
  constexpr int kStep = kVectorSize<float>;
  const int lanes = LanesFor(CeilDiv(size, kStep));
  LaunchThreads(RoundUp(rows * lanes, kWarpSize), context, [=] __device__(int64_t thread) {
    const int64_t row = thread / lanes;
    const int lane = Lane() % lanes;
    float dot = 0;
    for (int at = lane * kStep; at < size && row < rows; at += lanes * kStep) {
      const auto x = Vector<float>::Load(a + row * size + at, size - at);
      const auto y = Vector<float>::Load(b + row * size + at, size - at);
      TF_FUSED_UNROLL
      for (int k = 0; k < kStep; ++k) dot = fmaf(x[k], y[k], dot);
    }
    dot = SumAcross(lanes, dot);
    if (lane == 0 && row < rows) dots[row] = dot;
  });
}

}  // namespace

void LaunchMeans(const BackwardInputs& inputs, const Tensor& output, const float* dlogsumexp,
                 float* means, Context& context) {
  const Arena::Scope scope(context.arena);
  BackwardInputs estimated = inputs;
  if (inputs.dtype == DType::kFloat32) {
    float* estimates = context.arena.Take<float>(inputs.slices, inputs.queries);
    LaunchRowDots(output.as<float>(), static_cast<const float*>(inputs.upstream.data),
                  inputs.slices * inputs.queries, inputs.upstream.size, estimates, context);
    estimated.mean_dweights = estimates;
  }
  WithTiling<kBackwardTileBytes>(inputs.dtype, inputs, [&](auto tiling) {
    using Tiling = decltype(tiling);
    const int64_t tiles = CeilDiv(inputs.queries, Tiling::kTile);
    LaunchWithBiasStages(AttentionMeans<Tiling>{estimated, tiles, dlogsumexp, means},
                         inputs.slices * tiles, context);
  });
}

}  // namespace tf_fused::cuda
