// dkey = scale * dlogits^T @ query, and dvalue = weights^T @ upstream. A block owns a tile of keys,
// and the queries of every head that reads them stream by.
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/ops/attention/cuda/backward.cuh"

namespace tf_fused::cuda {
namespace {

template <class Tiling>
struct AttentionKeyGradients {
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kTile = Tiling::kTile;
  // Two sums of more columns than this would not fit in registers, so wider heads take two blocks.
  static constexpr int kColumns = Min(Tiling::kHeadSize, 128);
  static constexpr int kColumnParts = Tiling::kHeadSize / kColumns;
  struct Shared {
    HeadPair<Tiling> key_side;
    HeadPair<Tiling> query_side[2];
    // Warps compute these by queries and use them by keys.
    SharedTiles<typename Tiling::T, kTile, kTile, 2> dlogits_and_weights;
  };

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const int column = static_cast<int>(block % kColumnParts) * kColumns;
    const int64_t tile = block / kColumnParts % tiles;
    const int64_t first_slice = block / kColumnParts / tiles * in.group;
    LoadKeySide(shared.key_side, in, Slice<Tiling>(in, first_slice), tile, ~0ull);

    WarpTile<16, kColumns> key_sums, value_sums;
    for (int64_t member = 0; member < in.group; ++member) {
      const Slice<Tiling> slice(in, first_slice + member);
      Pipeline(
          0, [&](int64_t from) { return slice.FindQueryTile(from, tile); },
          [&](TileStep step, int stage) {
            LoadQuerySide(shared.query_side[stage], in, slice, step.index);
          },
          [&](TileStep step, int stage) {
            auto& query_side = shared.query_side[stage];
            auto& exchange = shared.dlogits_and_weights;
            const TileGradient<Tiling> gradient(in, slice, query_side, shared.key_side, step.index,
                                                tile);
            gradient.dlogits.Store(exchange[0].From(16 * Warp(), 0));
            gradient.weights.Store(exchange[1].From(16 * Warp(), 0));
            SyncBlock();
            MultiplyAdd<kTile>(key_sums, exchange[0].From(0, 16 * Warp()).Transposed(),
                               query_side[0].From(0, column).Transposed());
            MultiplyAdd<kTile>(value_sums, exchange[1].From(0, 16 * Warp()).Transposed(),
                               query_side[1].From(0, column).Transposed());
          });
    }
    const Slice<Tiling> slice(in, first_slice);
    Tiling::Store(slice.KeyRows(dkey, tile), key_sums, in.scale, column);
    Tiling::Store(slice.KeyRows(dvalue, tile), value_sums, 1, column);
  }

  BackwardInputs in;
  int64_t tiles;
  HeadTensor dkey;
  HeadTensor dvalue;
};

}  // namespace

void LaunchKeyGradients(const BackwardInputs& inputs, const Tensor* dkey, const Tensor* dvalue,
                        Context& context) {
  WithTiling<kBackwardTileBytes>(inputs.dtype, inputs, [&](auto tiling) {
    using Kernel = AttentionKeyGradients<decltype(tiling)>;
    const int64_t tiles = CeilDiv(inputs.keys, Kernel::kTile);
    Launch(Kernel{inputs, tiles, HeadTensor::Of(dkey), HeadTensor::Of(dvalue)},
           inputs.slices / inputs.group * tiles * Kernel::kColumnParts, context);
  });
}

}  // namespace tf_fused::cuda
