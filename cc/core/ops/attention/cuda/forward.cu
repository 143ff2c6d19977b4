// Attention's forward pass. A block owns a tile of queries, and keeps a running softmax as the
// tiles of keys and values stream by.
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/ops/attention/cuda/slice.cuh"

namespace tf_fused::cuda {
namespace {

// Five tiles must fit in shared memory.
constexpr int kTileBytes = 16 << 10;

template <class Tiling>
struct RunningSoftmax {
  using Logits = typename Tiling::Logits;

  // One lane of each row counts the sink.
  TF_FUSED_DEVICE explicit RunningSoftmax(float sink) : largest{sink, sink} {
    total[0] = total[1] = sink != -INFINITY && Logits::Column(0) == 0;
  }

  // Turns logits into weights relative to the largest logit so far, and rescales the sums to match.
  TF_FUSED_DEVICE void Absorb(Logits& logits) {
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      float peak = largest[i];
      TF_FUSED_UNROLL
      for (float logit : logits.own[i]) peak = fmaxf(peak, logit);
      peak = MaxAcross(Logits::kLanesPerRow, peak);
      const float shift = ShiftFor(peak), decay = ShiftedExp(largest[i], shift);
      largest[i] = peak;
      total[i] *= decay;
      TF_FUSED_UNROLL
      for (float& logit : logits.own[i]) total[i] += logit = ShiftedExp(logit, shift);
      TF_FUSED_UNROLL
      for (float& sum : sums.own[i]) sum *= decay;
    }
  }

  TF_FUSED_DEVICE void Normalize() {
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      total[i] = SumAcross(Logits::kLanesPerRow, total[i]);
      const float inverse = InverseOrZero(total[i]);
      TF_FUSED_UNROLL
      for (float& sum : sums.own[i]) sum = total[i] == 0 ? 0 : sum * inverse;
    }
  }

  float largest[2];
  // Over this lane's columns alone, until Normalize.
  float total[2];
  WarpTile<16, Tiling::kHeadSize> sums;
};

template <class Tiling>
struct AttentionForward {
  static constexpr int kThreads = Tiling::kThreads;
  // Three blocks leave each thread 168 registers, which only the narrowest half-type heads fit in.
  static constexpr int kMinBlocks = Tiling::kHeadSize > 32        ? 1
                                    : kIsHalf<typename Tiling::T> ? 3
                                                                  : 2;
  struct Shared {
    typename Tiling::template Heads<1> query;
    typename Tiling::template Heads<2> key_and_value[2];
  };

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const Slice<Tiling> slice(in, block / tiles);
    // Last first: under a causal mask it has the most to do.
    const int64_t tile = tiles - 1 - block % tiles;
    Tiling::Load(shared.query[0], slice.QueryRows(in.query, tile));

    RunningSoftmax<Tiling> softmax(slice.Sink());
    Pipeline(
        0, [&](int64_t from) { return slice.FindKeyTile(tile, from); },
        [&](TileStep step, int stage) {
          auto& loaded = shared.key_and_value[stage];
          Tiling::Load(loaded[0], slice.KeyRows(in.key, step.index), step.seen_keys);
          Tiling::Load(loaded[1], slice.KeyRows(in.value, step.index), step.seen_keys);
        },
        [&](TileStep step, int stage) {
          auto& loaded = shared.key_and_value[stage];
          auto weights = slice.ComputeLogits(shared.query[0], loaded[0], tile, step.index,
                                             [](int, int, float) {});
          softmax.Absorb(weights);
          slice.ForEachDropped(tile, step.index, [&](int i, int j) { weights.own[i][j] = 0; });
          MultiplyAdd(softmax.sums, weights, loaded[1].Transposed());
        });

    softmax.Normalize();
    Tiling::Store(slice.QueryRows(output, tile), softmax.sums, in.dropout_factor);
    TF_FUSED_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t query = slice.OwnQuery(tile, i);
      if (query >= in.queries || Tiling::Logits::Column(0) != 0) continue;
      statistics[2 * slice.Token(query)] = ShiftFor(softmax.largest[i]);
      statistics[2 * slice.Token(query) + 1] = softmax.total[i];
    }
  }

  AttentionInputs in;
  int64_t tiles;
  HeadTensor output;
  float* statistics;
};

}  // namespace

Status RunAttention(const Call& call, Context& context) {
  const attention::Problem problem(call);
  TF_FUSED_TRY(CheckHeadSizes(problem));
  const Tensor& output = call.output(attention::kOutput);
  const Tensor& statistics = call.output(attention::kStatistics);
  if (problem.is_trivial()) return ZeroOutputs(call, context);
  const AttentionInputs inputs(call, problem, context);
  WithTiling<kTileBytes>(output.dtype, inputs, [&](auto tiling) {
    const int64_t tiles = CeilDiv(inputs.queries, tiling.kTile);
    Launch(AttentionForward<decltype(tiling)>{inputs, tiles, HeadTensor::Of(&output),
                                              statistics.as<float>()},
           inputs.slices * tiles, context);
  });
  return {};
}

}  // namespace tf_fused::cuda
