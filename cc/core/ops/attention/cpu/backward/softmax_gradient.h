// The softmax backward, from the state that the forward pass saved:
//
//   weights = exp(logits - largest) / total
//   dlogits = weights * (dweights - mean + dlogsumexp),  where a row's mean is sum(weights *
//   dweights)
//
// A row's dlogits must sum to zero. What they do not is multiplied by whatever its keys have in
// common, and in a trained model that is much. So the mean has to fit the very weights and dweights
// that it is subtracted from, and is best summed from them. The weights' signs are dropout's marks,
// and are ignored here.
#pragma once

#include <cmath>

#include "cc/core/ops/attention/cpu/softmax.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class T, Precision kPrecision>
class SoftmaxGradient {
 public:
  // Over some of a row's keys. Dividing by the second cancels the weights' common error.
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

  // Calls sees_nothing(row) for each such row.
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

  // Turns logits into weights. Those of hidden keys are left to the caller.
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

  // The mean is also sum(upstream * output), but for the output's rounding.
  [[gnu::noinline]] void TakeMeansFromOutput() const {
    ForEachDot([&](int64_t row, T dot) { means_[row] = {dot, 1 - sink_weights_[row]}; });
  }

  // For means that are summed from the weights. A half type's own rounding hides the gain.
  [[gnu::noinline]] void TakePivotsFromOutput() const {
    if (SizeOf(call_.input(kSavedOutput).dtype) != sizeof(T)) return;
    ForEachDot([&](int64_t row, T dot) { states_[row].pivot = std::isfinite(dot) ? dot : 0; });
  }

  // Once all has been added to them.
  void FinishMeans() const {
    const Tensor* dlogsumexp = call_.optional_input(kDLogSumExp);
    for (int64_t row = 0, count = rows_.count(); row < count; ++row) {
      states_[row].rest =
          MeanBeyondPivot(row) - (dlogsumexp ? dlogsumexp->as<T>()[rows_[row].token] : 0);
    }
  }

  // Turns dweights into dlogits. With `kWeighs` it first does what Weigh does, and with `sums` it
  // adds each line to the row that those point to. One pass hides its loads and stores behind exp.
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
    // Taken off the dweights first, so that what is left of their mean is small and rounds finely.
    T pivot;
    // The rest of the mean, less dlogsumexp.
    T rest;

    TF_FUSED_INLINE Vec<T> WeightsOf(Vec<T> logits) const {
      return Exp<kPrecision>(logits - largest) * inverse_total;
    }
  };

  T MeanBeyondPivot(int64_t row) const {
    return (means_[row].weighted_dweights - sink_weights_[row] * states_[row].pivot) /
           (means_[row].weights + sink_weights_[row]);
  }

  // Calls use(row, sum(output * upstream)). The lanes of a vector's worth of rows are summed at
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
