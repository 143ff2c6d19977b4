// The CUDA kernels of additive scores. Each lane takes one vector of channels. A warp keeps a few
// queries or keys in registers, and uses them against every row of the other side that it loads.
#include "cc/core/ops/additive_scores/additive_scores.h"

#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/cuda/warp.cuh"

namespace tf_fused::cuda {
namespace {

using namespace additive_scores;

constexpr int kWarps = 4;
// How many rows a warp keeps in registers, and how many it loads at a time.
constexpr int kTile = 4;

// tanh(x). Half types use the card's fast instruction, which errs by about one float16 rounding.
template <class T>
TF_FUSED_DEVICE float Tanh(float x) {
  return kIsHalf<T> ? CoarseTanh(x) : tanhf(x);
}

// The queries or the keys: [batches, length, channels].
template <class T>
struct Side {
  // Loads the vector that starts at `channel`. Rows past the end read as zeros.
  TF_FUSED_DEVICE Vector<T> Load(int64_t batch, int64_t row, int64_t channel) const {
    return Vector<T>::Load(data + Offset(batch, row, channel),
                           row < length ? channels - channel : 0);
  }
  TF_FUSED_DEVICE int64_t Offset(int64_t batch, int64_t row, int64_t channel) const {
    return (batch * length + row) * channels + channel;
  }

  const T* data;
  int64_t length;
  int64_t channels;
  // The stride in the scores from one row of this side to the next.
  int64_t score_stride;
};

template <class T>
struct Operands {
  Operands(const Call& call, const Problem& problem)
      : query{call.input(kQuery).as<T>(), problem.queries, problem.channels, problem.keys},
        keys{call.input(kKeys).as<T>(), problem.keys, problem.channels, 1},
        weight(call.input(kWeight).as<T>()),
        bias(DataOf<T>(call.optional_input(kBias))) {}

  TF_FUSED_DEVICE Vector<T> Load(const T* parameter, int64_t channel) const {
    return parameter ? Vector<T>::Load(parameter + channel, query.channels - channel) : Vector<T>();
  }

  Side<T> query, keys;
  const T* weight;
  const T* bias;
};

// The forward kernel. A warp computes the scores of kQueries queries against kTile keys.
template <class T, int kQueries>
struct Scores {
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kMinBlocks = kQueries == 1 ? 6 : 4;
  static constexpr int kSize = kVectorSize<T>;
  using Shared = NoSharedMemory;

  TF_FUSED_DEVICE void Run(int64_t block, Shared&) const {
    const int64_t task = block * kWarps + Warp();
    if (task >= tasks) return;
    const int64_t across = CeilDiv(in.keys.length, kTile),
                  down = CeilDiv(in.query.length, kQueries);
    const int64_t batch = task / across / down;
    const int64_t first_query = task / across % down * kQueries, first_key = task % across * kTile;

    float sums[kQueries][kTile] = {};
    for (int64_t channel = Lane() * kSize; channel < in.keys.channels;
         channel += kWarpSize * kSize) {
      const Vector<T> weight = in.Load(in.weight, channel), bias = in.Load(in.bias, channel);
      Vector<T> keys[kTile];
      TF_FUSED_UNROLL
      for (int j = 0; j < kTile; ++j) keys[j] = in.keys.Load(batch, first_key + j, channel);
      TF_FUSED_UNROLL
      for (int i = 0; i < kQueries; ++i) {
        if (first_query + i >= in.query.length) continue;
        const Vector<T> query = in.query.Load(batch, first_query + i, channel);
        TF_FUSED_UNROLL
        for (int n = 0; n < kTile * kSize; ++n) {
          const int j = n % kTile, k = n / kTile;
          sums[i][j] = fmaf(weight[k], Tanh<T>(query[k] + bias[k] + keys[j][k]), sums[i][j]);
        }
      }
    }
    TF_FUSED_UNROLL
    for (int n = 0; n < kQueries * kTile; ++n) {
      const int64_t query = first_query + n / kTile, key = first_key + n % kTile;
      const float score = SumAcross(kWarpSize, sums[n / kTile][n % kTile]);
      if (Lane() != n || query >= in.query.length || key >= in.keys.length) continue;
      scores[(batch * in.query.length + query) * in.keys.length + key] = Round<T>(score);
    }
  }

  Operands<T> in;
  int64_t tasks;
  T* scores;
};

// The backward kernel, for the gradient of one side. A warp holds kRows rows of that side, `kept`,
// in registers, with one vector of channels in each lane. It loops over a part of the other side,
// `streamed`. If the kept side has at most kRows rows, the streamed rows' gradients are complete
// too, and one pass does everything.
template <class T, int kRows>
struct SideGradient {
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kMinBlocks = kRows == 1 ? 5 : 3;
  static constexpr int kSize = kVectorSize<T>;
  using Shared = NoSharedMemory;

  TF_FUSED_DEVICE void Run(int64_t block, Shared&) const {
    const int64_t task = block * kWarps + Warp(), strip = task / chunks;
    const int64_t channel = (task % chunks * kWarpSize + Lane()) * kSize;
    const int64_t count = kept.channels - channel;
    if (task >= tasks || count <= 0) return;
    const int64_t tiles = CeilDiv(kept.length, kRows), part = strip / tiles % parts.count();
    const int64_t batch = strip / tiles / parts.count(), first = strip % tiles * kRows;

    const Vector<T> weight = in.Load(in.weight, channel), bias = in.Load(in.bias, channel);
    float rows[kRows][kSize], row_sums[kRows][kSize] = {}, weight_sums[kSize] = {};
    TF_FUSED_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vector<T> row = kept.Load(batch, first + i, channel);
      TF_FUSED_UNROLL
      for (int k = 0; k < kSize; ++k) rows[i][k] = row[k] + bias[k];
    }

    const T* scores = upstream + batch * kept.length * streamed.length + first * kept.score_stride;
    const Range range = parts[part];
    Vector<T> next = streamed.Load(batch, range.begin, channel);
    for (int64_t j = range.begin; j < range.end; ++j) {
      const Vector<T> other = next;
      next = streamed.Load(batch, j + 1, channel);
      float other_sums[kSize] = {};
      TF_FUSED_UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (first + i >= kept.length) continue;
        const float dscore = Widen(scores[i * kept.score_stride + j * streamed.score_stride]);
        TF_FUSED_UNROLL
        for (int k = 0; k < kSize; ++k) {
          const float hidden = Tanh<T>(rows[i][k] + other[k]);
          const float slope = dscore * fmaf(-hidden, hidden, 1);
          row_sums[i][k] += slope;
          other_sums[k] += slope;
          weight_sums[k] = fmaf(dscore, hidden, weight_sums[k]);
        }
      }
      if (!dstreamed) continue;
      Vector<T>::Of([&](int k) {
        return weight[k] * other_sums[k];
      }).Store(dstreamed + streamed.Offset(batch, j, channel), count);
    }

    float bias_sums[kSize] = {};
    TF_FUSED_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (first + i >= kept.length) continue;
      TF_FUSED_UNROLL
      for (int k = 0; k < kSize; ++k) bias_sums[k] += row_sums[i][k] *= weight[k];
      dkept.StoreVector<T>(part, kept.Offset(batch, first + i, channel), row_sums[i], count);
    }
    dweight.StoreVector<T>(strip, channel, weight_sums, count);
    dbias.StoreVector<T>(strip, channel, bias_sums, count);
  }

  Operands<T> in;
  Side<T> kept, streamed;
  const T* upstream;
  int64_t tasks, chunks;
  Partition parts;
  SplitSum dkept, dweight, dbias;
  T* dstreamed;
};

// The gradients that one pass writes. Any of them may be null.
struct Targets {
  const Tensor *kept, *streamed, *weight, *bias;
};

template <class T, int kRows>
void LaunchPass(const Call& call, bool keeps_queries, Targets targets, Context& context) {
  if (!targets.kept && !targets.streamed && !targets.weight && !targets.bias) return;
  const Problem problem(call);
  const Operands<T> in(call, problem);
  const Side<T> kept = keeps_queries ? in.query : in.keys;
  const Side<T> streamed = keeps_queries ? in.keys : in.query;
  const int64_t chunks = CeilDiv(problem.channels, kWarpSize * kVectorSize<T>);
  const int64_t tiles = problem.batches * CeilDiv(kept.length, kRows);
  // This kernel's blocks are small, so four of them count as one when the sum is split.
  const int64_t blocks = CeilDiv(tiles * chunks, 4 * kWarps);
  const Partition parts = Partition::Into(streamed.length, PartsFor(blocks, streamed.length, 16));
  const int64_t strips = tiles * parts.count();

  const Arena::Scope scope(context.arena);
  const SplitSum dkept(targets.kept, parts.count(), context);
  const SplitSum dweight(targets.weight, strips, context), dbias(targets.bias, strips, context);
  Launch(SideGradient<T, kRows>{in, kept, streamed, call.input(kUpstream).as<T>(), strips * chunks,
                                chunks, parts, dkept, dweight, dbias, DataOf<T>(targets.streamed)},
         CeilDiv(strips * chunks, kWarps), context);
  for (const SplitSum& sum : {dkept, dweight, dbias}) sum.Finish(context);
}

template <class T, int kQueries>
void LaunchScores(const Call& call, const Problem& problem, Context& context) {
  const int64_t tasks =
      problem.batches * CeilDiv(problem.queries, kQueries) * CeilDiv(problem.keys, kTile);
  Launch(Scores<T, kQueries>{{call, problem}, tasks, call.output(kScores).as<T>()},
         CeilDiv(tasks, kWarps), context);
}

}  // namespace

Status RunAdditiveScores(const Call& call, Context& context) {
  const Problem problem(call);
  WithStorageType(call.input(kQuery).dtype, [&](auto element) {
    using T = decltype(element);
    // A decoder's one query needs fewer registers, which leaves room for more loads in flight.
    (problem.queries == 1 ? LaunchScores<T, 1> : LaunchScores<T, kTile>)(call, problem, context);
  });
  return {};
}

Status RunAdditiveScoresGrad(const Call& call, Context& context) {
  if (call.input(kUpstream).shape.elements() == 0) return ZeroOutputs(call, context);
  const Problem problem(call);
  const Tensor *dquery = call.wanted_output(kDQuery), *dkeys = call.wanted_output(kDKeys);
  const Tensor *dweight = call.wanted_output(kDWeight), *dbias = call.wanted_output(kDBias);
  WithStorageType(call.input(kQuery).dtype, [&](auto element) {
    using T = decltype(element);
    const Targets all = {dquery, dkeys, dweight, dbias};
    if (problem.queries == 1) return LaunchPass<T, 1>(call, true, all, context);
    if (problem.queries <= kTile) return LaunchPass<T, kTile>(call, true, all, context);
    LaunchPass<T, kTile>(call, true, {dquery, nullptr, dweight, dbias}, context);
    LaunchPass<T, kTile>(call, false, {dkeys}, context);
  });
  return {};
}

}  // namespace tf_fused::cuda
