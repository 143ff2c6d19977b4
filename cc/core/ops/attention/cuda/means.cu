// Each row's sum(weights * dweights), which the softmax's gradient subtracts.
//
// It equals output . upstream. But a rounded output has lost what the subtraction would leave, if
// the values share a mean or one key dominates. So the sum is taken from the weights, at the cost
// of two products. In float32 its own roundings would show, so there it only corrects that
// estimate.
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/ops/attention/cuda/backward.cuh"

namespace tf_fused::cuda {
namespace {

// A block owns a tile of queries, and the keys stream by.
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
        // The sum left out the sink, whose dweight is zero.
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
