// Additive scores. The cost is one tanh for each query, key and channel, by one of two routes:
//
//   direct    Tanh(a + b), good for any a and b.
//   factored  1 - 2 / (1 + exp(2a) * exp(2b)). The exponentials leave the inner loop, which halves
//             it, but they overflow for large arguments and the difference cancels for small ones.
//
// Each group of keys takes the factored route if its values and those of the queries allow it.
#include "cc/core/ops/additive_scores.h"

#include "cc/core/cpu/kernels/kernels.h"
#include "cc/core/cpu/kernels/streaming.h"
#include "cc/core/cpu/kernels/transcendental.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using namespace additive_scores;

// Keys that share each load of a query. Four chains also cover the latency of a multiply-add.
constexpr int kGroup = 4;
// Fewer queries do not repay the keys' exponentials.
constexpr int kMinFactoredQueries = 3;
constexpr float kMaxFactoredArgument = 16;
// The factored route errs by a fixed amount (2e-7 in float32) on each term. That is a few roundings
// of a score if the query's channels, weighted as the score weights them, average at least this.
constexpr float kMinFactoredMean = 0.25f;

// The operands of tanh for some queries, one group of keys, and a slice of the channels.
template <class S>
class Operands {
 public:
  using T = ComputeType<S>;
  using V = Vec<T>;

  // Prepared queries lie channel by channel or query by query, to suit the caller's inner loop.
  Operands(const Call& call, const Problem& problem, int64_t max_queries, int64_t max_channels,
           bool queries_innermost, Arena& arena)
      : call_(call),
        problem_(problem),
        width_(RoundUp(max_channels, kLanes<T>)),
        query_stride_(queries_innermost ? kLanes<T> : width_),
        channel_stride_(queries_innermost ? max_queries : 1),
        weight_(arena.Take<T>(width_)),
        arguments_(arena.Take<T>(max_queries, width_)),
        query_exps_(arena.Take<T>(max_queries, width_)),
        key_exps_(arena.Take<T>(kGroup, width_)) {}

  int64_t width() const { return width_; }
  int64_t IndexOf(int64_t query, int64_t channel) const {
    return query * query_stride_ + channel * channel_stride_;
  }
  V Weight(int64_t channel) const { return Load(weight_ + channel); }

  void SelectChannels(Range channels) {
    channels_ = channels;
    const S* weight = call_.input(kWeight).as<S>() + channels.begin;
    for (int64_t c = 0; c < channels.size(); c += kLanes<T>) {
      Store(weight_ + c, Load(weight + c, channels.size() - c));
    }
  }

  void SelectQueries(int64_t batch, Range queries) {
    batch_ = batch;
    may_factor_ = queries.size() >= kMinFactoredQueries;
    const Tensor* bias = call_.optional_input(kBias);
    for (int64_t i = 0; i < queries.size(); ++i) {
      const S* query = Row(kQuery, batch * problem_.queries + queries.begin + i);
      V largest = {}, margin = {};
      for (int64_t c = 0; c < channels_.size(); c += kLanes<T>) {
        V a = Load(query + c, channels_.size() - c);
        if (bias) a += Load(Row(kBias, 0) + c, channels_.size() - c);
        Store(arguments_ + IndexOf(i, c), a);
        if (!may_factor_) continue;
        largest = Larger(Abs(a), largest);
        margin = Fma(Abs(Weight(c)), Smaller(Splat(T{1}), Abs(a)) - kMinFactoredMean, margin);
        Store(query_exps_ + IndexOf(i, c), ExpOfTwice(a) * T{0.5});
      }
      may_factor_ &= LargestLane(largest) <= kMaxFactoredArgument && SumOfLanes(margin) > 0;
    }
  }

  // Calls use(route) for the kGroup keys from `first` on. Past the last key, that one repeats.
  template <class Use>
  TF_FUSED_INLINE void WithKeys(int64_t first, const Use& use) const {
    Direct direct = {{}, kGroup * problem_.channels, arguments_};
    for (int j = 0; j < kGroup; ++j) {
      direct.keys[j] = Row(kKeys, batch_ * problem_.keys + Min(first + j, problem_.keys - 1));
    }
    if (may_factor_ && PrepareKeys(direct)) {
      use(Factored{direct, query_exps_, key_exps_});
    } else {
      use(direct);
    }
  }

 private:
  static constexpr Precision kPrecision = sizeof(S) == 2 ? Precision::kHalf : Precision::kFull;

  struct Direct {
    const S* keys[kGroup];
    int64_t next_group;
    const T* queries;

    TF_FUSED_INLINE V Key(int j, int64_t channel, int64_t count) const {
      return Load(keys[j] + channel, count);
    }
    TF_FUSED_INLINE static V Activate(V query, V key) { return Tanh<kPrecision>(query + key); }
    TF_FUSED_INLINE void Prefetch(int64_t, int64_t channel) const {
      TF_FUSED_UNROLL
      for (const S* key : keys) __builtin_prefetch(key + next_group + channel);
    }
  };

  struct Factored {
    Direct direct;
    const T* queries;
    const T* keys;

    TF_FUSED_INLINE V Key(int j, int64_t channel, int64_t) const {
      return Load(keys + channel * kGroup + j * kLanes<T>);
    }
    TF_FUSED_INLINE static V Activate(V query, V key) {
      return OneMinusReciprocal<kPrecision>(Fma(query, key, Splat(T{0.5})));
    }
    // The queries take turns, which spreads the next group's loads over the whole of this one.
    TF_FUSED_INLINE void Prefetch(int64_t query, int64_t channel) const {
      __builtin_prefetch(direct.keys[query & (kGroup - 1)] + direct.next_group + channel, 0, 2);
    }
  };

  TF_FUSED_INLINE static V ExpOfTwice(V x) { return Exp2<kPrecision>(x * (2 * kLog2E<T>)); }

  const S* Row(int input, int64_t row) const {
    return call_.input(input).as<S>() + row * problem_.channels + channels_.begin;
  }

  // Returns whether the factored route may be taken.
  bool PrepareKeys(const Direct direct) const {
    const int64_t size = channels_.size();
    T* exps = key_exps_;
    V largest = {};
    for (int64_t c = 0; c < size; c += kLanes<T>) {
      TF_FUSED_UNROLL
      for (int j = 0; j < kGroup; ++j, exps += kLanes<T>) {
        const V b = direct.Key(j, c, size - c);
        largest = Larger(Abs(b), largest);
        Store(exps, ExpOfTwice(b));
      }
    }
    return LargestLane(largest) <= kMaxFactoredArgument;
  }

  const Call& call_;
  const Problem& problem_;
  int64_t width_, query_stride_, channel_stride_;
  T *weight_, *arguments_, *query_exps_, *key_exps_;
  Range channels_ = {};
  int64_t batch_ = 0;
  bool may_factor_ = false;
};

double Cycles(const Problem& p) {
  return static_cast<double>(p.batches) * p.queries * p.keys * (1 + p.channels / kLanes<float>)*8;
}

// Work is cut into about this many tasks, whatever the thread count.
constexpr int64_t kTasks = 64;

struct ForwardTasks {
  explicit ForwardTasks(const Problem& p)
      : batches(Partition::Into(p.batches, 4 * kTasks)),
        queries(Partition::AtMost(p.queries, 32)),
        keys(Partition::Into(p.keys, kTasks / Max(1, p.batches * queries.count()), 4 * kGroup)) {}
  int64_t count() const { return batches.count() * queries.count() * keys.count(); }

  Partition batches, queries, keys;
};

template <class S>
class ForwardWorker {
 public:
  using T = ComputeType<S>;

  ForwardWorker(const Call& call, const Problem& problem, const ForwardTasks& tasks, Arena& arena)
      : problem_(problem),
        tasks_(tasks),
        scores_(call.output(kScores).as<S>()),
        operands_(call, problem, tasks.queries.step, problem.channels, false, arena) {}

  void Run(int64_t task) {
    const Range keys = tasks_.keys[task % tasks_.keys.count()];
    task /= tasks_.keys.count();
    const Range queries = tasks_.queries[task % tasks_.queries.count()];
    const Range batches = tasks_.batches[task / tasks_.queries.count()];
    operands_.SelectChannels({0, problem_.channels});
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) {
      operands_.SelectQueries(batch, queries);
      S* scores = scores_ + (batch * problem_.queries + queries.begin) * problem_.keys;
      for (int64_t key = keys.begin; key < keys.end; key += kGroup) {
        operands_.WithKeys(key, [&](const auto route) {
          for (int64_t i = 0; i < queries.size(); ++i) {
            Score(route, i, scores + i * problem_.keys + key, Min(kGroup, keys.end - key));
          }
        });
      }
    }
  }

 private:
  template <class Route>
  TF_FUSED_INLINE void Score(const Route& route, int64_t query, S* scores, int64_t keys) const {
    Vec<T> sums[kGroup] = {};
    const T* prepared = route.queries + operands_.IndexOf(query, 0);
    ForEachVector<T>(problem_.channels, [&](int64_t c, int64_t count) TF_FUSED_LAMBDA {
      route.Prefetch(query, c);
      const Vec<T> a = Load(prepared + c);
      const Vec<T> weight = operands_.Weight(c);
      TF_FUSED_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        sums[j] = Fma(weight, route.Activate(a, route.Key(j, c, count)), sums[j]);
      }
    });
    TF_FUSED_UNROLL
    for (int j = 0; j < kGroup; ++j) Store(scores + j, Splat(SumOfLanes(sums[j])), j < keys);
  }

  const Problem& problem_;
  const ForwardTasks& tasks_;
  S* scores_;
  Operands<S> operands_;
};

// A task owns a slice of the channels in a chunk of the batch, and so its dquery and dkeys. For
// dweight and dbias each chunk sums into a copy of its own.
template <class T>
struct BackwardTasks {
  BackwardTasks(const Problem& p, Arena& arena) : chunks(Partition::Into(p.batches, kTasks)) {
    // Wide slices stream best, but prepared queries and their gradients must stay in L2.
    const int64_t widest = Clamp((1 << 14) / Max(1, p.queries), kCacheLine, 1024);
    slices = Partition::Into(
        p.channels, Max(CeilDiv(p.channels, widest), kTasks / 4 / Max(1, chunks.count())), 32);
    dweights = arena.Take<T>(chunks.count(), stride());
    dbiases = arena.Take<T>(chunks.count(), stride());
  }
  int64_t stride() const { return slices.count() * slices.step; }

  Partition chunks, slices;
  T *dweights, *dbiases;
};

template <class S>
class BackwardWorker {
 public:
  using T = ComputeType<S>;
  using V = Vec<T>;

  BackwardWorker(const Call& call, const Problem& problem, const BackwardTasks<T>& tasks,
                 Arena& arena)
      : call_(call),
        problem_(problem),
        tasks_(tasks),
        operands_(call, problem, problem.queries, tasks.slices.step, true, arena),
        dquery_(arena.Take<T>(problem.queries, operands_.width())),
        upstream_(arena.Take<T>(problem.queries * kGroup + kLanes<T>)) {}

  void Run(int64_t task) {
    const int64_t chunk = task / tasks_.slices.count();
    channels_ = tasks_.slices[task % tasks_.slices.count()];
    dweight_ = tasks_.dweights + chunk * tasks_.stride() + channels_.begin;
    dbias_ = tasks_.dbiases + chunk * tasks_.stride() + channels_.begin;
    for (T* sums : {dweight_, dbias_}) std::fill_n(sums, operands_.width(), T{0});
    const Tensor* dkeys = call_.wanted_output(kDKeys);
    stream_ =
        dkeys && WorthStreaming(*dkeys) &&
        (reinterpret_cast<uintptr_t>(dkeys->data) | problem_.channels * sizeof(S)) % kCacheLine ==
            0;
    operands_.SelectChannels(channels_);
    for (int64_t batch = tasks_.chunks[chunk].begin; batch < tasks_.chunks[chunk].end; ++batch) {
      operands_.SelectQueries(batch, {0, problem_.queries});
      std::fill_n(dquery_, problem_.queries * operands_.width(), T{0});
      for (int64_t key = 0; key < problem_.keys; key += kGroup) {
        const int64_t keys = Min(kGroup, problem_.keys - key);
        LoadUpstream(batch, key, keys);
        S* rows = dkeys ? Row(*dkeys, batch * problem_.keys + key) : nullptr;
        operands_.WithKeys(key, [&](const auto route) { Differentiate(route, rows, keys); });
      }
      FinishQueries(batch);
    }
    FinishStreaming();
  }

 private:
  S* Row(const Tensor& tensor, int64_t row) const {
    return tensor.as<S>() + row * problem_.channels + channels_.begin;
  }

  // Keys that only pad the group get a zero.
  void LoadUpstream(int64_t batch, int64_t key, int64_t keys) {
    const S* from = call_.input(kUpstream).as<S>() + batch * problem_.queries * problem_.keys + key;
    for (int64_t i = 0; i < problem_.queries; ++i, from += problem_.keys) {
      for (int j = 0; j < kGroup; j += kLanes<T>) {
        Store(upstream_ + i * kGroup + j, Load(from + j, keys - j));
      }
    }
  }

  template <class Route>
  TF_FUSED_INLINE void Differentiate(const Route& route, S* dkeys, int64_t keys) const {
    const int64_t queries = problem_.queries;
    const int64_t row_stride = problem_.channels;
    ForEachVector<T>(channels_.size(), [&](int64_t c, int64_t count) TF_FUSED_LAMBDA {
      V key[kGroup], dkey[kGroup] = {}, dweight = {};
      TF_FUSED_UNROLL
      for (int j = 0; j < kGroup; ++j) key[j] = route.Key(j, c, count);
      const T* prepared = route.queries + operands_.IndexOf(0, c);
      T* dqueries = dquery_ + operands_.IndexOf(0, c);
      const T* upstreams = upstream_;
      for (int64_t i = 0; i < queries; ++i) {
        route.Prefetch(i, c);
        const V a = Load(prepared + i * kLanes<T>);
        V dquery = Load(dqueries + i * kLanes<T>);
        TF_FUSED_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          const V upstream = Splat(upstreams[i * kGroup + j]);
          const V tanh = route.Activate(a, key[j]);
          const V slope = Fma(-tanh, tanh, Splat(T{1}));
          dweight = Fma(upstream, tanh, dweight);
          dquery = Fma(upstream, slope, dquery);
          dkey[j] = Fma(upstream, slope, dkey[j]);
        }
        Store(dqueries + i * kLanes<T>, dquery);
      }
      Store(dweight_ + c, Load(dweight_ + c) + dweight);
      const V weight = operands_.Weight(c);
      TF_FUSED_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        if (!dkeys || j >= keys) break;
        S* to = dkeys + j * row_stride + c;
        stream_ ? StreamBits(to, Narrow<S>(dkey[j] * weight)) : Store(to, dkey[j] * weight, count);
      }
    });
  }

  void FinishQueries(int64_t batch) {
    const Tensor* dquery = call_.wanted_output(kDQuery);
    for (int64_t c = 0; c < channels_.size(); c += kLanes<T>) {
      V dbias = {};
      for (int64_t i = 0; i < problem_.queries; ++i) {
        const V gradient = Load(dquery_ + operands_.IndexOf(i, c)) * operands_.Weight(c);
        dbias += gradient;
        if (!dquery) continue;
        Store(Row(*dquery, batch * problem_.queries + i) + c, gradient, channels_.size() - c);
      }
      Store(dbias_ + c, Load(dbias_ + c) + dbias);
    }
  }

  const Call& call_;
  const Problem& problem_;
  const BackwardTasks<T>& tasks_;
  Operands<S> operands_;
  T *dquery_, *upstream_;
  T *dweight_ = nullptr, *dbias_ = nullptr;
  Range channels_ = {};
  bool stream_ = false;
};

}  // namespace

Status RunAdditiveScores(const Call& call, Context& context) {
  const Problem problem(call);
  const ForwardTasks tasks(problem);
  WithStorageType(call.input(kQuery).dtype, [&](auto tag) {
    context.ParallelForWithScratch(
        tasks.count(), context.WorkersFor(Cycles(problem)), [&](Arena& arena) {
          return ForwardWorker<TF_FUSED_TYPE_OF(tag)>(call, problem, tasks, arena);
        });
  });
  return {};
}

Status RunAdditiveScoresGrad(const Call& call, Context& context) {
  const Problem problem(call);
  WithStorageType(call.input(kQuery).dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const BackwardTasks<ComputeType<S>> tasks(problem, context.arena);
    const int64_t chunks = tasks.chunks.count();
    context.ParallelForWithScratch(
        chunks * tasks.slices.count(), context.WorkersFor(2 * Cycles(problem)),
        [&](Arena& arena) { return BackwardWorker<S>(call, problem, tasks, arena); });
    if (const Tensor* dweight = call.wanted_output(kDWeight)) {
      SumCopies(tasks.dweights, chunks, tasks.stride(), *dweight, context);
    }
    if (const Tensor* dbias = call.wanted_output(kDBias)) {
      SumCopies(tasks.dbiases, chunks, tasks.stride(), *dbias, context);
    }
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
