// dbias = dlogits, summed over whatever the bias broadcasts along. A block owns a tile of the bias,
// and the tiles of logits that share it stream by in a fixed order.
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/ops/attention/cuda/backward.cuh"

namespace tf_fused::cuda {
namespace {

// A position in the logits, counted in tiles, or a number of them.
struct TilePosition {
  constexpr int64_t count() const { return slice * query * key; }
  // Position `index` of as many as this counts.
  constexpr TilePosition operator[](int64_t index) const {
    return {index / key / query, index / key % query, index % key};
  }

  int64_t slice, query, key;
};

template <class Tiling>
struct AttentionBiasGradient {
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kTile = Tiling::kTile;
  struct Stage {
    HeadPair<Tiling> query_side, key_side;
  };
  // Both sides change with each step. At the widest float32 heads there is room for only one step.
  static constexpr int kStages = 2 * sizeof(Stage) <= kMaxSharedBytes ? 2 : 1;
  union Shared {
    Stage stages[kStages];
    SharedTiles<float, kTile, kTile> sums;
  };
  struct Step : TileStep {
    Slice<Tiling> slice;
    int64_t query_tile, key_tile;
  };

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const TilePosition own = own_tiles[block % own_tiles.count()];
    const int64_t part = block / own_tiles.count();
    const Range range = steps[part];

    typename Tiling::Logits sums;
    Pipeline<kStages>(
        range.begin, [&](int64_t from) { return Find(own, from, range.end); },
        [&](const Step& step, int stage) {
          Stage& to = shared.stages[stage];
          LoadQuerySide(to.query_side, in, step.slice, step.query_tile);
          LoadKeySide(to.key_side, in, step.slice, step.key_tile, step.seen_keys);
        },
        [&](const Step& step, int stage) {
          Stage& loaded = shared.stages[stage];
          const TileGradient<Tiling> gradient(in, step.slice, loaded.query_side, loaded.key_side,
                                              step.query_tile, step.key_tile);
          sums.ForEach([&](int i, int j) { sums.own[i][j] += gradient.dlogits.own[i][j]; });
        });
    sums.Store(shared.sums[0].From(16 * Warp(), 0));
    SyncBlock();
    StoreFolded(shared.sums[0], own, part);
  }

  TF_FUSED_DEVICE Step Find(TilePosition own, int64_t index, int64_t end) const {
    for (;; ++index) {
      const TilePosition other = sharing_tiles[Min(index, end - 1)];
      const Slice<Tiling> slice(in, in.axes.Combine(own.slice, other.slice, bias.own_axes));
      // Along each axis, one of the two positions is 0.
      const int64_t query_tile = own.query + other.query, key_tile = own.key + other.key;
      const uint64_t seen = index < end ? slice.SeenKeys(query_tile, key_tile) : 0;
      if (seen || index >= end) return {{index, seen}, slice, query_tile, key_tile};
    }
  }

  // Adds up the tile's rows if the bias has only one, and likewise its columns.
  TF_FUSED_DEVICE void StoreFolded(Tile<float> tile, TilePosition own, int64_t part) const {
    const int rows = bias.query_stride ? kTile : 1, columns = bias.key_stride ? kTile : 1;
    for (int i = ThreadIndex(); i < rows * columns; i += kThreads) {
      const int row = i / columns, column = i % columns;
      const int64_t query = own.query * kTile + row, key = own.key * kTile + column;
      if (query >= in.queries || key >= in.keys) continue;
      float sum = 0;
      for (int r = row; r < kTile; r += rows) {
        float row_sum = 0;
        for (int c = column; c < kTile; c += columns) row_sum += *tile.At(r, c);
        sum += row_sum;
      }
      dbias.Store(part, own.slice * bias.slice_stride + query * bias.query_stride + key, sum);
    }
  }

  BackwardInputs in;
  LogitTerm bias;
  TilePosition own_tiles;
  TilePosition sharing_tiles;
  Partition steps;
  SplitSum dbias;
};

}  // namespace

void LaunchBiasGradient(const BackwardInputs& inputs, const LogitTerm& bias, const Tensor& dbias,
                        Context& context) {
  WithTiling<kBackwardTileBytes>(inputs.dtype, inputs, [&](auto tiling) {
    const TilePosition all = {inputs.slices, CeilDiv(inputs.queries, tiling.kTile),
                              CeilDiv(inputs.keys, tiling.kTile)};
    const TilePosition own = {dbias.shape.elements() / bias.slice_stride,
                              bias.query_stride ? all.query : 1, bias.key_stride ? all.key : 1};
    const TilePosition sharing = {all.slice / own.slice, all.query / own.query, all.key / own.key};
    const Partition steps =
        Partition::Into(sharing.count(), PartsFor(own.count(), sharing.count(), 4));
    const Arena::Scope scope(context.arena);
    const SplitSum sum(&dbias, steps.count(), context);
    Launch(AttentionBiasGradient<decltype(tiling)>{inputs, bias, own, sharing, steps, sum},
           own.count() * steps.count(), context);
    sum.Finish(context);
  });
}

}  // namespace tf_fused::cuda
