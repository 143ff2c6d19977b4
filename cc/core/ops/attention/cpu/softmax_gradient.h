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

  SoftmaxGradient(const Rows& rows, Arena& arena)
      : rows_(rows), states_(arena.Take<State>(rows.capacity())) {}

  // Calls sees_nothing(row) for each such row.
  template <class Visit>
  void SelectRows(const Call& call, const Visit& sees_nothing) const {
    const Tensor* dlogsumexp = call.optional_input(kDLogSumExp);
    for (int64_t row = 0; row < rows_.count(); ++row) {
      const int64_t token = rows_[row].token;
      const auto saved = call.input(kSavedStatistics).as<Statistics<T>>()[token];
      states_[row] = {saved.largest,
                      1 / saved.total,
                      WeightOf(SinkOf<T>(rows_.problem(), rows_[row].head), saved),
                      dlogsumexp ? dlogsumexp->as<T>()[token] : 0,
                      0,
                      {0, 0}};
      if (saved.total == 0) sees_nothing(row);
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
    states_[row].mean.weighted_dweights += more.weighted_dweights;
    states_[row].mean.weights += more.weights;
  }
  MeanSums SumsOf(int64_t row) const { return states_[row].mean; }
  T MeanOf(int64_t row) const { return states_[row].pivot + MeanBeyondPivot(row); }

  // The mean is also sum(upstream * output), but for the output's rounding.
  [[gnu::noinline]] void TakeMeansFrom(const Tensor& output, const Tensor& upstream) const {
    for (int64_t row = 0; row < rows_.count(); ++row) {
      AddToMean(row, {Dot(output, upstream, row), 1 - states_[row].sink_weight});
    }
  }

  // For means that are summed from the weights. A half type's own rounding hides the gain.
  [[gnu::noinline]] void TakePivotsFrom(const Tensor& output, const Tensor& upstream) const {
    for (int64_t row = 0; SizeOf(output.dtype) == sizeof(T) && row < rows_.count(); ++row) {
      const T dot = Dot(output, upstream, row);
      states_[row].pivot = std::isfinite(dot) ? dot : 0;
    }
  }

  // Turns dweights into dlogits. With `weighs` it first does what Weigh does, and with `sums` it
  // adds each line to the row that those point to. One pass hides its loads and stores behind exp.
  void Differentiate(const Tile& tile, Matrix<T> weights, Matrix<T> dweights, bool weighs,
                     T* const* sums) const {
    weighs ? Differentiate<true>(tile, weights, dweights, sums)
           : Differentiate<false>(tile, weights, dweights, sums);
  }

 private:
  struct State {
    T largest;
    T inverse_total;
    T sink_weight;
    T dlogsumexp;
    // Taken off the dweights first, so that what is left of their mean is small and rounds finely.
    T pivot;
    MeanSums mean;

    TF_FUSED_INLINE Vec<T> WeightsOf(Vec<T> logits) const {
      return Exp<kPrecision>(logits - largest) * inverse_total;
    }
  };

  template <bool kWeighs>
  [[gnu::noinline]] void Differentiate(const Tile tile, const Matrix<T> weights,
                                       const Matrix<T> dweights, T* const* sums) const {
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      const int64_t row = tile.rows.begin + line;
      const State state = states_[row];
      const T rest = MeanBeyondPivot(row) - state.dlogsumexp;
      T *const weight = weights.row(line), *const dweight = dweights.row(line);
      T* const sum = sums ? sums[line] : nullptr;
      const T* const later_sum = sums ? sums[Min(line + 2, tile.rows.size() - 1)] : nullptr;
      ForEachVector<T>(tile.keys.size(), [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
        Vec<T> x = Load(weight + i);
        if constexpr (kWeighs) Store(weight + i, x = state.WeightsOf(x));
        const Vec<T> dlogits = (Load(dweight + i) - state.pivot - rest) * (kWeighs ? x : Abs(x));
        Store(dweight + i, dlogits);
        if (!sum) return;
        __builtin_prefetch(later_sum + i);
        Store(sum + i, Load(sum + i, count) + dlogits, count);
      });
    }
  }

  T MeanBeyondPivot(int64_t row) const {
    const State& state = states_[row];
    return (state.mean.weighted_dweights - state.sink_weight * state.pivot) /
           (state.mean.weights + state.sink_weight);
  }

  T Dot(const Tensor& output, const Tensor& upstream, int64_t row) const {
    const int64_t size = output.shape.dim(-1);
    const T* a = output.as<T>() + rows_[row].token * size;
    const T* b = upstream.as<T>() + rows_[row].token * size;
    Vec<T> dot = {};
    ForEachVector<T>(size, [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
      dot = Fma(Load(a + i, count), Load(b + i, count), dot);
    });
    return SumOfLanes(dot);
  }

  const Rows& rows_;
  State* states_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
