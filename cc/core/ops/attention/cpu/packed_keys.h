// A block of keys or values, packed for either of attention's two kinds of product.
#pragma once

#include "cc/core/ops/attention/cpu/finite.h"
#include "cc/core/ops/attention/cpu/tile_product.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Where the keys of a block lie in a tensor shaped like the key.
class KeyPositions {
 public:
  KeyPositions(const Rows& rows, const Tensor& tensor, int64_t max_keys, Arena& arena)
      : rows_(rows), tensor_(tensor), offsets_(arena.Take<int64_t>(max_keys)) {}

  int64_t features() const { return tensor_.shape.dim(-1); }

  Block In(Range keys, bool keys_are_depth) {
    const int64_t size = features();
    for (; known_ < keys.size(); ++known_)
      offsets_[known_] = known_ * rows_.problem().key_heads * size;
    const void* data = ElementAt(tensor_.data, tensor_.dtype,
                                 rows_.band().KeyToken(rows_.problem(), keys.begin) * size);
    return BlockOf(data, tensor_.dtype, {keys.size(), offsets_}, size, keys_are_depth);
  }

 private:
  const Rows& rows_;
  const Tensor& tensor_;
  int64_t* offsets_;
  int64_t known_ = 0;
};

// With the keys as rows, whose numbers are broadcast. They are read in place if they have type T.
template <class T>
class KeysAsRows {
 public:
  KeysAsRows(const Rows& rows, const Tensor& tensor, int64_t max_keys, Arena& arena)
      : rows_(rows),
        tensor_(tensor),
        source_(rows, tensor, max_keys, arena),
        copy_(TakeMatrix<T>(arena, max_keys, source_.features())) {}

  // With a `finite_factor`, they count as that times their finite part.
  void Select(Range keys, T finite_factor = 0) {
    first_key_ = keys.begin;
    if (SizeOf(tensor_.dtype) == sizeof(T) && !finite_factor) {
      const int64_t size = source_.features();
      selected_ = {tensor_.as<T>() + rows_.band().KeyToken(rows_.problem(), keys.begin) * size,
                   rows_.problem().key_heads * size};
      return;
    }
    selected_ = copy_;
    PackRows<PlainMath<T>>(source_.In(keys, false), copy_);
    if (finite_factor) {
      CopyFinite<PlainMath<T>>(copy_.data, copy_.data, keys.size() * copy_.row_stride,
                               finite_factor);
    }
  }

  Matrix<T> From(int64_t key) const { return selected_.From(key - first_key_); }

 private:
  const Rows& rows_;
  const Tensor& tensor_;
  KeyPositions source_;
  Matrix<T> copy_, selected_ = {};
  int64_t first_key_ = 0;
};

// With the keys as columns, for a sum over the features: query @ key^T.
template <class Math>
class KeysAsColumns {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  KeysAsColumns(const Rows& rows, const Tensor& tensor, int64_t max_keys, Arena& arena)
      : source_(rows, tensor, max_keys, arena),
        words_(WordsFor<Math>(source_.features())),
        data_(arena.Take<Word>(RoundUp(max_keys, kPanel), words_)) {}

  void Pack(Range keys) {
    first_key_ = keys.begin;
    PackPanels<Math>(source_.In(keys, false), From(keys.begin));
  }

  // products = the tile's rows of `left` @ its keys
  void Multiply(const Tile& tile, Matrix<Word> left, const Addends<T>* addends, Matrix<T> products,
                Lookahead& lookahead) const {
    TileProduct<Math>{left.From(tile.rows.begin).AsLeft(),
                      From(tile.keys.begin),
                      products,
                      tile.rows.size(),
                      tile.keys.size(),
                      words_,
                      Into::kOverwrite,
                      addends}
        .Run(lookahead);
  }

 private:
  static constexpr int kPanel = kPanelWidth<Math>;

  Panels<Word> From(int64_t key) const {
    return {data_ + (key - first_key_) * words_, words_ * kPanel, kPanel};
  }

  KeyPositions source_;
  int64_t words_;
  Word* data_;
  int64_t first_key_ = 0;
};

// With the keys as depth, for a sum over the keys: weights @ value.
//
// Here the features lie along the vectors, and a head size of 8 or 20 would leave many lanes idle.
// Such a size is *doubled*: each feature gets two lanes, one for the even words of depth and one
// for the odd, and they are added when the sums are complete.
template <class Math>
class KeysAsDepth {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  KeysAsDepth(const Rows& rows, const Tensor& tensor, int64_t max_strip, int64_t max_keys,
              Arena& arena)
      : source_(rows, tensor, max_keys, arena),
        features_(source_.features()),
        doubles_(!kUsesAmx && Doubles(features_)),
        plain_(arena.Take<Word>(WordsFor<Math>(max_keys), RoundUp(features_, kPanel))),
        doubled_(arena.Take<Word>(doubles_ ? CeilDiv(WordsFor<Math>(max_keys), 2) : 0,
                                  RoundUp(2 * features_, kPanel))),
        paired_(TakeMatrix<Word>(arena, Math::kDepthPerWord == 2 ? max_strip : 0,
                                 RoundUp(WordsFor<Math>(max_keys), kCount))) {}

  // The columns that a matrix of sums must have.
  int64_t sum_columns() const { return (doubles_ ? 2 : 1) * features_; }

  // With a `finite_factor`, packs that times the finite part.
  void Pack(Range keys, T finite_factor = 0) {
    first_key_ = keys.begin;
    words_ = WordsFor<Math>(keys.size());
    PackPanels<Math>(source_.In(keys, true), PanelsOf(plain_, words_));
    if (finite_factor)
      CopyFinite<Math>(plain_, plain_, words_ * RoundUp(features_, kPanel), finite_factor);
    if (doubles_) Double();
  }

  // The tile's rows of `sums` += left @ its keys. `left` is zero from the last key to the end of
  // its vector.
  void MultiplyAdd(const Tile& tile, Matrix<T> left, Matrix<T> sums, Lookahead& lookahead) const {
    const Matrix<Word> a = AsWords(tile, left);
    const int64_t first = WordsFor<Math>(tile.keys.begin - first_key_);
    const int64_t words = WordsFor<Math>(tile.keys.size());
    sums = sums.From(tile.rows.begin);
    if (!doubles_) {
      return TileProduct<Math>{a.AsLeft(), PanelsOf(plain_ + first * kPanel, words_),
                               sums,       tile.rows.size(),
                               features_,  words,
                               Into::kAdd}
          .Run(lookahead);
    }
    if constexpr (!kUsesAmx) {
      Report(Route::kDoubledFeatures);
      TileProduct<TwoWordsAtOnce<Math>>{{a.data, a.row_stride, 2},
                                        PanelsOf(doubled_ + first / 2 * kPanel, CeilDiv(words_, 2)),
                                        sums,
                                        tile.rows.size(),
                                        2 * features_,
                                        CeilDiv(words, 2),
                                        Into::kAdd}
          .Run(lookahead);
    }
  }

  // Leaves one sum for each feature.
  void Settle(Matrix<T> sums, int64_t rows) const {
    for (int64_t row = 0, size = features_; doubles_ && row < rows; ++row) {
      T* const line = sums.row(row);
      for (int64_t i = 0; i < size; i += kCount) {
        const Vec<T> low = Load(line + 2 * i);
        const Vec<T> high = 2 * i + kCount < 2 * size ? Load(line + 2 * i + kCount) : Vec<T>{};
        Store(line + i, Shuffle<EveryOther<0>>(low, high) + Shuffle<EveryOther<1>>(low, high));
      }
    }
  }

 private:
  static constexpr int kCount = kLanes<T>;
  static constexpr int kPanel = kPanelWidth<Math>;

  // If half a vector of at most three would be idle, or one vector would be all that a broadcast
  // serves.
  static bool Doubles(int64_t features) {
    const int64_t rest = features % kCount;
    return (features < 3 * kCount && rest > 0 && rest <= kCount / 2) || features == kCount;
  }

  static Panels<Word> PanelsOf(Word* data, int64_t words) { return {data, words * kPanel, kPanel}; }
  static Word* Column(Word* data, int64_t words, int64_t column) {
    return data + column / kPanel * words * kPanel + column % kPanel;
  }

  void Double() const {
    const int64_t words = words_;
    for (int64_t i = 0; i < 2 * features_; i += kCount) {
      const Word* from = Column(plain_, words, i / (2 * kCount) * kCount);
      Word* to = Column(doubled_, CeilDiv(words, 2), i);
      for (int64_t word = 0; word < words; word += 2, from += 2 * kPanel, to += kPanel) {
        const auto even = LoadBits<Vec<Word>>(from);
        const auto odd = word + 1 < words ? LoadBits<Vec<Word>>(from + kPanel) : Vec<Word>{};
        StoreBits(to, i / kCount % 2 ? Shuffle<Zip<kCount, kCount / 2>>(even, odd)
                                     : Shuffle<Zip<kCount, 0>>(even, odd));
      }
    }
  }

  Matrix<Word> AsWords([[maybe_unused]] const Tile& tile, Matrix<T> left) const {
    if constexpr (Math::kDepthPerWord == 1) {
      return left;
    } else {
      for (int64_t line = 0, size = tile.keys.size(); line < tile.rows.size(); ++line) {
        const T* from = left.row(line);
        Word* to = paired_.row(line);
        for (int64_t i = 0; i < size; i += 2 * kCount, to += kCount) {
          const Vec<T> high = i + kCount < size ? Load(from + i + kCount) : Vec<T>{};
          StoreBits(to, Math::PairNeighbours(Load(from + i), high));
        }
      }
      return paired_;
    }
  }

  KeyPositions source_;
  int64_t features_;
  bool doubles_;
  Word *plain_, *doubled_;
  Matrix<Word> paired_;
  int64_t first_key_ = 0, words_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
