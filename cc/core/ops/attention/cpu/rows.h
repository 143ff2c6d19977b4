// Defines the terms that attention's CPU kernels are written in, and finds rows in the tensors.
//
//   unit    One key head of one batch entry.
//   row     One query of one query head. A unit has a row for each query and each query head of
//           its group.
//   band    The rows that a task works on at a time.
//   block   The keys that a task takes at a time.
//   strip   The part of a band that is multiplied by a block at a time.
//   tile    The logits of one strip, for the keys of one block that it sees.
//   token   The index of a row in the flattened [..., Lq, H], or of a key in [..., Lk, Hk].
//
// In a tile, as in a bias or a mask, the keys lie along the vectors. Only forward/query_lanes.h
// transposes that. cpu/matmul/microkernel.h defines Math, word and panel.
#pragma once

#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/cpu/routes.h"
#include "cc/core/ops/attention/attention.h"
#include "cc/core/ops/attention/cpu/finite.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

using namespace attention;

inline int64_t UnitsOf(const Problem& p) { return p.batches * p.key_heads; }
inline int64_t RowsOf(const Problem& p) { return p.queries * p.group; }

// Whether the call is like a step of decoding, with so few rows for each key that packing the keys
// would cost more than the products.
inline bool IsDecoding(const Problem& p) { return RowsOf(p) <= 8; }

// Selects the ordinary biases, which visible keys get, or the hidden biases (see ../hiding.h).
enum class Terms { kOwn, kHidden };

// Calls visit(bias, is_shared) for each of these biases, in order. A shared bias is the same for
// all rows of a band, and is summed once for all of them.
template <class Visit>
void ForEachBias(const Problem& p, Terms terms, const Visit& visit) {
  // Without groups, a band has only one query head, unless it is decoding and takes several key
  // heads.
  const bool one_head = p.group == 1 && !IsDecoding(p);
  const int first = terms == Terms::kOwn ? 0 : p.own_biases;
  const int end = terms == Terms::kOwn ? p.own_biases : p.biases.size();
  bool all_shared = true;
  for (int b = first; b < end; ++b) {
    const LogitTerm& bias = p.biases[b];
    // Shared biases are summed first, and that must not change the rounding. So a bias counts as
    // shared only if all before it do, or if it is the second, since the first two commute.
    const bool is_shared = (all_shared || b == first + 1) && bias.query_stride == 0 &&
                           (bias.head_stride == 0 || one_head);
    all_shared &= is_shared;
    visit(bias, is_shared);
  }
}

// A range of rows in one or more key heads of a batch entry. Only decoding takes several heads.
struct Band {
  int64_t batch;
  Range key_heads;
  Range rows;

  static Band OfUnit(const Problem& p, int64_t unit, Range rows) {
    const int64_t key_head = unit % p.key_heads;
    return {unit / p.key_heads, {key_head, key_head + 1}, rows};
  }
  // The token of `key` in the band's first key head.
  int64_t KeyToken(const Problem& p, int64_t key) const {
    return (batch * p.keys + key) * p.key_heads + key_heads.begin;
  }
};

// The rows and keys of a tile. A matrix that goes with a tile starts at its first row and key. A
// row of such a matrix is called a line, to tell its index from the row's index in the band.
struct Tile {
  Range rows;  // Counted within the band.
  Range keys;
  // Whether every row sees every key.
  bool whole;

  bool hidden() const { return keys.size() <= 0; }
};

// Describes some tokens of `size` features as a Block for packing. It assumes that a Lookahead has
// prefetched them.
inline Block BlockOf(const void* data, DType dtype, Positions tokens, int64_t size,
                     bool tokens_are_depth) {
  return tokens_are_depth ? Block{data, dtype, {size}, tokens, Along::kLines, true}
                          : Block{data, dtype, tokens, {size}, Along::kDepth, true};
}

// Where each row of a band lies in the tensors.
class Rows {
 public:
  struct Row {
    int64_t query;
    int64_t head;
    // The row's index in the flattened [..., Lq, H].
    int64_t token;
  };

  Rows(const Problem& problem, int64_t capacity, Arena& arena)
      : problem_(problem),
        capacity_(capacity),
        rows_(arena.Take<Row>(capacity)),
        offsets_(arena.Take<int64_t>(capacity)) {}

  void Select(const Band band) {
    band_ = band;
    const int64_t group = problem_.group, heads = problem_.heads;
    const int64_t first_query = band.batch * problem_.queries;
    Row* next = rows_;
    for (int64_t key_head = band.key_heads.begin; key_head < band.key_heads.end; ++key_head) {
      int64_t query = band.rows.begin / group, member = band.rows.begin % group;
      for (int64_t left = band.rows.size(); left > 0; --left) {
        const int64_t head = key_head * group + member;
        *next++ = {query, head, (first_query + query) * heads + head};
        if (++member == group) member = 0, ++query;
      }
    }
    count_ = next - rows_;
  }

  const Problem& problem() const { return problem_; }
  const Band& band() const { return band_; }
  int64_t capacity() const { return capacity_; }
  int64_t count() const { return count_; }
  const Row& operator[](int64_t row) const { return rows_[row]; }

  // Where a row starts in a bias or the mask, from the start of its batch entry.
  int64_t OffsetIn(const LogitTerm& term, int64_t row) const {
    return rows_[row].head * term.head_stride + rows_[row].query * term.query_stride;
  }

  // Describes the band's rows of a tensor shaped like the query or the output, for packing. The
  // result is valid until the next call.
  Block In(const Tensor& tensor, bool rows_are_depth = false) const {
    const int64_t size = tensor.shape.dim(-1), count = count_;
    for (int64_t row = 0; row < count; ++row) offsets_[row] = rows_[row].token * size;
    return BlockOf(tensor.data, tensor.dtype, {count, offsets_}, size, rows_are_depth);
  }

  // Writes factor(row) * sums[row] to `rows` of a tensor shaped like the query or the output, and
  // returns whether all those sums were finite.
  template <class T, class Factor>
  [[gnu::noinline]] bool Write(const Range rows, const Matrix<T> sums, const Factor factor,
                               void* data, DType dtype, const int64_t size) const {
    const Row* const table = rows_;
    Vec<T> probe = {};
    WithOperandType<PlainMath<T>>(dtype, [&](auto tag) TF_FUSED_LAMBDA {
      auto* const tensor = static_cast<TF_FUSED_TYPE_OF(tag)*>(data);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        auto* const to = tensor + table[row].token * size;
        const T* const from = sums.row(row);
        const Vec<T> times = Splat<T>(factor(row));
        Vec<T> own = {};
        ForEachVector<T>(size, [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
          const Vec<T> sum = Load(from + i);
          own += Probe(sum);
          Store(to + i, sum * times, count);
        });
        probe += own;
      }
    });
    return SumOfLanes(probe) == 0;
  }

 private:
  const Problem& problem_;
  int64_t capacity_;
  Row* rows_;
  int64_t* offsets_;
  Band band_ = {};
  int64_t count_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
