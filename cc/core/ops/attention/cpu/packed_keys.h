// Packs a block of keys or values for attention's products. There is a class for each role that the
// keys can have in a product: its rows, its columns or its depth.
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

// A block of keys as the rows of a matrix, for use as a left operand. They are read in place if
// they have type T.
template <class T>
class KeysAsRows {
 public:
  KeysAsRows(const Rows& rows, const Tensor& tensor, int64_t max_keys, Arena& arena)
      : rows_(rows),
        tensor_(tensor),
        source_(rows, tensor, max_keys, arena),
        copy_(TakeMatrix<T>(arena, max_keys, source_.features())) {}

  // Moves to a block. If `finite_factor` is not 0, the matrix holds that times their finite part.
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

// A block of keys as the columns of a right operand, for a sum over the features: query @ key^T.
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

  // Sets `products` to the tile's rows of `left` times its keys, and applies `addends`, if given.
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

// A block of keys as the depth of a right operand, for a sum over the keys: weights @ value.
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

  // Packs a block. If `finite_factor` is not 0, it packs that times their finite part.
  void Pack(Range keys, T finite_factor = 0) {
    first_key_ = keys.begin;
    words_ = WordsFor<Math>(keys.size());
    PackPanels<Math>(source_.In(keys, true), PanelsOf(plain_, words_));
    if (finite_factor)
      CopyFinite<Math>(plain_, plain_, words_ * RoundUp(features_, kPanel), finite_factor);
    if (doubles_) Double();
  }

  // Adds `left` times the tile's keys to the tile's rows of `sums`. Each line of `left` must be
  // zero from its last key to the end of that vector.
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

  // If the features are doubled, adds the two lanes of each, which leaves one sum for each feature.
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

  // Whether to double. It pays if the features take at most three vectors and leave half of the
  // last one idle. It also pays if they take exactly one, since each broadcast would then serve
  // only one multiply-add.
  static bool Doubles(int64_t features) {
    const int64_t rest = features % kCount;
    return (features < 3 * kCount && rest > 0 && rest <= kCount / 2) || features == kCount;
  }

  static Panels<Word> PanelsOf(Word* data, int64_t words) { return {data, words * kPanel, kPanel}; }
  static Word* Column(Word* data, int64_t words, int64_t column) {
    return data + column / kPanel * words * kPanel + column % kPanel;
  }

  // Fills `doubled_` from `plain_`, by interleaving each even word of depth with the next.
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

  // Returns a tile of weights as words. For PairMath, that rounds them to pairs of bfloat16.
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
