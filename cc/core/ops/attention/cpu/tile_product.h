// Attention's matrix product. Its sums are short, so it differs from the matrix engine's
// microkernel in two ways: it adds the logit terms while the sums are in registers, and it
// multiplies a whole strip in one call.
#pragma once

#include "cc/core/ops/attention/cpu/lookahead.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// The scale and the biases that turn a tile's products into logits:
//
//   logit[row][key] = scale * product + (of_keys[key], plus each of `of_rows` in turn)
//
// The product is added last, so that biases which cancel do not round it away. Rows and keys are
// counted within the tile.
template <class T>
struct Addends {
  // A bias that differs from row to row. Its values for a row begin at starts[row].
  struct OfRows {
    const T** starts;
    // How many elements ahead of each read to prefetch.
    int64_t ahead;
  };

  T scale;
  const T* of_keys;
  Span<const OfRows> of_rows;

  // Turns a register tile of products, which starts at (row, column), into logits.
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
    // The usual case of one term has its own code, with no loop between the rows' loads.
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

  // Returns the sum of the biases alone, for the vector at (row, column).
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

// A Math that broadcasts two neighbouring words of the left operand into alternate lanes. It serves
// the doubled features of KeysAsDepth (packed_keys.h).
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

// The operands of the product a[rows, words] * b[words, columns].
template <class Math>
struct Factors {
  Left<typename Math::Word> a;
  Panels<typename Math::Word> b;
  int64_t rows, columns, words;
};

// Run sets c[rows, columns] to a * b, or adds a * b to it. With `addends`, c receives the logits of
// that product. Each sum runs over the depth in order, so its bits do not depend on where it falls
// in a tile.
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
