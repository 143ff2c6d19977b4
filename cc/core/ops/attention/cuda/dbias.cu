// The gradients of the biases that gradients.cu does not handle. Each is dlogits, summed over the
// axes that the bias broadcasts along. A block computes one tile of the gradient, and loops in a
// fixed order over the tiles of logits that share it.
//
// For the relative bias, a block sums one diagonal of a slice's tiles instead. A second kernel then
// gathers those sums into the gradient of the table.
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/ops/attention/cuda/backward.cuh"

namespace tf_fused::cuda {
namespace {

// The position of a tile in the logits, or the number of tiles along each axis.
struct TilePosition {
  constexpr int64_t count() const { return slice * query * key; }
  // Takes this as the size of a grid of tiles, and returns the position of its tile `index`.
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
  // Each step loads both queries and keys. The widest float32 heads leave room for only one stage.
  static constexpr int kStages = 2 * sizeof(Stage) <= kMaxSharedBytes ? 2 : 1;
  union Shared {
    Stage stages[kStages];
    SharedTiles<float, kTile, kTile> sums;
  };
  struct Step : TileStep {
    BiasedSlice<Tiling> slice;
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
          LoadKeySide(to.key_side, in, step.slice, step.key_tile);
        },
        [&](const Step& step, int stage) {
          Stage& loaded = shared.stages[stage];
          const TileGradient<Tiling, Of::kBiases> gradient(
              in, step.slice, loaded.query_side, loaded.key_side, nullptr, step.query_tile,
              step.key_tile, step.cover, keys);
          sums.ForEach([&](int i, int j) { sums.own[i][j] += gradient.dlogits.own[i][j]; });
        });
    sums.Store(shared.sums[0].From(16 * Warp(), 0));
    SyncBlock();
    diagonals ? StoreDiagonals(shared.sums[0], block) : StoreFolded(shared.sums[0], own, part);
  }

  TF_FUSED_DEVICE Step Find(TilePosition own, int64_t index, int64_t end) const {
    for (;; ++index) {
      const TilePosition other = sharing_tiles[Min(index, end - 1)];
      const BiasedSlice<Tiling> slice(in, in.axes.Combine(own.slice, other.slice, bias.own_axes));
      // Along each axis, either `own` or `other` is 0. Diagonals are numbered from the one that
      // holds only the first key tile of the last query tile.
      const int64_t query_tile = own.query + other.query;
      const int64_t key_tile =
          own.key + (diagonals ? other.query + 1 - sharing_tiles.query : other.key);
      const Range tiles = slice.KeyTiles(query_tile);
      const bool counts = index < end && tiles.begin <= key_tile && key_tile < tiles.end;
      const TileStep step = {index, counts ? slice.CoverOf(query_tile, key_tile) : Cover::kHidden};
      if (step || index >= end) return {step, slice, query_tile, key_tile};
    }
  }

  // Stores the tile's sums in dbias. It adds up the rows if the bias broadcasts along the queries,
  // and the columns if it broadcasts along the keys.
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

  // Stores the sum of each diagonal of the tile. Diagonal i holds the elements for which column -
  // row is i + 1 - kTile.
  TF_FUSED_DEVICE void StoreDiagonals(Tile<float> tile, int64_t block) const {
    for (int i = ThreadIndex(); i < 2 * kTile; i += kThreads) {
      float sum = 0;
      for (int row = Max(0, kTile - 1 - i); row < Min(kTile, 2 * kTile - 1 - i); ++row) {
        sum += *tile.At(row, row + i + 1 - kTile);
      }
      diagonals[block * 2 * kTile + i] = sum;
    }
  }

  BackwardInputs in;
  LogitTerm bias;
  Keys keys;
  TilePosition own_tiles;
  TilePosition sharing_tiles;
  Partition steps;
  SplitSum dbias;
  // Set only for the relative bias, whose sums go here: [slices, diagonals of tiles, 2 * kTile].
  float* diagonals = nullptr;
};

// The relative bias's second kernel. A warp computes one entry of the table's gradient, by adding
// up the diagonals that use that entry.
struct GatherTable {
  static constexpr int kThreads = kWarpSize;
  static constexpr int kMinBlocks = 1;
  using Shared = NoSharedMemory;

  TF_FUSED_DEVICE void Run(int64_t element, Shared&) const {
    const int64_t size = in.relative_bias.slice_stride, entry = element % size;
    float sum = 0;
    for (int64_t other = 0; other < sharing_slices; ++other) {
      const int64_t slice = in.axes.Combine(element / size, other, in.relative_bias.own_axes);
      const attention::Distances distances(size, in.QueryOffset(slice / in.heads));
      // This entry's diagonal. Diagonal 0 holds the first key of the last query tile's last row.
      const int64_t own = entry - distances.Unclipped(query_tiles * tile - 1, 0);
      const int64_t end = Min(entry == size - 1 ? kMaxSize : own + 1, (per_slice + 1) * tile);
      const float* sums = diagonals + slice * per_slice * 2 * tile;
      for (int64_t i = (entry == 0 ? 0 : Max(own, 0)) + Lane(); i < end; i += kWarpSize) {
        // A diagonal of elements passes through two diagonals of tiles.
        if (i / tile < per_slice) sum += sums[i / tile * 2 * tile + i % tile];
        if (i >= tile) sum += sums[i / tile * 2 * tile - tile + i % tile];
      }
    }
    sum = SumAcross(kWarpSize, sum);
    if (Lane() == 0) dtable.Store(element, sum);
  }

  BackwardInputs in;
  const float* diagonals;
  int64_t tile, query_tiles, per_slice, sharing_slices;
  AnyArray dtable;
};

}  // namespace

void LaunchBiasGradient(const BackwardInputs& inputs, int index, const Tensor& dbias,
                        Context& context) {
  const LogitTerm& bias = inputs.biases[index];
  const Keys keys = index < inputs.bias_count ? Keys::kOwn : Keys::kHidden;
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
    Launch(AttentionBiasGradient<decltype(tiling)>{inputs, bias, keys, own, sharing, steps, sum},
           own.count() * steps.count(), context);
    sum.Finish(context);
  });
}

void LaunchTableGradient(const BackwardInputs& inputs, const Tensor& dtable, Context& context) {
  WithTiling<kBackwardTileBytes>(inputs.dtype, inputs, [&](auto tiling) {
    const int64_t tile = tiling.kTile, query_tiles = CeilDiv(inputs.queries, tile);
    const TilePosition own = {inputs.slices, 1, query_tiles + CeilDiv(inputs.keys, tile) - 1};
    const Arena::Scope scope(context.arena);
    float* diagonals = context.arena.Take<float>(own.count(), 2 * tile);
    const LogitTerm every_slice = {{}, ~0u};
    Launch(AttentionBiasGradient<decltype(tiling)>{inputs,
                                                   every_slice,
                                                   Keys::kOwn,
                                                   own,
                                                   {1, query_tiles, 1},
                                                   {query_tiles, query_tiles},
                                                   SplitSum(nullptr, 1, context),
                                                   diagonals},
           own.count(), context);
    const int64_t elements = dtable.shape.elements();
    const int64_t sharing = inputs.slices / (elements / inputs.relative_bias.slice_stride);
    Launch(
        GatherTable{inputs, diagonals, tile, query_tiles, own.key, sharing, AnyArray::Of(&dtable)},
        elements, context);
  });
}

}  // namespace tf_fused::cuda
