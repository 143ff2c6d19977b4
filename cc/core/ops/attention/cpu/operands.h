// A block of keys or values, packed for either of attention's two kinds of product.
#pragma once

#include "cc/core/ops/attention/cpu/window.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// With the keys as columns, for a sum over the features: query @ key^T.
template <class Math>
class KeysAsColumns {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  KeysAsColumns(Arena& arena, int64_t max_keys, int64_t features)
      : words_(WordsFor<Math>(features)),
        data_(arena.Take<Word>(RoundUp(max_keys, kKeyTile), words_)) {}

  void Pack(const Window<T>& window, const Tensor& tensor) const {
    PackPanels<Math>(window.KeysOf(tensor, false), From(0));
  }

  // products[rows, keys] = left @ these
  void Multiply(Matrix<Word> left, int64_t rows, Range keys, Matrix<T> products) const {
    MultiplyPacked<Math>(left.AsLeft(), From(keys.begin), products, rows, keys.size(), words_,
                         Into::kOverwrite);
  }

 private:
  Panels<Word> From(int64_t key) const {
    return {data_ + key * words_, words_ * kPanelWidth<Math>, kPanelWidth<Math>};
  }

  int64_t words_;
  Word* data_;
};

// With the keys as depth, for a sum over the keys: weights @ value.
//
// Here the features lie along the vectors, and a head size of 8 or 20 would leave many lanes idle.
// Such a size is *doubled*: each feature gets two lanes, one for the even words of depth and one
// for the odd, and they are added when the sums are stored.
template <class Math>
class KeysAsDepth {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  // The columns that a matrix of sums must have.
  static int64_t SumColumns(int64_t features) { return (Doubles(features) ? 2 : 1) * features; }

  KeysAsDepth(Arena& arena, int64_t max_keys, int64_t features)
      : features_(features),
        plain_(TakeMatrix<Word>(arena, WordsFor<Math>(max_keys), features)),
        doubled_(TakeMatrix<Word>(
            arena, Doubles(features) ? CeilDiv(WordsFor<Math>(max_keys), 2) : 0, 2 * features)) {}

  // `only_finite` packs infinities and NaNs as zeros. That keeps a key's from the dquery of rows
  // that do not see it; for the others the logit is spoilt already.
  void Pack(const Window<T>& window, const Tensor& tensor, bool only_finite = false) const {
    PackPanels<Math>(window.KeysOf(tensor, true), plain_.AsPanels());
    const int64_t size = WordsFor<Math>(window.keys().size()) * plain_.row_stride;
    for (int64_t i = 0; only_finite && i < size; i += kCount) {
      if constexpr (Math::kDepthPerWord == 2) {
        const auto halves = LoadBits<Vec<uint16_t>>(plain_.data + i);
        StoreBits(plain_.data + i, (halves & 0x7F80) != 0x7F80 ? halves : 0);
      } else {
        const Vec<T> x = Load(plain_.data + i);
        Store(plain_.data + i, Abs(x) < kInfinity<T> ? x : 0);
      }
    }
    const int64_t words = Doubles(features_) ? WordsFor<Math>(window.keys().size()) : 0;
    for (int64_t word = 0; word < words; word += 2) {
      Word* to = doubled_.row(word / 2);
      for (int64_t i = 0; i < features_; i += kCount) {
        const auto even = LoadBits<Vec<Word>>(plain_.row(word) + i);
        const auto odd =
            LoadBits<Vec<Word>>(plain_.row(word + 1) + i, word + 1 < words ? kCount : 0);
        StoreBits(to + 2 * i, Shuffle<Zip<kCount, 0>>(even, odd));
        if (2 * i + kCount >= 2 * features_) break;
        StoreBits(to + 2 * i + kCount, Shuffle<Zip<kCount, kCount / 2>>(even, odd));
      }
    }
  }

  // sums[rows, features] += left @ these. `left` is zero from the last key to the end of its
  // vector.
  void MultiplyAdd(Matrix<Word> left, int64_t rows, Range keys, Matrix<T> sums) const {
    const int64_t first = WordsFor<Math>(keys.begin), words = WordsFor<Math>(keys.size());
    if constexpr (sizeof(Word) == 4) {
      if (Doubles(features_)) {
        Report(Route::kDoubledFeatures);
        return MultiplyPacked<TwoWordsAtOnce<Math>>({left.data, left.row_stride, 2},
                                                    doubled_.From(first / 2).AsPanels(), sums, rows,
                                                    2 * features_, CeilDiv(words, 2), Into::kAdd);
      }
    }
    MultiplyPacked<Math>(left.AsLeft(), plain_.From(first).AsPanels(), sums, rows, features_, words,
                         Into::kAdd);
  }

  // to[0, features) = factor * a row of sums, or exact zeros if that is null.
  template <class S>
  TF_FUSED_INLINE void StoreSums(const T* sums, T factor, S* to) const {
    const int64_t size = features_;
    const bool doubled = Doubles(size);
    for (int64_t i = 0; i < size; i += kCount) {
      Vec<T> sum = {};
      if (sums && doubled) {
        const Vec<T> low = Load(sums + 2 * i);
        const Vec<T> high = 2 * i + kCount < 2 * size ? Load(sums + 2 * i + kCount) : Vec<T>{};
        sum = (Shuffle<EveryOther<0>>(low, high) + Shuffle<EveryOther<1>>(low, high)) * factor;
      } else if (sums) {
        sum = Load(sums + i) * factor;
      }
      Store(to + i, sum, size - i);
    }
  }

 private:
  static constexpr int kCount = kLanes<T>;

  // If half a vector of at most three would be idle.
  static bool Doubles(int64_t features) {
    const int64_t rest = features % kCount;
    return sizeof(Word) == 4 && features < 3 * kCount && rest > 0 && rest <= kCount / 2;
  }

  int64_t features_;
  Matrix<Word> plain_, doubled_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
