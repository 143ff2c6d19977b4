// Works out which keys each row sees. That is a range of keys, with a bit for each key only if a
// mask or the segment ids leave holes in the range. A tile is then hidden, and skipped; or whole,
// and needs no masking; or partial, and is masked.
#pragma once

#include <numeric>
#include <optional>

#include "cc/core/ops/attention/cpu/segments.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Packs up to 64 flags into bits. Bit i is set if i < count and flags[i] is not zero.
TF_FUSED_INLINE uint64_t BitsOfFlags(const uint8_t* flags, int64_t count) {
#if defined(__AVX512F__)
  const __m512i bytes = _mm512_maskz_loadu_epi8(LowBits(count), flags);
  return _mm512_test_epi8_mask(bytes, bytes);
#else
  uint64_t bits = 0;
  for (int i = 0; i < Min(count, 64); i += 16) {
    const auto set = LoadBits<Vec<uint8_t, 16>>(flags + i, count - i) != 0;
#if defined(__x86_64__)
    bits |= static_cast<uint64_t>(_mm_movemask_epi8(BitCast<__m128i>(set))) << i;
#else
    // The multiplication gathers one bit from each byte into the top byte.
    const auto halves = BitCast<Vec<uint64_t, 2>>(set) & 0x8040201008040201;
    bits |= (halves[0] * 0x0101010101010101 >> 56 | halves[1] * 0x0101010101010101 >> 56 << 8) << i;
#endif
  }
  return bits;
#endif
}

// Whether the keys that the caller marks as faint (see ../hiding.h) count as hidden or as visible.
enum class Faint { kSkipped, kSeen };

// The keys that a band's rows see. Call SelectRows for each band, SelectBlock for each block, and
// TileOf for each strip.
template <class T>
class VisibleKeys {
 public:
  VisibleKeys(const Rows& rows, const Segments& segments, Faint faint, int64_t max_block,
              Arena& arena)
      : rows_(rows),
        problem_(rows.problem()),
        segments_(segments),
        skips_faint_(faint == Faint::kSkipped && problem_.faint.tensor),
        words_(CeilDiv(max_block, 64)),
        ranges_(arena.Take<Range>(rows.capacity())),
        in_block_(arena.Take<Sight>(rows.capacity())),
        mask_bits_(arena.Take<uint64_t>(problem_.mask.tensor ? rows.capacity() : 0, words_)),
        id_bits_(arena.Take<uint64_t>(segments.given() ? rows.capacity() : 0, words_)),
        faint_bits_(arena.Take<uint64_t>(skips_faint_ ? rows.capacity() : 0, words_)) {}

  // Moves to the current band, and returns a range that holds all the keys that its rows see. The
  // mask is not yet applied.
  Range SelectRows() {
    hides_any_ =
        problem_.window.bounded() || problem_.mask.tensor || segments_.given() || skips_faint_;
    if (hides_any_) FindRanges();
    if (segments_.given()) KeepWithinSegments();
    for (int64_t row = 0; problem_.query_mask.tensor && row < rows_.count(); ++row) {
      if (problem_.IsPadding(rows_.band().batch, rows_[row].query)) HideRow(row);
    }
    if (!hides_any_) return {0, problem_.keys};
    return std::accumulate(ranges_, ranges_ + rows_.count(), Range{}, Hull);
  }

  void HideRow(int64_t row) {
    if (!std::exchange(hides_any_, true)) FindRanges();
    ranges_[row] = {};
  }
  // Whether any key may be hidden. If not, every row sees every key.
  bool hides_any() const { return hides_any_; }

  // Moves to a block, and returns the part of it that the tiles will lie in.
  Range SelectBlock(Range block) {
    block_ = block;
    if (!hides_any_) return block;
    for (int64_t row = 0; row < rows_.count(); ++row) {
      in_block_[row] = {Overlap(ranges_[row], block), nullptr};
    }
    if (problem_.mask.tensor) ApplyMask();
    if (ids_have_holes_) ApplyIds();
    if (skips_faint_) SkipFaint();
    return TileOf({0, rows_.count()}).keys;
  }

  // Lets a hidden row see the keys of this block that it sees in `other`, or all of them if `other`
  // is null.
  void Show(int64_t row, const VisibleKeys* other) {
    in_block_[row] = other ? other->SightOf(row) : Sight{block_, nullptr};
  }

  // Returns the tile of a strip in the current block. Its keys are rounded outward, so that they
  // start with a panel of packed keys and end with a whole word of packed values.
  Tile TileOf(Range strip) const {
    if (!hides_any_) return {strip, block_, true};
    Range any = {}, all = block_;
    bool has_holes = false;
    for (int64_t row = strip.begin; row < strip.end; ++row) {
      any = Hull(any, in_block_[row].keys);
      all = Overlap(all, in_block_[row].keys);
      has_holes |= in_block_[row].bits != nullptr;
    }
    if (any.size() <= 0) return {strip, {}, false};
    const Range keys = {any.begin / kPanelWidth<PlainMath<T>> * kPanelWidth<PlainMath<T>>,
                        Min(RoundUp(any.end, 4), block_.end)};
    return {strip, keys, !has_holes && all.size() == keys.size()};
  }

  // Puts `value` wherever a row does not see a key, up to the end of the last vector.
  void Hide(const Tile& tile, Matrix<T> matrix, T value) const {
    if (tile.whole) return Pad(tile, matrix, value);
    Report(Route::kPartialTiles);
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
      T* line = matrix.row(row - tile.rows.begin) - tile.keys.begin;
      const Sight sight = in_block_[row];
      const auto hide_within = [&](int64_t begin, int64_t end) TF_FUSED_LAMBDA {
        for (int64_t key = begin; key < end; key += kLanes<T>) {
          Store(line + key, SelectByBits(BitsFrom(sight, key), Load(line + key), Splat(value)));
        }
      };
      if (sight.bits || sight.keys.size() <= 0) {
        hide_within(tile.keys.begin, tile.keys.end);
      } else {
        hide_within(tile.keys.begin, sight.keys.begin);
        hide_within(sight.keys.end & -kLanes<T>, tile.keys.end);
      }
    }
  }

  // Returns a bit for each key, set if the row sees it. The bits start at `key`, and are valid at
  // least to the end of its vector.
  uint64_t BitsFrom(int64_t row, int64_t key) const { return BitsFrom(SightOf(row), key); }
  // Calls visit(position among the keys, bits) for each vector of `keys`, with bits as from
  // BitsFrom. The keys must start at a multiple of 64.
  template <class Visit>
  TF_FUSED_INLINE void ForEachVectorOf(int64_t row, const Range keys, const Visit& visit) const {
    const Sight sight = SightOf(row);
    for (int64_t word = 0; word < keys.size(); word += 64) {
      uint64_t bits = BitsFrom(sight, keys.begin + word);
      for (int64_t i = word; i < Min(word + 64, keys.size()); i += kLanes<T>, bits >>= kLanes<T>)
        visit(i, bits);
    }
  }

 private:
  // What one row sees of the block.
  struct Sight {
    Range keys;
    // A bit for each key of the block; null unless the range has holes.
    const uint64_t* bits;
  };

  void FindRanges() const {
    const Visibility rule = problem_.VisibilityOf(rows_.band().batch);
    const int64_t keys = problem_.keys;
    for (int64_t row = 0, count = rows_.count(); row < count; ++row)
      ranges_[row] = rule.KeysOf({rows_[row].query, rows_[row].query + 1}, keys);
  }

  Sight SightOf(int64_t row) const { return hides_any_ ? in_block_[row] : Sight{block_, nullptr}; }

  TF_FUSED_INLINE uint64_t BitsFrom(const Sight& sight, int64_t key) const {
    const uint64_t in_range = LowBits(sight.keys.end - key) & ~LowBits(sight.keys.begin - key);
    const uint64_t position = key - block_.begin;
    return sight.bits ? in_range & sight.bits[position / 64] >> position % 64 : in_range;
  }

  // Puts `value` in the lanes after a tile's last key.
  static void Pad(const Tile tile, Matrix<T> matrix, T value) {
    const int64_t filled = tile.keys.size() % kLanes<T>;
    const auto is_key = LaneIndices<Vec<T>>() < static_cast<T>(filled);
    for (int64_t line = 0; filled > 0 && line < tile.rows.size(); ++line) {
      T* const last = matrix.row(line) + tile.keys.size() - filled;
      Store(last, is_key ? Load(last) : value);
    }
  }

  void ApplyMask() {
    const LogitTerm& mask = problem_.mask;
    const uint8_t* entry =
        mask.tensor->as<uint8_t>() + problem_.BatchOffset(mask, rows_.band().batch);
    const uint8_t* last_read = nullptr;
    Sight allowed = {};
    for (int64_t row = 0; row < rows_.count(); ++row) {
      if (in_block_[row].keys.size() <= 0) continue;
      const uint8_t* flags = entry + rows_.OffsetIn(mask, row);
      if (flags != std::exchange(last_read, flags))
        allowed = ReadMask(flags, mask_bits_ + row * words_);
      in_block_[row] = {Overlap(in_block_[row].keys, allowed.keys), allowed.bits};
    }
  }

  Sight ReadMask(const uint8_t* flags, uint64_t* bits) const {
    if (problem_.mask.key_stride == 0) return {*flags ? block_ : Range{}, nullptr};
    for (int64_t key = block_.begin, i = 0; key < block_.end; key += 64, ++i) {
      bits[i] = BitsOfFlags(flags + key, block_.end - key);
    }
    return SightOf(bits);
  }

  // Turns a bit for each key of the block into a Sight, which drops the bits if they have no holes.
  Sight SightOf(const uint64_t* bits) const {
    Range hull = {};
    int64_t count = 0;
    for (int64_t key = block_.begin, i = 0; key < block_.end; key += 64, ++i) {
      if (!bits[i]) continue;
      hull = Hull(hull, {key + __builtin_ctzll(bits[i]), key + 64 - __builtin_clzll(bits[i])});
      count += __builtin_popcountll(bits[i]);
    }
    if (count == hull.size()) return {hull, nullptr};
    Report(Route::kMaskBits);
    return {hull, bits};
  }

  int64_t IdOf(int64_t row) const {
    return problem_.query_ids.tensor->IntegerAt(first_id_ + rows_[row].query);
  }

  // Narrows each row's range to the span of the keys that have its id.
  void KeepWithinSegments() {
    Report(Route::kSegments);
    first_id_ = problem_.BatchOffset(problem_.query_ids, rows_.band().batch);
    ids_have_holes_ = false;
    Segments::Place place = {};
    for (int64_t row = 0; row < rows_.count(); ++row) {
      if (row == 0 || IdOf(row) != IdOf(row - 1))
        place = segments_.Find(rows_.band().batch, IdOf(row));
      ranges_[row] = Overlap(ranges_[row], place.hull);
      ids_have_holes_ |= place.has_holes;
    }
  }

  // Hides the keys within each row's range that have another id.
  void ApplyIds() {
    Report(Route::kScatteredIds);
    // The id and the bits of the last row that was worked out. The next row reuses `allowed` if it
    // has the same ones.
    std::optional<std::pair<int64_t, const uint64_t*>> given;
    Sight allowed = {};
    for (int64_t row = 0; row < rows_.count(); ++row) {
      const Sight sight = in_block_[row];
      if (sight.keys.size() <= 0) continue;
      if (const std::pair now(IdOf(row), sight.bits); now != std::exchange(given, now)) {
        uint64_t* const bits = id_bits_ + row * words_;
        segments_.Match(rows_.band().batch, IdOf(row), block_, bits);
        for (int64_t i = 0; sight.bits && i < CeilDiv(block_.size(), 64); ++i)
          bits[i] &= sight.bits[i];
        allowed = SightOf(bits);
      }
      in_block_[row] = {Overlap(sight.keys, allowed.keys), allowed.bits};
    }
  }

  void SkipFaint() {
    Report(Route::kFaintKeys);
    const LogitTerm& faint = problem_.faint;
    const uint8_t* entry =
        faint.tensor->as<uint8_t>() + problem_.BatchOffset(faint, rows_.band().batch);
    std::pair<const uint8_t*, const uint64_t*> given = {};
    Sight allowed = {};
    for (int64_t row = 0; row < rows_.count(); ++row) {
      const Sight sight = in_block_[row];
      if (sight.keys.size() <= 0) continue;
      const uint8_t* flags = entry + rows_.OffsetIn(faint, row);
      if (const std::pair now(flags, sight.bits); now != std::exchange(given, now)) {
        uint64_t* const bits = faint_bits_ + row * words_;
        for (int64_t key = block_.begin, i = 0; key < block_.end; key += 64, ++i) {
          const int64_t left = block_.end - key;
          const uint64_t set =
              faint.key_stride ? BitsOfFlags(flags + key, left) : LowBits(*flags ? 64 : 0);
          bits[i] = ~set & (sight.bits ? sight.bits[i] : LowBits(left));
        }
        allowed = SightOf(bits);
      }
      in_block_[row] = {Overlap(sight.keys, allowed.keys), allowed.bits};
    }
  }

  const Rows& rows_;
  const Problem& problem_;
  const Segments& segments_;
  bool skips_faint_;
  int64_t words_;
  Range* ranges_;
  Sight* in_block_;
  uint64_t *mask_bits_, *id_bits_, *faint_bits_;
  int64_t first_id_ = 0;
  bool ids_have_holes_ = false;
  Range block_ = {};
  bool hides_any_ = false;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
