// Handles the exact rows of a band, which cannot skip their hidden and faint keys (see
// ../hiding.h).
//
// An exact row *weighs* more keys than it *sees*: its softmax includes keys that are hidden from
// it. The kernel's own VisibleKeys holds the keys that are weighed. A second one here holds the
// keys that are seen, and so tells which keys get an ordinary logit and which get a hidden one.
#pragma once

#include "cc/core/ops/attention/cpu/logit_terms.h"
#include "cc/core/ops/attention/cpu/softmax.h"
#include "cc/core/ops/attention/cpu/visible_keys.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Whether a row is exact, judged from its statistics. The forward and the backward pass both decide
// by this. The call must be one that `may_be_exact`.
template <class T>
bool NeedsEveryKey(const Problem& p, int64_t token, Statistics<T> row) {
  // A row that sees no key would have all its weights zeroed, so its hidden keys cannot matter.
  if (row.total == 0 && p.hiding.zeroes && !p.with_logsumexp && !p.faint.tensor) return false;
  return !Outweighs(row.largest, row.total, *p.ceiling->as<T>()) &&
         !p.IsPadding(token / p.heads / p.queries, token / p.heads % p.queries);
}

// Says which steps a tile needs, beyond its softmax.
template <class T>
struct TileWork {
  // Whether the tile mixes ordinary and hidden logits, which it does if it has exact rows and
  // hidden keys stay in the softmax.
  bool mixes;
  // If it mixes, this is the same tile, but `whole` only if its rows see every key.
  Tile seen;
  // Whether the tile needs the product with the keys, and the product with the values.
  bool needs_keys, needs_values;
  // For each of those two products, the keys that take part in it.
  const VisibleKeys<T>*of_keys, *of_values;
};

template <class T>
class ExactRows {
 public:
  ExactRows(const Rows& rows, VisibleKeys<T>& weighed, const Segments& segments, int64_t max_strip,
            int64_t max_block, Arena& arena)
      : rows_(rows), problem_(rows.problem()), weighed_(weighed) {
    if (!problem_.may_be_exact()) return;
    seen_.emplace(rows, segments, Faint::kSeen, max_block, arena);
    terms_.emplace(rows, Terms::kHidden, max_strip, max_block, arena);
    is_exact_ = arena.Take<bool>(rows.capacity());
    is_blind_ = arena.Take<bool>(rows.capacity());
  }

  bool any() const { return any_; }

  // Finds the band's exact rows, and returns the range of keys that they may weigh. Call it after
  // SelectRows of the weighed keys.
  Range SelectRows(const Statistics<T>* statistics, const Partition& blocks) {
    any_ = false;
    if (!seen_) return {};
    for (int64_t row = 0; row < rows_.count(); ++row) {
      any_ |= is_exact_[row] =
          NeedsEveryKey(problem_, rows_[row].token, statistics[rows_[row].token]);
    }
    if (!any_) return {};
    const Range reach = seen_->SelectRows();
    if (problem_.hiding.zeroes && !problem_.with_logsumexp) DropBlindRows(blocks, reach);
    if (!any_) return {};
    terms_->SelectRows();
    for (int64_t row = 0; row < rows_.count(); ++row) {
      if (is_exact_[row]) weighed_.HideRow(row);
    }
    return problem_.hiding.stays ? Range{0, problem_.keys} : reach;
  }

  // Makes a row weigh no key at all. Call it after SelectRows.
  void HideRow(int64_t row) {
    weighed_.HideRow(row);
    if (!any_) return;
    seen_->HideRow(row);
    is_exact_[row] = false;
  }
  // Hides every row that is not exact.
  void HideOtherRows() {
    for (int64_t row = 0; row < rows_.count(); ++row) {
      if (!is_exact_[row]) HideRow(row);
    }
  }

  // Moves to a block, and returns the part of it that the tiles will lie in. Call this instead of
  // SelectBlock of the weighed keys.
  Range SelectBlock(Range block) {
    const Range keys = weighed_.SelectBlock(block);
    if (!any_) return keys;
    block_ = block;
    seen_->SelectBlock(block);
    for (int64_t row = 0; row < rows_.count(); ++row) {
      if (is_exact_[row]) weighed_.Show(row, problem_.hiding.stays ? nullptr : &*seen_);
    }
    if (weighed_.TileOf({0, rows_.count()}).hidden()) return {};
    if (problem_.hiding.stays) terms_->SelectKeys(block);
    return block;
  }

  // Calls visit(tile, work) for the tiles of a strip. Groups of a few rows that include an exact
  // one get tiles of their own, so that the other rows can still skip keys. A strip is not cut when
  // decoding, whose products must take all rows at once.
  template <class Visit>
  void ForEachTile(Range strip, const Visit& visit) const {
    for (int64_t begin = strip.begin, end; begin < strip.end; begin = end) {
      end = strip.end;
      bool exact = false;
      if (any_) {
        const int64_t step = IsDecoding(problem_) ? strip.size() : kTileRows;
        const auto has_exact = [&](int64_t row) {
          return std::count(is_exact_ + row, is_exact_ + Min(row + step, strip.end), true) > 0;
        };
        exact = has_exact(end = begin);
        while (end < strip.end && has_exact(end) == exact) end = Min(end + step, strip.end);
      }
      Tile tile = weighed_.TileOf({begin, end});
      if (tile.hidden()) continue;
      TileWork<T> work = {false, tile, true, true, &weighed_, &weighed_};
      if (exact) Widen(tile, work);
      visit(tile, work);
    }
  }

  // Gives the hidden keys their logits, in a tile that mixes.
  void Fill(const TileWork<T>& work, Matrix<T> logits) {
    const Tile& tile = work.seen;
    if (tile.whole) return;
    terms_->Compute(tile, {}, {}, [&](const Addends<T>& biases) { Fill(tile, biases, logits); });
  }

  // Puts zeros wherever a key is hidden, in a tile that mixes.
  void Clear(const TileWork<T>& work, Matrix<T> matrix) const { seen_->Hide(work.seen, matrix, 0); }

  // The sums of a row's dlogits (the gradients of its logits) over the keys that it sees, and over
  // the hidden keys.
  struct RowSums {
    T seen, hidden;
  };
  // Copies the hidden keys' dlogits to `of_hidden`, and adds to each row's `sums`. It zeroes them
  // in `dlogits`, unless hidden logits include the ordinary logit.
  [[gnu::noinline]] void Split(const Tile tile, Matrix<T> dlogits, Matrix<T> of_hidden,
                               RowSums* sums) const {
    const bool adds = problem_.hiding.adds;
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      const int64_t row = tile.rows.begin + line;
      Vec<T> seen_sum = {}, hidden_sum = {};
      seen_->ForEachVectorOf(row, tile.keys, [&](int64_t i, uint64_t bits) TF_FUSED_LAMBDA {
        const Vec<T> x = Load(dlogits.row(line) + i);
        const Vec<T> seen = SelectByBits(bits, x, Vec<T>{});
        const Vec<T> hidden = SelectByBits(bits, Vec<T>{}, x);
        Store(dlogits.row(line) + i, adds ? x : seen);
        Store(of_hidden.row(line) + i, hidden);
        seen_sum += seen, hidden_sum += hidden;
      });
      sums[row].seen += SumOfLanes(seen_sum);
      sums[row].hidden += SumOfLanes(hidden_sum);
    }
  }

 private:
  // Widens a tile with exact rows to its whole block, so that a row's sums do not depend on which
  // other rows share the tile. It also fills in `work`.
  void Widen(Tile& tile, TileWork<T>& work) const {
    Report(Route::kExactRows);
    const auto widened = [&](const Tile& x) {
      return Tile{x.rows, block_, x.whole && x.keys.size() == block_.size()};
    };
    tile = widened(tile);
    const Hiding hiding = problem_.hiding;
    if (hiding.stays) {
      const Tile seen = seen_->TileOf(tile.rows);
      work = {true,
              widened(seen),
              hiding.adds || !seen.hidden(),
              !hiding.zeroes || !seen.hidden(),
              hiding.adds ? &weighed_ : &*seen_,
              hiding.zeroes ? &*seen_ : &weighed_};
    }
    if (work.needs_keys) Report(Route::kHiddenProducts);
  }

  // Stops treating rows as exact if the masks leave them no key. Hidden weights are zeroed in this
  // call, so such a row's output is already right.
  void DropBlindRows(const Partition& blocks, Range reach) {
    const int64_t count = rows_.count();
    std::copy_n(is_exact_, count, is_blind_);
    for (int64_t key = reach.begin; key < reach.end;) {
      const Range block = blocks[key / blocks.step];
      seen_->SelectBlock(block);
      for (int64_t row = 0; row < count; ++row) {
        is_blind_[row] = is_blind_[row] && seen_->TileOf({row, row + 1}).hidden();
      }
      if (std::count(is_blind_, is_blind_ + count, true) == 0) return;
      key = block.end;
    }
    any_ = false;
    for (int64_t row = 0; row < count; ++row) any_ |= is_exact_[row] &= !is_blind_[row];
  }

  [[gnu::noinline]] void Fill(const Tile tile, const Addends<T> biases, Matrix<T> logits) const {
    const bool adds = problem_.hiding.adds;
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      T* const row = logits.row(line);
      seen_->ForEachVectorOf(tile.rows.begin + line, tile.keys,
                             [&](int64_t i, uint64_t bits) TF_FUSED_LAMBDA {
                               const Vec<T> own = Load(row + i), sum = biases.SumAt(line, i);
                               Store(row + i, SelectByBits(bits, own, adds ? sum + own : sum));
                             });
    }
  }

  const Rows& rows_;
  const Problem& problem_;
  VisibleKeys<T>& weighed_;
  // These members are set only if the call may have exact rows.
  std::optional<VisibleKeys<T>> seen_;
  std::optional<LogitTerms<T>> terms_;
  bool *is_exact_ = nullptr, *is_blind_ = nullptr;
  bool any_ = false;
  Range block_ = {};
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
