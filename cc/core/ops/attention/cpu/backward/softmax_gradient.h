// The gradient of the softmax, from the statistics that the forward pass saved. For each row:
//
//   weights = exp(logits - largest) / total
//   mean    = sum(weights * dweights)
//   dlogits = weights * (dweights - mean + dlogsumexp)
//
// Without a sink or a dlogsumexp, a row's dlogits must sum to zero. Any error in that sum is
// multiplied by what the row's keys have in common, which in a trained model is large. So the mean
// must match the very weights and dweights that it is used with, and is best summed from them.
//
// A negative weight is one that dropout has marked (../dropped_weights.h). Its sign is ignored
// here.
#pragma once

#include <cmath>

#include "cc/core/ops/attention/cpu/softmax.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class T, Precision kPrecision>
class SoftmaxGradient {
 public:
  // The sums of weights * dweights and of the weights, over some of a row's keys. Dividing the
  // first by the second cancels any error that all the weights share.
  struct MeanSums {
    T weighted_dweights;
    T weights;
  };

  SoftmaxGradient(const Call& call, const Rows& rows, Arena& arena)
      : call_(call),
        rows_(rows),
        states_(arena.Take<State>(rows.capacity())),
        means_(arena.Take<MeanSums>(rows.capacity())),
        sink_weights_(arena.Take<T>(rows.capacity())) {}

  // Loads the saved statistics of the current band, and calls sees_nothing(row) for each row whose
  // total is zero.
  template <class Visit>
  void SelectRows(const Visit& sees_nothing) const {
    const auto* const statistics = call_.input(kSavedStatistics).template as<Statistics<T>>();
    const int64_t count = rows_.count();
    for (int64_t row = 0; row < count; ++row) {
      const Statistics<T> saved = statistics[rows_[row].token];
      states_[row] = {saved.largest, 1 / saved.total};
      if (saved.total == 0) sees_nothing(row);
    }
    std::fill_n(means_, count, MeanSums{});
    std::fill_n(sink_weights_, count, 0);
    for (int64_t row = 0; rows_.problem().sinks.tensor && row < count; ++row) {
      sink_weights_[row] =
          WeightOf(SinkOf<T>(rows_.problem(), rows_[row].head), statistics[rows_[row].token]);
    }
  }

  // Turns logits into weights. The caller must zero the weights of hidden keys.
  [[gnu::noinline]] void Weigh(const Tile& tile, Matrix<T> logits) const {
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      T* const line = logits.row(row - tile.rows.begin);
      const State state = states_[row];
      ForEachChunk<T>(tile.keys.size(), [&](int64_t i, auto& x) TF_FUSED_LAMBDA {
        LoadChunk(line + i, x);
        TF_FUSED_UNROLL
        for (Vec<T>& each : x) each = state.WeightsOf(each);
        StoreChunk(line + i, x);
      });
    }
  }

  // Adds a tile's share to its rows' MeanSums.
  [[gnu::noinline]] void AddToMeans(const Tile& tile, Matrix<T> weights, Matrix<T> dweights) const {
    const auto add = [](Vec<T> a, Vec<T> b) TF_FUSED_LAMBDA { return a + b; };
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      const T pivot = states_[tile.rows.begin + line].pivot;
      Vec<T> weighted = {}, total = {};
      ForEachChunk<T>(tile.keys.size(), [&](int64_t i, auto& x) TF_FUSED_LAMBDA {
        LoadChunk(weights.row(line) + i, x);
        TF_FUSED_UNROLL
        for (Vec<T>& each : x) each = Abs(each);
        total += Fold(x, add);
        const T* dweight = dweights.row(line) + i - kLanes<T>;
        TF_FUSED_UNROLL
        for (Vec<T>& each : x) each *= Load(dweight += kLanes<T>) - pivot;
        weighted += Fold(x, add);
      });
      AddToMean(tile.rows.begin + line, {SumOfLanes(weighted), SumOfLanes(total)});
    }
  }
  void AddToMean(int64_t row, MeanSums more) const {
    means_[row].weighted_dweights += more.weighted_dweights;
    means_[row].weights += more.weights;
  }
  MeanSums SumsOf(int64_t row) const { return means_[row]; }
  T MeanOf(int64_t row) const { return states_[row].pivot + MeanBeyondPivot(row); }

  // Takes each mean as sum(upstream * output), which equals it except for the output's rounding.
  [[gnu::noinline]] void TakeMeansFromOutput() const {
    ForEachDot([&](int64_t row, T dot) { means_[row] = {dot, 1 - sink_weights_[row]}; });
  }

  // Takes sum(upstream * output) as each row's pivot (see State), before the means are summed from
  // the weights. It does nothing for a half type, whose own rounding would hide the gain.
  [[gnu::noinline]] void TakePivotsFromOutput() const {
    if (SizeOf(call_.input(kSavedOutput).dtype) != sizeof(T)) return;
    ForEachDot([&](int64_t row, T dot) { states_[row].pivot = std::isfinite(dot) ? dot : 0; });
  }

  // Completes the means for Differentiate. Call it once every key has been added to them.
  void FinishMeans() const {
    const Tensor* dlogsumexp = call_.optional_input(kDLogSumExp);
    for (int64_t row = 0, count = rows_.count(); row < count; ++row) {
      states_[row].rest =
          MeanBeyondPivot(row) - (dlogsumexp ? dlogsumexp->as<T>()[rows_[row].token] : 0);
    }
  }

  // Turns dweights into dlogits. With `kWeighs` it first does what Weigh does. With `sums` it also
  // adds each line of dlogits to sums[line]. Doing all this in one loop hides the loads and stores
  // behind exp.
  template <bool kWeighs>
  [[gnu::noinline]] void Differentiate(const Tile tile, const Matrix<T> weights,
                                       const Matrix<T> dweights, T* const* sums) const {
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      const State state = states_[tile.rows.begin + line];
      T *const weight = weights.row(line), *const dweight = dweights.row(line);
      T* const sum = sums ? sums[line] : nullptr;
      const T* const later_sum = sums ? sums[Min(line + 2, tile.rows.size() - 1)] : nullptr;
      ForEachVector<T>(tile.keys.size(), [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
        Vec<T> x = Load(weight + i);
        if constexpr (kWeighs) Store(weight + i, x = state.WeightsOf(x));
        const Vec<T> dlogits =
            (Load(dweight + i) - state.pivot - state.rest) * (kWeighs ? x : Abs(x));
        Store(dweight + i, dlogits);
        if (!sum) return;
        __builtin_prefetch(later_sum + i);
        Store(sum + i, Load(sum + i, count) + dlogits, count);
      });
    }
  }

 private:
  struct State {
    T largest;
    T inverse_total;
    // An estimate of the mean, or 0. It is subtracted from the dweights first, so that the rest of
    // the mean is small and has a small rounding error.
    T pivot;
    // The mean, minus the pivot and minus dlogsumexp.
    T rest;

    TF_FUSED_INLINE Vec<T> WeightsOf(Vec<T> logits) const {
      return Exp<kPrecision>(logits - largest) * inverse_total;
    }
  };

  T MeanBeyondPivot(int64_t row) const {
    return (means_[row].weighted_dweights - sink_weights_[row] * states_[row].pivot) /
           (means_[row].weights + sink_weights_[row]);
  }

  // Calls use(row, sum(output * upstream)) for each row. It reduces a vector's worth of rows at
  // once.
  template <class Use>
  TF_FUSED_INLINE void ForEachDot(const Use& use) const {
    constexpr int kCount = kLanes<T>;
    const T* const output = call_.input(kSavedOutput).template as<T>();
    const T* const upstream = call_.input(kUpstream).template as<T>();
    const int64_t size = rows_.problem().value_size, rows = rows_.count();
    for (int64_t first = 0; first < rows; first += kCount) {
      const Rows::Row* const table = &rows_[first];
      const int64_t last = Min(kCount, rows - first) - 1;
      Vec<T> lanes[kCount] = {};
      ForEachVector<T>(size, [&](int64_t feature, int64_t count) TF_FUSED_LAMBDA {
        TF_FUSED_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const int64_t at = table[Min(i, last)].token * size + feature;
          lanes[i] = Fma(Load(output + at, count), Load(upstream + at, count), lanes[i]);
        }
      });
      const Vec<T> dots = SumEach<kCount>(lanes);
      for (int i = 0; i <= last; ++i) use(first + i, dots[i]);
    }
  }

  const Call& call_;
  const Rows& rows_;
  State* states_;
  MeanSums* means_;
  T* sink_weights_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
