// Computes the two products of decoding, one patch of rows and keys at a time.
#include "cc/core/ops/attention/cpu/decoding_products.h"
#include "cc/core/ops/attention/cpu/finite.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {
namespace {

// How many vectors of sums each product keeps in registers. Eight hide the latency of two
// multipliers.
constexpr int kSums = 8;
// How many keys are read side by side. Each is one stream for the hardware prefetchers.
constexpr int kKeysAtOnce = 8;

// Some rows of one key head, against a few consecutive keys of the cache.
template <class S>
struct Patch {
  Range rows;
  Range keys;  // Counted within the tile.
  const S* first;
  int64_t stride;

  // An index past the last row or key gives that last one again.
  int64_t Row(int i) const { return Min(rows.begin + i, rows.end - 1); }
  const S* Key(int64_t j) const { return first + Min(j, keys.size() - 1) * stride; }
};

// Calls visit(patch, most_rows) for each patch of a tile, in the order in which they lie in
// `cache`. `most_rows` is a compile-time bound on the patch's rows.
template <class T, class Visit>
void ForEachPatch(const Rows& rows, const Tile& tile, const Tensor& cache, const Visit& visit) {
  const Problem& p = rows.problem();
  const int64_t size = cache.shape.dim(-1), per_head = RowsOf(p);
  WithOperandType<PlainMath<T>>(cache.dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const auto walk = [&](auto most_rows) {
      for (int64_t key = 0; key < tile.keys.size(); key += kKeysAtOnce) {
        const Range keys = {key, Min(key + kKeysAtOnce, tile.keys.size())};
        const S* first = cache.as<S>() + rows.band().KeyToken(p, tile.keys.begin + key) * size;
        for (int64_t start = 0; start < rows.count(); start += per_head, first += size) {
          for (int64_t row = start; row < start + per_head; row += most_rows) {
            visit(
                Patch<S>{
                    {row, Min(row + most_rows, start + per_head)}, keys, first, p.key_heads * size},
                most_rows);
          }
        }
      }
    };
    per_head == 1   ? walk(std::integral_constant<int, 1>())
    : per_head == 2 ? walk(std::integral_constant<int, 2>())
                    : walk(std::integral_constant<int, 4>());
  });
}

// Prefetches the same features of the key that comes kKeysAtOnce later.
template <class S>
TF_FUSED_INLINE void PrefetchNextPatch(const S* at, int64_t stride) {
  PrefetchIntoL2(at, kKeysAtOnce * stride);
}

// Stores the dot product of each of a patch's rows with each of its keys in `products`.
template <int kRows, class S, class T>
TF_FUSED_INLINE void Dots(const Patch<S> patch, Matrix<T> queries, int64_t size,
                          Matrix<T> products) {
  constexpr int kKeys = kSums / kRows;
  for (int64_t key = 0; key < patch.keys.size(); key += kKeys) {
    const S* keys[kKeys];
    const T* rows[kRows];
    TF_FUSED_UNROLL
    for (int j = 0; j < kKeys; ++j) keys[j] = patch.Key(key + j);
    TF_FUSED_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = queries.row(patch.Row(r));
    Vec<T> sums[kSums] = {};
    const auto add = [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
      Vec<T> query[kRows];
      TF_FUSED_UNROLL
      for (int r = 0; r < kRows; ++r) query[r] = Load(rows[r] + i);
      TF_FUSED_UNROLL
      for (int j = 0; j < kKeys; ++j) {
        Vec<T> x = Load(keys[j] + i, count);
        KeepInRegister(x);
        TF_FUSED_UNROLL
        for (int r = 0; r < kRows; ++r)
          sums[r * kKeys + j] = Accumulate(query[r], x, sums[r * kKeys + j]);
      }
    };
    const auto prefetch = [&](int64_t i) TF_FUSED_LAMBDA {
      TF_FUSED_UNROLL
      for (const S* each : keys) PrefetchNextPatch(each + i, patch.stride);
    };
    constexpr int kPerLine = kCacheLine / sizeof(S);
    int64_t i = 0;
    for (; i + kPerLine <= size; i += kPerLine) {
      prefetch(i);
      TF_FUSED_UNROLL
      for (int at = 0; at < kPerLine; at += kLanes<T>) add(i + at, kLanes<T>);
    }
    for (; i < size; i += kLanes<T>) prefetch(i), add(i, size - i);
    constexpr int kAtOnce = std::min(kSums, kLanes<T>);
    T dots[kSums + kLanes<T>];
    TF_FUSED_UNROLL
    for (int i = 0; i < kSums; i += kAtOnce) Store(dots + i, SumEach<kAtOnce>(sums + i));
    TF_FUSED_UNROLL
    for (int r = 0; r < kRows; ++r) {
      std::memcpy(products.row(patch.Row(r)) + patch.keys.begin + key, dots + r * kKeys,
                  sizeof(T) * kKeys);
    }
  }
}

// Adds a patch's weighted values to kVectors vectors of each row's sums, from feature i on.
// read(pointer) must load one vector of a value.
template <int kRows, int kVectors, class S, class T, class Read>
TF_FUSED_INLINE void AddStretch(const Patch<S>& patch, const T (&weights)[kRows][kKeysAtOnce],
                                int64_t i, Matrix<T> sums, const Read& read) {
  Vec<T> added[kRows][kVectors] = {};
  const S* value = patch.first + i;
  for (int64_t key = 0; key < patch.keys.size(); ++key, value += patch.stride) {
    TF_FUSED_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes<T> * sizeof(S) % kCacheLine == 0)
        PrefetchNextPatch(value + v * kLanes<T>, patch.stride);
      Vec<T> x = read(value + v * kLanes<T>);
      KeepInRegister(x);
      TF_FUSED_UNROLL
      for (int r = 0; r < kRows; ++r)
        added[r][v] = Accumulate(Splat(weights[r][key]), x, added[r][v]);
    }
  }
  TF_FUSED_UNROLL
  for (int r = 0; r < kRows; ++r) {
    T* const to = sums.row(patch.Row(r)) + i;
    TF_FUSED_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (r < patch.rows.size()) Store(to + v * kLanes<T>, Load(to + v * kLanes<T>) + added[r][v]);
    }
  }
}

// Adds a patch's weighted values to its rows' sums.
template <int kRows, class S, class T>
TF_FUSED_INLINE void AddScaledValues(const Patch<S> patch, Matrix<T> all_weights, int64_t size,
                                     T finite_factor, Matrix<T> sums) {
  constexpr int kVectors = kSums / kRows;
  // The weights are copied side by side, so that the loops need no pointer for each row.
  T weights[kRows][kKeysAtOnce];
  TF_FUSED_UNROLL
  for (int r = 0; r < kRows; ++r) {
    std::memcpy(weights[r], all_weights.row(patch.Row(r)) + patch.keys.begin, sizeof weights[r]);
  }
  int64_t i = 0;
  for (; !finite_factor && i + kVectors * kLanes<T> <= size; i += kVectors * kLanes<T>) {
    AddStretch<kRows, kVectors>(patch, weights, i, sums,
                                [](const S* from) TF_FUSED_LAMBDA { return Load(from); });
  }
  for (; i < size; i += kLanes<T>) {
    AddStretch<kRows, 1>(patch, weights, i, sums, [&](const S* from) TF_FUSED_LAMBDA {
      const Vec<T> x = Load(from, size - i);
      return finite_factor ? FinitePart(x) * finite_factor : x;
    });
  }
}

}  // namespace

template <class T>
void DecodingProducts<T>::SelectRows() const {
  PackRows<PlainMath<T>>(rows_.In(call_.input(kQuery)), queries_);
}

template <class T>
void DecodingProducts<T>::ComputeLogits(const Tile& tile, const Addends<T>& addends,
                                        Matrix<T> logits, Lookahead&) const {
  Report(Route::kDecoding);
  ForEachPatch<T>(rows_, tile, call_.input(kKey), [&](auto patch, auto most_rows) {
    Dots<most_rows>(patch, queries_, rows_.problem().key_size, logits);
  });
  for (int64_t row = 0; row < tile.rows.size(); ++row) {
    for (int64_t i = 0; i < tile.keys.size(); i += kLanes<T>) {
      Vec<T> x[1][1] = {{Load(logits.row(row) + i)}};
      addends.AddTo(x, row, i);
      Store(logits.row(row) + i, x[0][0]);
    }
  }
}

template <class T>
void DecodingProducts<T>::AddValues(const Tile& tile, Matrix<T> weights, Matrix<T> sums,
                                    Lookahead&) const {
  ForEachPatch<T>(rows_, tile, call_.input(kValue), [&](auto patch, auto most_rows) {
    AddScaledValues<most_rows>(patch, weights, rows_.problem().value_size, finite_factor_, sums);
  });
}

template class DecodingProducts<float>;
#if !defined(TF_FUSED_EXTENDS)
template class DecodingProducts<double>;
#endif

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
