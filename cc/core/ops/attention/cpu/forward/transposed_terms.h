// Transposes the logit terms that differ from row to row, for query_lanes.h. The transposed terms
// are kept for the following units that have the same ones, which repays the transposing.
#pragma once

#include "cc/core/ops/attention/cpu/forward_schedule.h"
#include "cc/core/ops/attention/cpu/logit_terms.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class T>
class TransposedTerms {
 public:
  static constexpr int kStrip = kPanelWidth<PlainMath<T>>;

  // A tile's terms. Term t of a key and a row is data[(key * count + t) * kStrip + row].
  struct Planes {
    const T* data;
    int count;

    Planes From(int64_t key) const { return {data + key * count * kStrip, count}; }
  };

  TransposedTerms(const Rows& rows, LogitTerms<T>& terms, const ForwardSchedule& schedule,
                  Arena& arena)
      : rows_(rows),
        terms_(terms),
        blocks_(schedule.blocks),
        count_(terms.count_of_rows()),
        heads_(schedule.heads_in_turn()),
        strips_(CeilDiv(rows.capacity(), kStrip)),
        tiles_(count_ ? heads_ * strips_ * blocks_.count() : 0),
        padded_keys_(RoundUp(blocks_.total, kLanes<T>)),
        data_(arena.Take<T>(heads_ * strips_ * count_ * kStrip, padded_keys_)),
        is_filled_(arena.Take<bool>(tiles_)) {}

  // Drops the kept terms. Call it whenever ForwardSchedule::StartsRun says so.
  void Forget() const { std::fill_n(is_filled_, tiles_, false); }

  // Returns a tile's terms, from its first key on. It transposes them if they are not yet kept.
  Planes Of(const Tile& tile) {
    if (count_ == 0) return {};
    const int64_t strip =
        rows_.band().key_heads.begin % heads_ * strips_ + tile.rows.begin / kStrip;
    T* const data = data_ + strip * padded_keys_ * count_ * kStrip;
    const int64_t block = tile.keys.begin / blocks_.step;
    if (!std::exchange(is_filled_[strip * blocks_.count() + block], true))
      Fill({tile.rows, blocks_[block], true}, data);
    return Planes{data, count_}.From(tile.keys.begin);
  }

 private:
  [[gnu::noinline]] void Fill(const Tile tile, T* const data) const {
    Report(Route::kTransposedTerms);
    constexpr int kCount = kLanes<T>;
    const auto located = terms_.LocateRows(tile);
    const int64_t rows = tile.rows.size(), stride = count_ * kStrip;
    for (int t = 0; t < count_; ++t) {
      for (int64_t row = 0; row < rows; row += kCount) {
        for (int64_t key = 0; key < tile.keys.size(); key += kCount) {
          Vec<T> square[kCount];
          TF_FUSED_UNROLL
          for (int i = 0; i < kCount; ++i)
            square[i] = Load(located[t].starts[Min(row + i, rows - 1)] + key);
          Transpose(square);
          T* const corner = data + (tile.keys.begin + key) * stride + t * kStrip + row;
          TF_FUSED_UNROLL
          for (int i = 0; i < kCount; ++i) Store(corner + i * stride, square[i]);
        }
      }
    }
  }

  const Rows& rows_;
  LogitTerms<T>& terms_;
  const Partition blocks_;
  const int count_;
  const int64_t heads_, strips_, tiles_, padded_keys_;
  T* const data_;
  bool* const is_filled_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
