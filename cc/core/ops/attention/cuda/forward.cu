// Attention's forward pass. A block takes a tile of queries, and keeps a running softmax while it
// loops over the tiles of keys and values. If there is only one tile of queries, as in decoding,
// the keys are split into parts among several blocks, and a second kernel merges their results.
//
// If hidden keys stay in the softmax, a second launch redoes the tiles of queries that hold exact
// rows (see ../hiding.h).
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/ops/attention/cuda/isolation.cuh"
#include "cc/core/ops/attention/cuda/logits.cuh"
#include "cc/core/ops/attention/cuda/softmax.cuh"

namespace tf_fused::cuda {
namespace {

// The size of a tile in the forward pass. Five tiles must fit in shared memory.
constexpr int kTileBytes = 16 << 10;
// With fewer tiles of keys in a part, a block would spend its time filling the pipeline.
constexpr int kLeastTilesOfAPart = 4;

// Where the kernel writes. If the keys are split, this is float32 scratch with one copy for each
// part.
struct Results {
  HeadTensor output;
  float* statistics;
  int64_t tokens;
};

template <class Tiling>
struct AttentionForward {
  using T = typename Tiling::T;
  static constexpr int kTile = Tiling::kTile;
  static constexpr int kThreads = Tiling::kThreads;
  // Three blocks on a multiprocessor leave each thread 168 registers. That is enough only for the
  // narrowest heads of a half type.
  static constexpr int kMinBlocks = Tiling::kHeadSize > 32 ? 1 : kIsHalf<T> ? 3 : 2;
  struct Tiles {
    typename Tiling::template Heads<1> query;
    typename Tiling::template Heads<2> key_and_value[2];
  };
  using Shared = WithBiasStages<Tiles>;

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const int64_t part = block % parts;
    const BiasedSlice<Tiling> slice(in, block / parts / tiles);
    // The last tile of queries starts first, because under a causal mask it has the most to do.
    const int64_t tile = tiles - 1 - block / parts % tiles;
    if (in.deciding && !slice.HasExactRows(tile)) return;
    Tiling::Load(shared.query[0], slice.QueryRows(in.query, tile));

    const auto sink = [&](int i) {
      return part == 0 ? slice.Sink(slice.ClampedQuery(tile, i)) : -INFINITY;
    };
    RunningSoftmax<Tiling> softmax(sink(0), sink(1));
    // The parts divide only the visible tiles, so that a key cache's unused end leaves none idle.
    const Range visible = slice.KeyTiles(tile);
    const Range share = Partition::Into(visible.size(), parts)[part];
    const Range own = {visible.begin + share.begin, visible.begin + share.end};
    Range bare = {0, 0};
    if constexpr (kIsHalf<T>) {
      if (has_bare_tiles) bare = Overlap(own, slice.KeyTilesInWindow(tile));
      AbsorbBareTiles(softmax, slice, bare, shared);
    }
    AbsorbOtherTiles(softmax, slice, tile, own, bare, shared);
    softmax.Normalize();
    Store(softmax, slice, tile, part);
  }

  // The main loop, over the bare tiles: those that are fully visible and need no option, such as a
  // bias. tests/cuda/check_registers.py counts its instructions.
  TF_FUSED_DEVICE void AbsorbBareTiles(RunningSoftmax<Tiling>& softmax,
                                       const BiasedSlice<Tiling>& slice, Range bare,
                                       Shared& shared) const {
    HeadRows<T> keys = slice.KeyRows(in.key, bare.begin);
    HeadRows<T> values = slice.KeyRows(in.value, bare.begin);
    Pipeline(
        bare.begin,
        [&](int64_t from) {
          return TileStep{from, from < bare.end ? Cover::kWhole : Cover::kHidden};
        },
        [&](TileStep, int stage) {
          Tiling::LoadFull(shared.key_and_value[stage][0], keys);
          Tiling::LoadFull(shared.key_and_value[stage][1], values);
          keys.data += kTile * keys.stride;
          values.data += kTile * values.stride;
        },
        [&](TileStep, int stage) {
          auto& loaded = shared.key_and_value[stage];
          auto weights = slice.ScaledProducts(shared.query[0], loaded[0]);
          softmax.Absorb(weights);
          MultiplyAdd(softmax.sums, weights, loaded[1].Transposed());
        });
  }

  TF_FUSED_DEVICE void AbsorbOtherTiles(RunningSoftmax<Tiling>& softmax,
                                        const BiasedSlice<Tiling>& slice, int64_t tile, Range own,
                                        Range bare, Shared& shared) const {
    Pipeline(
        own.begin,
        [&](int64_t from) {
          return slice.FindKeyTile(tile,
                                   {from == bare.begin ? Max(from, bare.end) : from, own.end});
        },
        [&](TileStep step, int stage) {
          auto& loaded = shared.key_and_value[stage];
          Tiling::Load(loaded[0], slice.KeyRows(in.key, step.index));
          Tiling::Load(loaded[1], slice.KeyRows(in.value, step.index));
          slice.LoadBiases(shared.Biases(in, stage), tile, step.index);
        },
        [&](TileStep step, int stage) {
          auto& loaded = shared.key_and_value[stage];
          const bool is_partial = step.cover == Cover::kPartial;
          auto weights = slice.ScaledProducts(shared.query[0], loaded[0]);
          typename Slice<Tiling>::Elements hidden;
          if (is_partial) hidden = slice.Hidden(tile, step.index);
          slice.ApplyTerms(weights, shared.Biases(in, stage), tile, step.index, hidden,
                           [](int, int, float) {});
          if (is_partial) slice.Removed(hidden, tile, step.index).Fill(weights, -INFINITY);
          softmax.Absorb(weights);
          if (in.deciding && in.hiding.zeroes) hidden.Fill(weights, 0);
          if (in.dropout_threshold) slice.Dropped(tile, step.index).Fill(weights, 0);
          if (is_partial) IsolateValues(softmax, slice, tile, step.index, loaded[1]);
          MultiplyAdd(softmax.sums, weights, loaded[1].Transposed());
        });
  }

  TF_FUSED_DEVICE static void IsolateValues(RunningSoftmax<Tiling>& softmax,
                                            const BiasedSlice<Tiling>& slice, int64_t query_tile,
                                            int64_t key_tile, Tile<T> values) {
    if (!SyncBlockAndAny(Isolation<Tiling>::IsNeeded(values))) return;
    const uint64_t seen[] = {slice.ValuedKeys(slice.OwnQuery(query_tile, 0), key_tile),
                             slice.ValuedKeys(slice.OwnQuery(query_tile, 1), key_tile)};
    Isolation<Tiling>::AddWhereSeen(softmax.sums, values, seen);
    SyncBlock();
    Isolation<Tiling>::Zero(values);
    SyncBlock();
  }

  TF_FUSED_DEVICE void Store(const RunningSoftmax<Tiling>& softmax, const Slice<Tiling>& slice,
                             int64_t tile, int64_t part) const {
    if (kIsHalf<T> && parts == 1) {
      Tiling::Store(slice.QueryRows(results.output, tile), softmax.sums, in.dropout_factor);
    } else {
      auto rows = slice.template QueryRows<float>(results.output, tile);
      rows.data += part * results.tokens * rows.size;
      Tiling::Store(rows, softmax.sums, in.dropout_factor);
    }
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t query = slice.OwnQuery(tile, i);
      if (query >= in.queries || Tiling::Logits::Column(0) != 0) continue;
      float* statistics = results.statistics + 2 * (part * results.tokens + slice.Token(query));
      statistics[0] = ShiftFor(softmax.largest[i]);
      statistics[1] = softmax.total[i];
    }
  }

  AttentionInputs in;
  int64_t tiles, parts;
  bool has_bare_tiles;
  Results results;
};

// Whether the tiles inside the window can take AbsorbBareTiles. The call must have no option but
// the window, and its keys and values must be aligned and need no padding.
bool HasBareTiles(const AttentionInputs& in, int head_size) {
  const auto fills = [&](const HeadTensor& tensor) {
    return tensor.size == head_size && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
  };
  return fills(in.key) && fills(in.value) && !in.bias_count && !in.table_size && !in.soft_cap &&
         !in.dropout_threshold && !in.has_holes() && !in.deciding;
}

// Merges the results of the parts. A thread computes one element of the output, and takes the parts
// in order.
void LaunchMerge(Results split, int64_t parts, AnyArray output, float* statistics,
                 Context& context) {
  const int size = split.output.size, threads = Max(size, 1);
  LaunchThreads(split.tokens * threads, context, [=] __device__(int64_t thread) {
    const int64_t token = thread / threads, column = thread % threads;
    const auto of_part = [&](int64_t i) {
      return split.statistics + 2 * (i * split.tokens + token);
    };
    float largest = -INFINITY, total = 0, sum = 0;
    for (int64_t i = 0; i < parts; ++i) {
      if (of_part(i)[1] != 0) largest = fmaxf(largest, of_part(i)[0]);
    }
    const auto weight = [&](int64_t i) {
      return of_part(i)[1] == 0 ? 0 : of_part(i)[1] * ShiftedExp(of_part(i)[0], largest);
    };
    for (int64_t i = 0; i < parts; ++i) total += weight(i);
    if (column == 0) {
      statistics[2 * token] = ShiftFor(largest);
      statistics[2 * token + 1] = total;
    }
    if (size == 0) return;
    const float* outputs = static_cast<const float*>(split.output.data) + thread;
    for (int64_t i = 0; i < parts; ++i) {
      sum = fmaf(weight(i) * InverseOrZero(total), outputs[i * split.tokens * size], sum);
    }
    output.Store(thread, sum);
  });
}

}  // namespace

Status RunAttention(const Call& call, Context& context) {
  const attention::Problem problem(call);
  TF_FUSED_TRY(CheckHeadSizes(problem));
  if (problem.is_trivial()) return ZeroOutputs(call, context);
  const Tensor& output = call.output(attention::kOutput);
  float* statistics = call.output(attention::kStatistics).as<float>();
  AttentionInputs inputs(call, problem, context);
  Results results = {HeadTensor::Of(&output), statistics, problem.tokens()};
  if (problem.queries == 1) {
    inputs.FoldGroups();
    results.output = results.output.Folded(problem.group);
  }
  WithTiling<kTileBytes>(output.dtype, inputs, [&](auto tiling) {
    const int64_t tiles = CeilDiv(inputs.queries, tiling.kTile);
    const int64_t key_tiles = CeilDiv(inputs.keys, tiling.kTile);
    const int64_t parts = tiles == 1 ? PartsFor(inputs.slices, key_tiles, kLeastTilesOfAPart) : 1;
    if (parts > 1) {
      results.output.data = context.arena.Take<float>(parts * results.tokens, problem.value_size);
      results.statistics = context.arena.Take<float>(parts * results.tokens, 2);
    }
    const auto launch = [&] {
      const bool has_bare_tiles = HasBareTiles(inputs, tiling.kHeadSize);
      LaunchWithBiasStages(
          AttentionForward<decltype(tiling)>{inputs, tiles, parts, has_bare_tiles, results},
          inputs.slices * tiles * parts, context);
      if (parts > 1) LaunchMerge(results, parts, AnyArray::Of(&output), statistics, context);
    };
    launch();
    if (!problem.hiding.stays) return;
    inputs.deciding = statistics;
    launch();
  });
  return {};
}

}  // namespace tf_fused::cuda
