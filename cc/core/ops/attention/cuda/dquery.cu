// dquery = scale * dlogits @ key. A block owns a tile of queries, and the keys stream by.
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/ops/attention/cuda/backward.cuh"

namespace tf_fused::cuda {
namespace {

template <class Tiling>
struct AttentionQueryGradient {
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kMinBlocks = 1;
  struct Shared {
    HeadPair<Tiling> query_side;
    HeadPair<Tiling> key_side[2];
  };

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const Slice<Tiling> slice(in, block / tiles);
    const int64_t tile = tiles - 1 - block % tiles;
    LoadQuerySide(shared.query_side, in, slice, tile);

    WarpTile<16, Tiling::kHeadSize> sums;
    Pipeline(
        0, [&](int64_t from) { return slice.FindKeyTile(tile, from); },
        [&](TileStep step, int stage) {
          LoadKeySide(shared.key_side[stage], in, slice, step.index, step.seen_keys);
        },
        [&](TileStep step, int stage) {
          auto& key_side = shared.key_side[stage];
          const TileGradient<Tiling> gradient(in, slice, shared.query_side, key_side, tile,
                                              step.index);
          MultiplyAdd(sums, gradient.dlogits, key_side[0].Transposed());
        });
    Tiling::Store(slice.QueryRows(dquery, tile), sums, in.scale);
  }

  BackwardInputs in;
  int64_t tiles;
  HeadTensor dquery;
};

}  // namespace

void LaunchQueryGradient(const BackwardInputs& inputs, const Tensor& dquery, Context& context) {
  WithTiling<kBackwardTileBytes>(inputs.dtype, inputs, [&](auto tiling) {
    const int64_t tiles = CeilDiv(inputs.queries, tiling.kTile);
    Launch(AttentionQueryGradient<decltype(tiling)>{inputs, tiles, HeadTensor::Of(&dquery)},
           inputs.slices * tiles, context);
  });
}

}  // namespace tf_fused::cuda
