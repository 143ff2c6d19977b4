// The register-tiled product of attention. It differs from the matrix engine's in what short sums
// need: the logit terms are added from registers, and a whole strip costs one call.
#pragma once

#include "cc/core/ops/attention/cpu/lookahead.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// logit[row][key] = scale * product + (of_keys[key], plus each of `of_rows` in turn). The product
// comes last, so that biases which cancel do not round it away. Rows and keys are counted within a
// tile.
template <class T>
struct Addends {
  struct OfRows {
    const T** starts;
    // How far beyond each row to prefetch.
    int64_t ahead;
  };

  T scale;
  const T* of_keys;
  Span<const OfRows> of_rows;

  template <int kRows, int kVectors>
  TF_FUSED_INLINE void AddTo(Vec<T> (&sums)[kRows][kVectors], int64_t row, int64_t column) const {
    if (of_rows.empty()) {
      TF_FUSED_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> of_key = Load(of_keys + column + v * kLanes<T>);
        TF_FUSED_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] = Fma(sums[r][v], Splat(scale), of_key);
      }
      return;
    }
    // With one term, as is usual, no loop stands between the rows' loads.
    of_rows.size() == 1 ? AddWithRows<false>(sums, row, column)
                        : AddWithRows<true>(sums, row, column);
  }

  template <bool kHasMore, int kRows, int kVectors>
  TF_FUSED_INLINE void AddWithRows(Vec<T> (&sums)[kRows][kVectors], int64_t row,
                                   int64_t column) const {
    const OfRows first = of_rows[0];
    TF_FUSED_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Vec<T> biases[kVectors];
      TF_FUSED_UNROLL
      for (int v = 0; v < kVectors; ++v) biases[v] = Load(of_keys + column + v * kLanes<T>);
      Add(first, row + r, column, biases);
      for (int i = 1; kHasMore && i < of_rows.size(); ++i) Add(of_rows[i], row + r, column, biases);
      TF_FUSED_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Fma(sums[r][v], Splat(scale), biases[v]);
    }
  }

  // A vector of the biases alone.
  TF_FUSED_INLINE Vec<T> SumAt(int64_t row, int64_t column) const {
    Vec<T> sum[] = {Load(of_keys + column)};
    for (const OfRows& term : of_rows) Add(term, row, column, sum);
    return sum[0];
  }

  template <int kVectors>
  TF_FUSED_INLINE static void Add(const OfRows& term, int64_t row, int64_t column,
                                  Vec<T> (&sums)[kVectors]) {
    const T* from = term.starts[row] + column;
    TF_FUSED_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * kVectorBytes % kCacheLine == 0) PrefetchIntoL1(from + v * kLanes<T>, term.ahead);
      sums[v] += Load(from + v * kLanes<T>);
    }
  }
};

// Each step takes two neighbouring words of the left operand, into alternate lanes.
template <class Math>
struct TwoWordsAtOnce : Math {
  using Word = typename Math::Word;

  TF_FUSED_INLINE static Vec<Word> Broadcast(const Word* words) {
    if constexpr (sizeof(Word) == 4) {
      return BitCast<Vec<Word>>(Splat(LoadBits<uint64_t>(words)));
    } else {
      return Shuffle<Zip<kLanes<Word>, 0>>(Splat(words[0]), Splat(words[1]));
    }
  }
};

// Those of a product a[rows, words] * b[words, columns].
template <class Math>
struct Factors {
  Left<typename Math::Word> a;
  Panels<typename Math::Word> b;
  int64_t rows, columns, words;
};

// c[rows, columns] = or += a * b; with `addends`, c = the logits of that product. Each sum runs
// over the depth in order, so its bits do not depend on where it falls in a tile.
template <class Math>
struct TileProduct {
  Left<typename Math::Word> a;
  Panels<typename Math::Word> b;
  Matrix<typename Math::Sum> c;
  int64_t rows, columns, words;
  Into into;
  const Addends<typename Math::Sum>* addends = nullptr;

  void Run(Lookahead& lookahead) const;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
