// Computes dquery, dkey, dvalue and the gradient of one bias, with FlashAttention-2's five
// products. A block holds a tile of keys, and loops over the queries of every head that reads them.
//
// FlashAttention-2 adds to dquery with atomics. Here no two blocks of one launch add to the same
// element, so every sum has a fixed order. To that end the tiles of keys are dealt out into parts,
// and the tiles of queries into classes. There are as many launches as classes, and each part takes
// a different class in each launch. Parts that take the same class in one launch add to different
// copies of dquery.
#include "cc/core/cuda/indices/running_sum.cuh"
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/ops/attention/cuda/backward.cuh"
#include "cc/core/ops/attention/cuda/isolation.cuh"

namespace tf_fused::cuda {
namespace {

// With fewer tiles of queries in a class, a block would spend its time adding to dkey in memory.
constexpr int kLeastTilesOfAClass = 8;
constexpr int64_t kMaxBytesOfBiasCopies = 64 << 20;

// How the key heads and their tiles are divided among blocks and launches.
struct Schedule {
  Schedule(const BackwardInputs& in, const MainGradients& wanted, int tile)
      : key_axes(in.axes),
        own_axes(wanted.dbias ? in.biases[wanted.bias].own_axes : ~0u),
        key_tiles(CeilDiv(in.keys, tile)) {
    key_axes.sizes[0] /= in.group;
    for (int i = 0; i < key_axes.count; ++i) own_heads *= own_axes >> i & 1 ? key_axes.sizes[i] : 1;
    const int64_t bias_copies =
        wanted.dbias ? kMaxBytesOfBiasCopies / sizeof(float) / wanted.dbias->shape.elements() : 1;
    runs = Partition::Into(in.slices / in.group / own_heads,
                           Min(bias_copies, CeilDiv(kEnoughBlocks, own_heads)));
    const int64_t parts = PartsFor(own_heads * runs.count(), key_tiles, 1);
    if (wanted.dquery) classes = Clamp(CeilDiv(in.queries, tile) / kLeastTilesOfAClass, 1, parts);
    key_parts = parts / classes * classes;
  }

  int64_t blocks() const { return runs.count() * own_heads * key_parts; }

  // Key heads that read the same slice of the bias are cut into `runs`. A block takes the heads of
  // one run in turn, and each run adds to its own copy of the bias's gradient.
  SliceAxes key_axes;
  uint32_t own_axes;
  int64_t own_heads = 1;
  Partition runs;
  int64_t key_tiles;
  int key_parts;
  int classes = 1;
  int launch = 0;
};

// One turn of a block's work: a tile of keys of one key head, against one class of query tiles.
struct Job {
  TF_FUSED_DEVICE int64_t QueryTile(int64_t step) const { return step * classes + own_class; }

  int column, run, dquery_copy, classes, own_class;
  int64_t first_slice, key_tile;
  Range steps;
};

template <class Tiling>
struct AttentionGradients {
  using T = typename Tiling::T;
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kTile = Tiling::kTile;
  // The sums of dkey and dvalue fit in registers up to 128 columns. Wider heads take two blocks.
  static constexpr int kColumns = Min(Tiling::kHeadSize, 128);
  static constexpr int kColumnParts = Tiling::kHeadSize / kColumns;
  // How many columns of dquery fit in registers beside those two sums.
  static constexpr int kQueryColumns = kColumns == 128 ? 32 : kColumns;
  struct Tiles {
    HeadPair<Tiling> key_side;
    HeadPair<Tiling> query_side[2];
    // Warps write these by rows of queries and read them by columns of keys. The widest heads leave
    // no room for padding.
    SharedTiles<T, kTile, kTile, 2, (sizeof(T) * Tiling::kHeadSize < 1024)> dlogits_and_weights;
    // The job is in shared memory, because the sums leave no registers for it.
    Job job;
  };
  using Shared = WithBiasStages<Tiles>;

  struct KeySums {
    WarpTile<16, kColumns> dkey, dvalue;
  };

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    for (int64_t turn = 0;; ++turn) {
      if (!SyncBlockAndAny(ThreadIndex() == 0 && FindJob(block, turn, shared.job))) return;
      if (plan.classes == 1 || shared.job.steps.size() > 0) RunJob(shared.job, shared);
      SyncBlock();
    }
  }

  // Sets `job` to the block's work in this turn. Returns false once the block has had all turns.
  TF_FUSED_DEVICE bool FindJob(int64_t block, int64_t turn, Job& job) const {
    job.column = block % kColumnParts * kColumns;
    const int part = block / kColumnParts % plan.key_parts;
    const int64_t owner = block / kColumnParts / plan.key_parts;
    job.run = owner / plan.own_heads;
    const int64_t own_tiles = CeilDiv(plan.key_tiles - part, plan.key_parts);
    const int64_t other = plan.runs[job.run].begin + turn / own_tiles;
    if (other >= plan.runs[job.run].end) return false;
    job.first_slice =
        plan.key_axes.Combine(owner % plan.own_heads, other, plan.own_axes) * in.group;
    job.key_tile = part + turn % own_tiles * plan.key_parts;
    job.dquery_copy = part / plan.classes;
    job.classes = plan.classes;
    job.own_class = (part + plan.launch) % plan.classes;
    const auto step_from = [&](int64_t tile) {
      return CeilDiv(Max(tile - job.own_class, 0), plan.classes);
    };
    const Range tiles = Slice<Tiling>(in, job.first_slice).QueryTiles(job.key_tile);
    job.steps = {step_from(tiles.begin), step_from(tiles.end)};
    return true;
  }

  TF_FUSED_DEVICE void RunJob(const Job& job, Shared& shared) const {
    LoadKeySide(shared.key_side, in, Slice<Tiling>(in, job.first_slice), job.key_tile);
    KeySums sums;
    for (int64_t index = job.first_slice; index < job.first_slice + in.group; ++index) {
      const BiasedSlice<Tiling> slice(in, index);
      Pipeline(
          job.steps.begin,
          [&](int64_t from) {
            for (; from < job.steps.end; ++from) {
              const TileStep step = {from, slice.CoverOf(job.QueryTile(from), job.key_tile)};
              if (step) return step;
            }
            return TileStep();
          },
          [&](TileStep step, int stage) {
            LoadQuerySide(shared.query_side[stage], in, slice, job.QueryTile(step.index));
            slice.LoadBiases(shared.Biases(in, stage), job.QueryTile(step.index), job.key_tile);
          },
          [&](TileStep step, int stage) {
            RunTile(job, slice, job.QueryTile(step.index), step.cover, stage, shared, sums);
          });
    }
    const Slice<Tiling> slice(in, job.first_slice);
    if (plan.classes == 1) {
      Tiling::Store(slice.KeyRows(dkey, job.key_tile), sums.dkey, in.scale, job.column);
      Tiling::Store(slice.KeyRows(dvalue, job.key_tile), sums.dvalue, 1, job.column);
    } else {
      Tiling::AddTo(slice.template KeyRows<float>(dkey, job.key_tile), sums.dkey, job.column);
      Tiling::AddTo(slice.template KeyRows<float>(dvalue, job.key_tile), sums.dvalue, job.column);
    }
  }

  TF_FUSED_DEVICE void RunTile(const Job& job, const BiasedSlice<Tiling>& slice, int64_t query_tile,
                               Cover cover, int stage, Shared& shared, KeySums& sums) const {
    auto& query_side = shared.query_side[stage];
    const Tile<T> dlogits = shared.dlogits_and_weights[0], weights = shared.dlogits_and_weights[1];
    const TileGradient<Tiling> gradient(in, slice, query_side, shared.key_side,
                                        shared.Biases(in, stage), query_tile, job.key_tile, cover);
    gradient.dlogits.Store(dlogits.From(16 * Warp(), 0));
    gradient.weights.Store(weights.From(16 * Warp(), 0));
    if (dbias.size() > 0 && job.column == 0) {
      Tiling::AddTo(BiasRows(job, slice, query_tile), gradient.dlogits);
    }

    using Isolated = Isolation<Tiling>;
    const bool isolates =
        SyncBlockAndAny(cover == Cover::kPartial &&
                        (Isolated::IsNeeded(query_side[0]) || Isolated::IsNeeded(query_side[1]) ||
                         Isolated::IsNeeded(shared.key_side[0])));
    if (isolates) Isolate(job, slice, query_tile, query_side, shared.key_side[0], sums);

    MultiplyAdd<kTile>(sums.dkey, dlogits.From(0, 16 * Warp()).Transposed(),
                       query_side[0].From(0, job.column).Transposed());
    MultiplyAdd<kTile>(sums.dvalue, weights.From(0, 16 * Warp()).Transposed(),
                       query_side[1].From(0, job.column).Transposed());
    const int end = Min(job.column + kColumns, dquery.size);
    TF_FUSED_UNROLL_BY(1)
    for (int column = job.column; column < end; column += kQueryColumns) {
      WarpTile<16, kQueryColumns> product;
      MultiplyAdd<kTile>(product, dlogits.From(16 * Warp(), 0),
                         shared.key_side[0].From(0, column).Transposed());
      auto rows = slice.template QueryRows<float>(dquery, query_tile);
      rows.data += job.dquery_copy * dquery_copy_size;
      Tiling::AddTo(rows, product, column);
    }

    if (isolates) {
      // Isolate changed the keys in shared memory, so load them again for the next queries.
      SyncBlock();
      Tiling::Load(shared.key_side[0], slice.KeyRows(in.key, job.key_tile));
    }
  }

  // Keeps infinities and NaNs from the rows that do not see them (see isolation.cuh). Only the
  // upstream gradient's are added by hand, since those of a query or a key are in dlogits already.
  TF_FUSED_DEVICE static void Isolate(const Job& job, const Slice<Tiling>& slice,
                                      int64_t query_tile, HeadPair<Tiling>& query_side,
                                      Tile<T> keys, KeySums& sums) {
    uint64_t seen_by[2] = {};
    TF_FUSED_UNROLL_BY(1)
    for (int row = 0; row < kTile; ++row) {
      const uint64_t seen = slice.ValuedKeys(query_tile * kTile + row, job.key_tile);
      seen_by[0] |= (seen >> (16 * Warp() + sums.dvalue.Row(0)) & 1) << row;
      seen_by[1] |= (seen >> (16 * Warp() + sums.dvalue.Row(1)) & 1) << row;
    }
    Isolation<Tiling>::AddWhereSeen(sums.dvalue, query_side[1].From(0, job.column), seen_by);
    SyncBlock();
    Isolation<Tiling>::Zero(query_side[0]);
    Isolation<Tiling>::Zero(query_side[1]);
    Isolation<Tiling>::Zero(keys);
    SyncBlock();
  }

  TF_FUSED_DEVICE HeadRows<float> BiasRows(const Job& job, const BiasedSlice<Tiling>& slice,
                                           int64_t query_tile) const {
    const int64_t query = query_tile * kTile, key = job.key_tile * kTile;
    const int64_t row = slice.EntryOf(in.biases[bias]) * in.queries + query;
    return {dbias.data + job.run * dbias.size() + row * dbias.pitch + key, dbias.pitch,
            in.queries - query, static_cast<int>(Min(in.keys - key, kTile))};
  }

  BackwardInputs in;
  Schedule plan;
  // dquery points to a RunningSum. So do dkey and dvalue, unless there is only one class.
  HeadTensor dquery, dkey, dvalue;
  int64_t dquery_copy_size;
  RunningSum dbias;
  int bias;
};

}  // namespace

void LaunchMainGradients(const BackwardInputs& inputs, const MainGradients& wanted,
                         Context& context) {
  WithTiling<kBackwardTileBytes>(inputs.dtype, inputs, [&](auto tiling) {
    using Kernel = AttentionGradients<decltype(tiling)>;
    Schedule plan(inputs, wanted, Kernel::kTile);
    const Arena::Scope scope(context.arena);
    const RunningSum dquery(wanted.dquery, plan.key_parts / plan.classes, context);
    const RunningSum dkey(plan.classes > 1 ? wanted.dkey : nullptr, 1, context);
    const RunningSum dvalue(plan.classes > 1 ? wanted.dvalue : nullptr, 1, context);
    const RunningSum dbias(wanted.dbias, plan.runs.count(), context);
    const auto target = [](const Tensor* tensor, const RunningSum& sum) {
      return sum.size() ? HeadTensor::Of(sum.data, tensor->shape, sum.pitch)
                        : HeadTensor::Of(tensor);
    };
    for (; plan.launch < plan.classes; ++plan.launch) {
      LaunchWithBiasStages(
          Kernel{inputs, plan, target(wanted.dquery, dquery), target(wanted.dkey, dkey),
                 target(wanted.dvalue, dvalue), dquery.size(), dbias, wanted.bias},
          plan.blocks() * Kernel::kColumnParts, context);
    }
    dquery.Finish(inputs.scale, context);
    dkey.Finish(inputs.scale, context);
    dvalue.Finish(1, context);
    dbias.Finish(1, context);
  });
}

}  // namespace tf_fused::cuda
