// The part of an attention problem that a task is working on: where its rows and keys lie in the
// tensors, and which keys each row sees.
//
// A *unit* is one key head of one batch entry. Its *rows* are its queries, each with every query
// head of the group. Rows lie down a tile, and keys along its vectors, as they do in a bias.
#pragma once

#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/cpu/routes.h"
#include "cc/core/ops/attention/attention.h"
#include "cc/core/ops/attention/cpu/lookahead.h"
#include "cc/core/ops/attention/dropout.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

using attention::Problem;

// Hidden keys are skipped in tiles of this many: one bit of a word each.
inline constexpr int kKeyTile = 64;

inline int64_t UnitsOf(const Problem& p) { return p.batches * p.key_heads; }
inline int64_t RowsOf(const Problem& p) { return p.queries * p.group; }

// Roughly what the forward pass takes. Packing the keys costs as much as a few more rows.
inline double ForwardCycles(const Problem& p) {
  return static_cast<double>(UnitsOf(p)) * (RowsOf(p) + 8) * (p.keys + 16) *
         (p.key_size + p.value_size + 16) / kLanes<float>;
}

inline constexpr int64_t kNoUnit = -1;

// The index of a unit's key in the flattened [..., Lk, Hk].
inline int64_t KeyTokenOf(const Problem& p, int64_t unit, int64_t key) {
  return (unit / p.key_heads * p.keys + key) * p.key_heads + unit % p.key_heads;
}

// Adds part of a unit, in a tensor shaped like the key or like the query, to a lookahead.
inline void ExpectKeys(const Problem& p, const Tensor* tensor, int64_t unit, Range keys,
                       Lookahead& lookahead) {
  if (!tensor || unit == kNoUnit) return;
  lookahead.Add(*tensor, KeyTokenOf(p, unit, keys.begin), p.key_heads, 1, keys.size());
}
inline void ExpectRows(const Problem& p, const Tensor* tensor, int64_t unit, Range rows,
                       Lookahead& lookahead) {
  if (!tensor || unit == kNoUnit || rows.size() == 0) return;
  const int64_t query = unit / p.key_heads * p.queries + rows.begin / p.group;
  lookahead.Add(*tensor, query * p.heads + unit % p.key_heads * p.group, p.heads, p.group,
                CeilDiv(rows.size(), p.group));
}

// Bit i says whether flags[i] is set, for the first `count` of 64.
TF_FUSED_INLINE uint64_t BitsOfFlags(const uint8_t* flags, int64_t count) {
#if defined(__AVX512F__)
  const __m512i bytes = _mm512_maskz_loadu_epi8(LowBits(count), flags);
  return _mm512_test_epi8_mask(bytes, bytes);
#else
  uint64_t bits = 0;
  for (int i = 0; i < Min(count, 64); i += 16) {
    const auto set = LoadBits<Vec<uint8_t, 16> >(flags + i, count - i) != 0;
#if defined(__x86_64__)
    bits |= static_cast<uint64_t>(_mm_movemask_epi8(BitCast<__m128i>(set))) << i;
#else
    // The product gathers one bit of each byte in its top byte.
    const auto halves = BitCast<Vec<uint64_t, 2> >(set) & 0x8040201008040201;
    bits |= (halves[0] * 0x0101010101010101 >> 56 | halves[1] * 0x0101010101010101 >> 56 << 8) << i;
#endif
  }
  return bits;
#endif
}

// Some rows of a unit, and one block of its keys.
template <class T>
class Window {
 public:
  Window(const Problem& problem, int64_t max_rows, int64_t max_keys, Arena& arena)
      : problem_(problem),
        scale_(static_cast<T>(problem.scale)),
        bias_count_(problem.biases.size()),
        max_tiles_(CeilDiv(max_keys, kKeyTile)),
        drop_below_(dropout::Threshold(problem.dropout_rate)),
        tokens_(arena.Take<int64_t>(max_rows)),
        key_limits_(arena.Take<int64_t>(max_rows)),
        mask_offsets_(arena.Take<int64_t>(max_rows)),
        bias_offsets_(arena.Take<int64_t>(max_rows, bias_count_)),
        dropout_states_(arena.Take<uint32_t>(max_rows)),
        visible_(arena.Take<uint64_t>(max_rows, max_tiles_)),
        seen_(arena.Take<uint64_t>(max_tiles_)),
        offsets_(arena.Take<int64_t>(Max(max_rows, max_keys))) {
    for (int b = 0; b < bias_count_; ++b) {
      if (problem.biases[b].query_stride && problem.biases[b].key_stride) full_bias_ = b;
    }
  }

  const Problem& problem() const { return problem_; }
  // The last bias that varies along both queries and keys, or -1.
  int full_bias() const { return full_bias_; }
  T scale() const { return scale_; }
  uint32_t dropout_threshold() const { return drop_below_; }
  uint32_t DropoutState(int64_t row) const { return dropout_states_[row]; }
  // For each tile of the block, a bit for each key that the row sees.
  const uint64_t* VisibleTiles(int64_t row) const { return visible_ + row * max_tiles_; }
  // A bit for each key, from this one to the end of its tile, that any row sees.
  uint64_t SeenFrom(int64_t key) const { return seen_[key / kKeyTile] >> key % kKeyTile; }
  int64_t rows() const { return rows_; }
  Range keys() const { return keys_; }
  bool drops() const { return problem_.dropout_rate > 0; }
  // The index of a row in the flattened [..., Lq, H].
  int64_t Token(int64_t row) const { return tokens_[row]; }
  // The index of a key of the block in the flattened [..., Lk, Hk].
  int64_t KeyToken(int64_t key) const {
    return first_key_token_ + (keys_.begin + key) * problem_.key_heads;
  }
  // Where the block starts in a row of a bias that varies along the keys.
  int64_t BiasOffset(int64_t row, int bias) const {
    return bias_offsets_[row * bias_count_ + bias] + keys_.begin;
  }

  void SelectRows(int64_t unit, Range rows) {
    const Problem& p = problem_;
    const int64_t batch = unit / p.key_heads;
    const int64_t first_head = unit % p.key_heads * p.group;
    rows_ = rows.size();
    first_key_token_ = KeyTokenOf(p, unit, 0);
    const auto for_each_row = [&](const auto& visit) TF_FUSED_LAMBDA {
      if (rows_ == 0) return;
      int64_t query = rows.begin / p.group, member = rows.begin % p.group;
      for (int64_t row = 0, count = rows_, group = p.group; row < count; ++row) {
        visit(row, query, first_head + member);
        if (++member == group) member = 0, ++query;
      }
    };
    const auto locate = [&](const attention::LogitTerm& term, int64_t* offsets, int stride) {
      const int64_t start = p.BatchOffset(term, batch);
      for_each_row([=, down = term.query_stride, across = term.head_stride](
                       int64_t row, int64_t query, int64_t head) {
        offsets[row * stride] = start + head * across + query * down;
      });
    };
    const attention::Visibility visibility = p.VisibilityOf(batch);
    const int64_t first_query = batch * p.queries, heads = p.heads, keys = p.keys;
    for_each_row([&](int64_t row, int64_t query, int64_t head) {
      tokens_[row] = (first_query + query) * heads + head;
      key_limits_[row] = visibility.EndOfKeys(query, keys);
    });
    if (p.mask.tensor) locate(p.mask, mask_offsets_, 1);
    for (int b = 0; b < bias_count_; ++b) locate(p.biases[b], bias_offsets_ + b, bias_count_);
    if (!drops()) return;
    const uint32_t seed = dropout::SeedState(p.seed->IntegerAt(0), p.seed->IntegerAt(1));
    for_each_row([&](int64_t row, int64_t query, int64_t head) {
      dropout_states_[row] = dropout::Absorb(seed, (batch * p.heads + head) * p.queries + query);
    });
  }

  // From now on the row sees no key, and reads as zeros.
  void HideRow(int64_t row) { key_limits_[row] = 0; }

  // Moves to a block of keys, and returns whether any row sees any of them.
  bool SelectKeys(Range keys) {
    keys_ = keys;
    const bool masked = problem_.mask.tensor;
    const int64_t rows = rows_, stride = max_tiles_;
    uint64_t any = 0;
    for (int64_t tile = 0; tile * kKeyTile < keys.size(); ++tile) {
      const int64_t first = keys.begin + tile * kKeyTile;
      uint64_t seen = 0, allowed = ~uint64_t{0};
      int64_t mask_row = -1;
      uint64_t* visible = visible_ + tile;
      for (int64_t row = 0; row < rows; ++row, visible += stride) {
        uint64_t bits = LowBits(key_limits_[row] - first);
        if (masked && bits && mask_offsets_[row] != mask_row) {
          mask_row = mask_offsets_[row];
          allowed = MaskBits(mask_row, first);
        }
        seen |= * visible = bits & allowed;
      }
      any |= seen_[tile] = seen;
    }
    return any != 0;
  }

  // Calls visit(keys), counted within the block, for each run of tiles that `rows` see into.
  template <class Visit>
  TF_FUSED_INLINE void ForEachVisibleRun(Range rows, const Visit& visit) const {
    const auto visible = [&](int64_t key) {
      uint64_t bits = 0;
      for (int64_t row = rows.end - 1; row >= rows.begin && !bits; --row) bits = Visible(row, key);
      return bits != 0;
    };
    for (int64_t begin = 0, end; begin < keys_.size(); begin = end + kKeyTile) {
      for (end = begin; end < keys_.size() && visible(end);) end += kKeyTile;
      if (end > begin) visit(Range{begin, Min(end, keys_.size())});
    }
  }

  // The rows of a tensor shaped like the query or the output, as a block to pack. Each of these
  // blocks lasts until the next is made.
  Block RowsOf(const Tensor& tensor, bool rows_are_depth) const {
    const int64_t size = tensor.shape.dim(-1);
    for (int64_t row = 0; row < rows_; ++row) {
      offsets_[row] = key_limits_[row] > 0 ? tokens_[row] * size : kAbsent;
    }
    return BlockOf(tensor, rows_, rows_are_depth);
  }

  // The same for the keys or values. Those that no row sees read as zeros: they may hold NaN, and
  // a weight of zero would not cancel that.
  Block KeysOf(const Tensor& tensor, bool keys_are_depth) const {
    const int64_t size = tensor.shape.dim(-1);
    const int64_t step = problem_.key_heads * size;
    int64_t* const offsets = offsets_;
    for (int64_t first = 0, offset = KeyToken(0) * size; first < keys_.size(); first += kKeyTile) {
      uint64_t seen = SeenFrom(first);
      for (int64_t key = first, end = Min(first + kKeyTile, keys_.size()); key < end; ++key) {
        offsets[key] = seen & 1 ? offset : kAbsent;
        offset += step;
        seen >>= 1;
      }
    }
    return BlockOf(tensor, keys_.size(), keys_are_depth);
  }

 private:
  uint64_t Visible(int64_t row, int64_t key) const {
    return VisibleTiles(row)[static_cast<uint64_t>(key) / kKeyTile];
  }

  uint64_t MaskBits(int64_t offset, int64_t first_key) const {
    const uint8_t* flags = problem_.mask.tensor->template as<uint8_t>() + offset;
    if (problem_.mask.key_stride == 0) return *flags ? ~uint64_t{0} : 0;
    return BitsOfFlags(flags + first_key, problem_.keys - first_key);
  }

  Block BlockOf(const Tensor& tensor, int64_t count, bool as_depth) const {
    const Positions tokens = {count, offsets_};
    const Positions features = {tensor.shape.dim(-1)};
    return as_depth ? Block{tensor.data, tensor.dtype, features, tokens, Along::kLines}
                    : Block{tensor.data, tensor.dtype, tokens, features, Along::kDepth};
  }

  const Problem& problem_;
  T scale_;
  int bias_count_;
  int full_bias_ = -1;
  int64_t max_tiles_;
  uint32_t drop_below_;

  int64_t* tokens_;
  int64_t* key_limits_;  // A row sees no key from here on.
  int64_t* mask_offsets_;
  int64_t* bias_offsets_;
  uint32_t* dropout_states_;
  uint64_t* visible_;  // [row][tile]
  uint64_t* seen_;     // [tile], over all rows
  int64_t* offsets_;

  int64_t rows_ = 0;
  int64_t first_key_token_ = 0;
  Range keys_ = {};
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
