// Computes dkey or dvalue, the two gradients that sum over the rows:
//
//   dkey^T   += query^T @ dlogits
//   dvalue^T += upstream^T @ weights
//
// The sums are transposed so that the keys lie along the vectors, and no head size wastes a lane.
#pragma once

#include "cc/core/ops/attention/cpu/backward/backward_schedule.h"
#include "cc/core/ops/attention/cpu/finite.h"
#include "cc/core/ops/attention/cpu/squares.h"
#include "cc/core/ops/attention/cpu/tile_product.h"
#include "cc/core/ops/attention/cpu/visible_keys.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// A band of the queries or of the upstream gradient, packed in two ways: for a sum over its
// features, and for a sum over its rows.
template <class Math>
class PackedRows {
 public:
  using Word = typename Math::Word;

  PackedRows(const Rows& rows, const Tensor& tensor, Arena& arena)
      : rows_(rows),
        tensor_(tensor),
        features_(tensor.shape.dim(-1)),
        by_row_(TakeMatrix<Word>(arena, rows.capacity(), WordsFor<Math>(features_))),
        copy_(kUsesAmx ? TakeMatrix<Word>(arena, features_, WordsFor<Math>(rows.capacity()))
                       : TakeMatrix<Word>(arena, WordsFor<Math>(rows.capacity()), features_)) {}

  // Packs the current band. With `isolates`, the sum over the rows gets only their finite part (see
  // ../finite.h).
  void Pack(bool isolates) {
    const int64_t words = WordsFor<Math>(features_);
    // The rows are read in place if they can be. With groups they are not evenly spaced, and for
    // wide heads a copy costs little beside the products.
    if (SizeOf(tensor_.dtype) == sizeof(Word) && rows_.problem().group == 1 && features_ <= 64) {
      by_row_ = {tensor_.as<Word>() + rows_[0].token * words, rows_.problem().heads * words};
    } else {
      PackRows<Math>(rows_.In(tensor_), by_row_);
    }
    lost_non_finite_ = isolates && !IsFinite<Math>(by_row_, rows_.count(), words);
    by_feature_ = by_row_;
    if (Math::kDepthPerWord == 1 && !lost_non_finite_) return;
    by_feature_ = copy_;
    // AMX needs a line for each feature. Vector code can broadcast from either layout, so it takes
    // the one that is cheaper to pack.
    kUsesAmx ? PackRows<Math>(rows_.In(tensor_, true), copy_)
             : PackPanels<Math>(rows_.In(tensor_, true), copy_.AsPanels());
    if (!lost_non_finite_) return;
    Report(Route::kCarefulRows);
    const int64_t lines = kUsesAmx ? features_ : WordsFor<Math>(rows_.count());
    CopyFinite<Math>(copy_.data, copy_.data, lines * copy_.row_stride);
  }

  const Tensor& tensor() const { return tensor_; }
  Matrix<Word> by_row() const { return by_row_; }
  Left<Word> TransposedFrom(int64_t row) const {
    if constexpr (kUsesAmx) return by_feature_.From(0, WordsFor<Math>(row)).AsLeft();
    return by_feature_.From(WordsFor<Math>(row)).AsLeftTransposed();
  }
  // Whether Pack left infinities or NaNs out of the sum over the rows.
  bool lost_non_finite() const { return lost_non_finite_; }

 private:
  const Rows& rows_;
  const Tensor& tensor_;
  int64_t features_;
  Matrix<Word> by_row_, copy_, by_feature_ = {};
  bool lost_non_finite_ = false;
};

template <class Math>
class KeyGradient {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  // How many sums a chain must hold between the bands of a unit. `target` is the gradient, or null
  // if it is not wanted.
  static int64_t ChainSize(const Tensor* target, const BackwardSchedule& schedule) {
    const bool needed = target && schedule.bands.count() > 1;
    return needed ? SaturatingMul(RoundUp(schedule.spans.step, schedule.blocks.step),
                                  target->shape.dim(-1))
                  : 0;
  }

  // If steps run side by side, `shared` holds ChainSize sums for every chain.
  KeyGradient(const Tensor* target, T factor, const Rows& rows, const BackwardSchedule& schedule,
              T* shared, Arena& arena)
      : target_(target),
        factor_(factor),
        rows_(rows),
        schedule_(schedule),
        features_(target ? target->shape.dim(-1) : 0),
        sums_(TakeMatrix<T>(arena, features_, schedule.blocks.step)),
        paired_(TakeMatrix<Word>(arena, Math::kDepthPerWord == 2 ? schedule.strip / 2 : 0,
                                 schedule.blocks.step)),
        chains_(schedule.side_by_side ? shared : arena.Take<T>(ChainSize(target, schedule))) {}

  const Tensor* target() const { return target_; }

  void SelectBlock(int64_t block) {
    keys_ = schedule_.blocks[block];
    added_ = false;
  }

  // Adds left^T @ right, for one tile, to the block's sums.
  void Add(const Tile& tile, const PackedRows<Math>& left, Matrix<T> right,
           const VisibleKeys<T>& visible, Lookahead& lookahead) {
    if (!target_) return;
    const bool covers = tile.keys.size() == keys_.size();
    const bool first = !std::exchange(added_, true);
    if (first && !covers) Zero(sums_, features_);
    const Matrix<T> sums = sums_.From(0, tile.keys.begin - keys_.begin);
    TileProduct<Math>{left.TransposedFrom(tile.rows.begin),
                      AsWords(tile, right).AsPanels(),
                      sums,
                      features_,
                      tile.keys.size(),
                      WordsFor<Math>(tile.rows.size()),
                      first && covers ? Into::kOverwrite : Into::kAdd}
        .Run(lookahead);
    if (left.lost_non_finite()) AddNonFinite(tile, left.tensor(), visible, sums);
  }

  // Adds the block's sums to those of the unit's earlier bands, and writes the gradient after the
  // last band. Call it in the step's turn at the block.
  void FinishBlock(const BackwardSchedule::Step& step) const {
    if (!target_ || !(added_ || step.first || step.last)) return;
    if (!added_) Zero(sums_, features_);
    if (step.first && step.last) return Write(sums_);
    Report(Route::kSumsAcrossBands);
    const Matrix<T> total = {
        chains_ + (schedule_.side_by_side ? step.chain * ChainSize(target_, schedule_) : 0) +
            (keys_.begin - schedule_.spans[step.span].begin) * features_,
        schedule_.blocks.step};
    for (int64_t feature = 0; feature < features_; ++feature) {
      const T* const from = sums_.row(feature);
      T* const to = total.row(feature);
      for (int64_t i = 0, size = keys_.size(); i < size; i += kLanes<T>) {
        Store(to + i, step.first ? Load(from + i) : Load(to + i) + Load(from + i));
      }
    }
    if (step.last) Write(total);
  }

 private:
  // Returns a tile as words of depth. PairMath pairs neighbouring rows, and an odd last row with
  // zeros.
  Matrix<Word> AsWords([[maybe_unused]] const Tile& tile, Matrix<T> right) const {
    if constexpr (Math::kDepthPerWord == 1) {
      return right;
    } else {
      for (int64_t line = 0, size = tile.keys.size(); line < tile.rows.size(); line += 2) {
        const bool has_partner = line + 1 < tile.rows.size();
        for (int64_t i = 0; i < size; i += kLanes<T>) {
          const Vec<T> below = has_partner ? Load(right.row(line + 1) + i) : Vec<T>{};
          StoreBits(paired_.row(line / 2) + i, Math::PairAcross(Load(right.row(line) + i), below));
        }
      }
      return paired_;
    }
  }

  // Adds the infinities and NaNs that Pack left out, but only for the keys that their rows see.
  [[gnu::noinline]] void AddNonFinite(const Tile& tile, const Tensor& left,
                                      const VisibleKeys<T>& visible, Matrix<T> sums) const {
    WithOperandType<Math>(left.dtype, [&](auto tag) {
      for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
        const auto* from = left.as<TF_FUSED_TYPE_OF(tag)>() + rows_[row].token * features_;
        for (int64_t feature = 0; feature < features_; ++feature) {
          const Vec<T> x = NonFinitePart(Splat(LoadScalar<T>(from + feature)));
          for (int64_t i = 0; x[0] != 0 && i < tile.keys.size(); i += kLanes<T>) {
            const Vec<T> sum = Load(sums.row(feature) + i);
            Store(sums.row(feature) + i,
                  SelectByBits(visible.BitsFrom(row, tile.keys.begin + i), sum + x, sum));
          }
        }
      }
    });
  }

  // Sets target[key, feature] = factor * sums[feature, key] for the block's keys.
  [[gnu::noinline]] void Write(const Matrix<T> sums) const {
    constexpr int kCount = kLanes<T>;
    const int64_t size = features_, keys = keys_.size(), stride = rows_.problem().key_heads * size;
    const T factor = factor_;
    WithOperandType<Math>(target_->dtype, [&](auto tag) {
      auto* const first = target_->as<TF_FUSED_TYPE_OF(tag)>() +
                          rows_.band().KeyToken(rows_.problem(), keys_.begin) * size;
      for (int64_t key = 0; key < keys; key += kCount) {
        // The next keys' cache lines are prefetched, because stores that miss L1 would wait for
        // each other.
        for (int64_t i = key + kCount; i < Min(keys, key + 2 * kCount); ++i) {
          for (int64_t feature = 0; feature < size; feature += kCount)
            PrefetchIntoL1(first + i * stride, feature);
        }
        WriteTransposed<T>([=](int64_t feature) { return Load(sums.row(feature) + key) * factor; },
                           keys - key, size, [=](int64_t i) { return first + (key + i) * stride; });
      }
    });
  }

  const Tensor* target_;
  T factor_;
  const Rows& rows_;
  const BackwardSchedule& schedule_;
  int64_t features_;
  Matrix<T> sums_;
  Matrix<Word> paired_;
  T* chains_;
  Range keys_ = {};
  bool added_ = false;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
