// The softmax of the forward pass, which takes the keys a block at a time. A row's state is its
// largest logit and its total, which is the sum of exp(logit - largest). They are kept apart,
// because in a log-sum-exp a huge logit would round the total away. The largest logit is subtracted
// before exp changes to base 2, so even a huge bias costs no accuracy.
#pragma once

#include "cc/core/ops/attention/cpu/rows.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// A row's state, as the op outputs it. Both numbers are zero for a row that sees no key.
template <class T>
struct Statistics {
  T largest;
  T total;
};

// Returns a head's sink, or -inf if there is none. A sink is an extra logit in each of the head's
// rows, and has no value.
template <class T>
T SinkOf(const Problem& problem, int64_t head) {
  const Tensor* sinks = problem.sinks.tensor;
  T sink = -kInfinity<T>;
  if (!sinks) return sink;
  WithStorageTypeOf<T>(sinks->dtype, [&](auto tag) {
    sink = LoadScalar<T>(sinks->as<TF_FUSED_TYPE_OF(tag)>() + head);
  });
  return sink;
}

template <class T>
T WeightOf(T logit, Statistics<T> row) {
  return logit == -kInfinity<T> ? 0 : Exp(Splat(logit - row.largest))[0] / row.total;
}

// Calls step(position, vectors) along `size` elements. `vectors` is an uninitialised array of four
// vectors, or of one near the end, for `step` to load from that position. Working on four at a time
// hides their latency.
template <class T, class Step>
TF_FUSED_INLINE void ForEachChunk(int64_t size, const Step& step) {
  constexpr int kChunk = 4;
  int64_t i = 0;
  for (; i + (kChunk - 1) * kLanes<T> < size; i += kChunk * kLanes<T>) {
    Vec<T> chunk[kChunk];
    step(i, chunk);
  }
  for (; i < size; i += kLanes<T>) {
    Vec<T> one[1];
    step(i, one);
  }
}

// Combines the vectors of one of ForEachChunk's arrays into one.
template <class V, int kCount, class Combine>
TF_FUSED_INLINE V Fold(const V (&x)[kCount], Combine combine) {
  if constexpr (kCount == 1) return x[0];
  if constexpr (kCount == 4) return combine(combine(x[0], x[1]), combine(x[2], x[3]));
}

template <class T, int kCount>
TF_FUSED_INLINE void LoadChunk(const T* from, Vec<T> (&x)[kCount]) {
  TF_FUSED_UNROLL
  for (int v = 0; v < kCount; ++v) x[v] = Load(from + v * kLanes<T>);
}
template <class T, int kCount>
TF_FUSED_INLINE void StoreChunk(T* to, const Vec<T> (&x)[kCount]) {
  TF_FUSED_UNROLL
  for (int v = 0; v < kCount; ++v) Store(to + v * kLanes<T>, x[v]);
}

// Replaces `size` logits by exp(logit - largest), and returns a vector whose lanes add up to their
// sum.
template <Precision kPrecision, class T>
TF_FUSED_INLINE Vec<T> Exponentiate(T* line, int64_t size, T largest) {
  Vec<T> total = {};
  ForEachChunk<T>(size, [&](int64_t i, auto& x) TF_FUSED_LAMBDA {
    LoadChunk(line + i, x);
    TF_FUSED_UNROLL
    for (Vec<T>& each : x) each = Exp<kPrecision>(each - largest);
    StoreChunk(line + i, x);
    total += Fold(x, [](Vec<T> a, Vec<T> b) TF_FUSED_LAMBDA { return a + b; });
  });
  return total;
}

// The states of a band's rows over the keys so far, with each row's sums of exp(logit - largest) *
// value. Reductions across lanes are slow, so they are done for a vector's worth of rows at once.
template <class T, Precision kPrecision>
class RunningSoftmax {
 public:
  RunningSoftmax(int64_t rows, int64_t columns, Arena& arena)
      : columns_(columns),
        largest_(arena.Take<T>(rows + kCount)),
        total_(arena.Take<T>(rows + kCount)),
        sums_(TakeMatrix<T>(arena, rows, columns)) {}

  // Clears the states. The caller must clear the sums.
  void Reset(int64_t rows) const {
    for (int64_t row = 0; row < rows; row += kCount) {
      Store(largest_ + row, Splat(-kInfinity<T>));
      Store(total_ + row, Vec<T>{});
    }
  }

  // Makes each row's sink its first logit, if there are sinks. Call it after Reset.
  void StartFromSinks(const Rows& rows) const {
    for (int64_t row = 0; rows.problem().sinks.tensor && row < rows.count(); ++row) {
      largest_[row] = SinkOf<T>(rows.problem(), rows[row].head);
      total_[row] = largest_[row] != -kInfinity<T>;
    }
  }

  // Takes a tile into the states, and rescales the sums to the new largest logits. It replaces the
  // tile's logits by their weights, which are not yet divided by the totals.
  void Absorb(const Tile& tile, Matrix<T> logits) const {
    for (int64_t row = tile.rows.begin; row < tile.rows.end; row += kCount) {
      Absorb({row, Min(row + kCount, tile.rows.end)}, logits.From(row - tile.rows.begin),
             tile.keys.size());
    }
  }

  // Like Absorb, for a transposed tile, which has a line for each key. `most` holds each row's
  // largest logit in the tile. It rescales the caller's `sums`, which have a line for each of
  // `features`.
  [[gnu::noinline]] void AbsorbTransposed(const Tile tile, const T* most, const Matrix<T> logits,
                                          const Matrix<T> sums, const int64_t features) const {
    for (int64_t i = 0; i < tile.rows.size(); i += kCount) {
      T *const largest = largest_ + tile.rows.begin + i, *const total =
                                                             total_ + tile.rows.begin + i;
      const Vec<T> old = Load(largest), now = Larger(Load(most + i), old);
      Store(largest, now);
      const Vec<T> shifts = ShiftsFor(now), factors = Exp(old - shifts);
      const auto weigh = [&](int64_t line) TF_FUSED_LAMBDA {
        const Vec<T> weights = Exp<kPrecision>(Load(logits.row(line) + i) - shifts);
        Store(logits.row(line) + i, weights);
        return weights;
      };
      Vec<T> more = {};
      int64_t line = 0;
      for (; line + 4 <= tile.keys.size(); line += 4)
        more += (weigh(line) + weigh(line + 1)) + (weigh(line + 2) + weigh(line + 3));
      for (; line < tile.keys.size(); ++line) more += weigh(line);
      Store(total, Fma(Load(total), factors, more));
      for (int64_t feature = 0; feature < features; ++feature)
        Store(sums.row(feature) + i, Load(sums.row(feature) + i) * factors);
    }
  }

  Matrix<T> sums() const { return sums_; }
  Vec<T> TotalsFrom(int64_t row) const { return Load(total_ + row); }

  // Writes factor * sums / total to some rows of `output`, and returns whether the sums were
  // finite.
  bool Write(const Rows& rows, Range range, T factor, void* output, DType dtype) const {
    const auto factor_of = [factor, totals = total_, sums = sums_](int64_t row) TF_FUSED_LAMBDA {
      if (totals[row] != 0) return factor / totals[row];
      Zero(sums.From(row), 1);
      return T{0};
    };
    return rows.Write(range, sums_, factor_of, output, dtype, rows.problem().value_size);
  }
  Statistics<T> StatisticsOf(int64_t row) const {
    return {total_[row] == 0 ? 0 : largest_[row], total_[row]};
  }

 private:
  static constexpr int kCount = kLanes<T>;

  // Returns what to subtract from the logits: the largest one, or 0 if that is still -inf, which
  // would give NaN.
  TF_FUSED_INLINE static Vec<T> ShiftsFor(Vec<T> largest) {
    return largest == -kInfinity<T> ? 0 : largest;
  }

  [[gnu::noinline]] void Absorb(const Range rows, const Matrix<T> logits,
                                const int64_t size) const {
    const auto larger = [](Vec<T> a, Vec<T> b) TF_FUSED_LAMBDA { return Larger(a, b); };
    Vec<T> lanes[kCount] = {};
    for (int64_t i = 0; i < rows.size(); ++i) {
      Vec<T> largest = Splat(-kInfinity<T>);
      ForEachChunk<T>(size, [&](int64_t at, auto& x) TF_FUSED_LAMBDA {
        LoadChunk(logits.row(i) + at, x);
        largest = Larger(Fold(x, larger), largest);
      });
      lanes[i] = largest;
    }
    const auto is_row = LaneIndices<Vec<T>>() < static_cast<T>(rows.size());
    const Vec<T> old = Load(largest_ + rows.begin);
    const Vec<T> largest = is_row ? Larger(ReduceEach<kCount>(lanes, larger), old) : old;
    Store(largest_ + rows.begin, largest);

    const Vec<T> shifts = ShiftsFor(largest), factors = Exp(old - shifts);
    for (int64_t i = 0; i < rows.size(); ++i) {
      lanes[i] = Exponentiate<kPrecision>(logits.row(i), size, shifts[i]);
      if (old[i] != -kInfinity<T>) Scale(sums_.row(rows.begin + i), factors[i]);
    }
    const Vec<T> total = Load(total_ + rows.begin);
    Store(total_ + rows.begin, is_row ? Fma(total, factors, SumEach<kCount>(lanes)) : total);
  }

  TF_FUSED_INLINE void Scale(T* sums, T factor) const {
    for (int64_t i = 0, size = columns_; i < size; i += kCount)
      Store(sums + i, Load(sums + i) * factor);
  }

  int64_t columns_;
  T *largest_, *total_;
  Matrix<T> sums_;
};

// Merges a row's states over `count` parts of its keys, which lie `stride` apart, and returns its
// state over all keys. It replaces each part's total by that part's share of the whole.
template <class T>
Statistics<T> MergeStates(Statistics<T>* parts, int64_t count, int64_t stride) {
  Statistics<T> whole = {-kInfinity<T>, 0};
  for (int64_t i = 0; i < count * stride; i += stride) {
    if (parts[i].total != 0) whole.largest = std::max(whole.largest, parts[i].largest);
  }
  for (int64_t i = 0; i < count * stride; i += stride) {
    if (parts[i].total == 0) continue;
    parts[i].total *= Exp(Splat(parts[i].largest - whole.largest))[0];
    whole.total += parts[i].total;
  }
  if (whole.total == 0) return {};
  for (int64_t i = 0; i < count * stride; i += stride) parts[i].total /= whole.total;
  return whole;
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
