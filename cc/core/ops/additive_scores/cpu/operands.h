// What both passes of additive scores share on the CPU. Their cost is one tanh(a + b) for each
// query, key and channel, where a is query + bias and b is the key. There are two routes to it:
//
//   direct    Tanh(a + b), which is good for any a and b.
//   factored  1 - 2 / (1 + exp(2a) * exp(2b)). The exponentials leave the inner loop, which halves
//             its time. But they overflow for large arguments, and the difference loses digits
//             for small ones.
//
// Each group of keys takes the factored route if its values and those of the queries allow it.
#pragma once

#include "cc/core/cpu/context.h"
#include "cc/core/cpu/routes.h"
#include "cc/core/cpu/simd/storage.h"
#include "cc/core/cpu/simd/transcendental.h"
#include "cc/core/ops/additive_scores/additive_scores.h"

namespace tf_fused::cpu::TF_FUSED_ISA::additive {

using namespace additive_scores;

// The number of keys in a group. They share each load of a query, and their four independent sums
// hide the latency of a multiply-add.
inline constexpr int kGroup = 4;
// With fewer queries, the keys' exponentials cost more than the factored route saves.
inline constexpr int kMinFactoredQueries = 3;
inline constexpr float kMaxFactoredArgument = 16;
// The factored route errs by a fixed amount on each term (2e-7 in float32), so it needs terms that
// are not small. The mean of min(|a|, 1) over a query's channels, weighted by |weight|, must be
// over this. The error is then a few roundings of a score.
inline constexpr float kMinFactoredMean = 0.25f;

// The operands of tanh for some queries, one group of keys, and a slice of the channels.
template <class S>
class Operands {
 public:
  using T = ComputeType<S>;
  using V = Vec<T>;

  // `queries_innermost` lays the selected queries out channel by channel, and not query by query,
  // to suit the caller's inner loop.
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

  // Calls use(route) with the Direct or the Factored route for the kGroup keys from `first` on. A
  // group that runs past the last key repeats that key.
  template <class Use>
  TF_FUSED_INLINE void WithKeys(int64_t first, const Use& use) const {
    Direct direct = {{}, kGroup * problem_.channels, arguments_};
    for (int j = 0; j < kGroup; ++j) {
      direct.keys[j] = Row(kKeys, batch_ * problem_.keys + Min(first + j, problem_.keys - 1));
    }
    if (may_factor_ && PrepareKeys(direct)) {
      Report(Route::kFactoredTanh);
      use(Factored{direct, query_exps_, key_exps_});
    } else {
      Report(Route::kDirectTanh);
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
    // Each query prefetches one key of the next group, which spreads those loads out over time.
    TF_FUSED_INLINE void Prefetch(int64_t query, int64_t channel) const {
      __builtin_prefetch(direct.keys[query & (kGroup - 1)] + direct.next_group + channel, 0, 2);
    }
  };

  TF_FUSED_INLINE static V ExpOfTwice(V x) { return Exp2<kPrecision>(x * (2 * kLog2E<T>)); }

  const S* Row(int input, int64_t row) const {
    return call_.input(input).as<S>() + row * problem_.channels + channels_.begin;
  }

  // Stores exp(2b) for a group of keys, and returns whether they are small enough to be factored.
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

// An estimate of the cycles of a forward pass, from which the number of threads is chosen.
inline double Cycles(const Problem& p) {
  return static_cast<double>(p.batches) * p.queries * p.keys * (1 + p.channels / kLanes<float>)*8;
}

// Work is cut into about this many tasks, whatever the thread count.
inline constexpr int64_t kTasks = 64;

}  // namespace tf_fused::cpu::TF_FUSED_ISA::additive
