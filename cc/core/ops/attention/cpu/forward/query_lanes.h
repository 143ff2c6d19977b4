// The forward pass's transposed layout, in which the rows lie along the vectors and each key has a
// line. forward_parts.h explains the methods. It computes:
//
//   logits^T  = key @ query^T
//   sums^T   += value^T @ weights^T
//
// Keys and values are then left operands, which are broadcast from where they lie. A row's largest
// logit and its total stay in one lane, and no head size leaves a lane idle. Each logit has the
// same bits as in KeyLanes, which the backward pass relies on. This layout does not support a soft
// cap, a relative bias or exact rows.
#pragma once

#include "cc/core/ops/attention/cpu/forward/forward_parts.h"
#include "cc/core/ops/attention/cpu/forward/transposed_terms.h"
#include "cc/core/ops/attention/cpu/packed_keys.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class Number>
class QueryLanes {
 public:
  using T = Number;
  using Math = PlainMath<T>;
  static constexpr Precision kPrecision = Math::kPrecision;
  using Parts = ForwardParts<T, kPrecision>;

  QueryLanes(const Call& call, const ForwardSchedule& schedule, const Parts& parts, Arena& arena);

  int64_t sum_columns() const { return value_size_; }

  void SelectRows(bool has_new_terms);
  void Reset() const { std::fill_n(has_sums_, CeilDiv(parts_.rows.count(), kStrip), false); }
  void SelectKeys(Range keys, T finite_factor);
  void AttendTo(const Tile& tile, const TileWork<T>&);
  void Finish() const;
  bool Write(T factor, void* output, DType dtype) const;
  void Settle() const;

 private:
  static constexpr int kStrip = kPanelWidth<Math>;
  // A tile's keys are taken 64 at a time. Here that is called a *word*, since their mask fills one
  // 64-bit word. A word's logits take a third of L1.
  static constexpr int kWord = 64;
  using Bits = LaneOf<MaskOf<Vec<T>>>;
  static constexpr int kBits = 8 * sizeof(Bits);

  // Returns the part of `queries_` or `sums_` that starts at `row`, with a line for each feature.
  static Matrix<T> LinesOf(T* strips, int64_t features, int64_t row) {
    return {strips + row / kStrip * kStrip * features + row % kStrip, kStrip};
  }

  Tile ReadSights(Range rows, Range keys);
  void AttendToWord(const Tile& word, int64_t first_key, typename TransposedTerms<T>::Planes terms);
  void Hide(const Tile& word, int64_t first_key, T* largest) const;

  const Parts parts_;
  const Tensor& query_;
  const int64_t key_size_, value_size_;
  TransposedTerms<T> terms_;
  KeysAsRows<T> keys_, values_;
  // The transposed queries and sums. Each strip has a line of kStrip numbers for each feature.
  T *const queries_, *const sums_;
  // For each strip, whether its sums have been written yet.
  bool* const has_sums_;
  const Matrix<T> logits_;
  // For each row, a bit for each key of the current word that it sees. The 64 bits of a row are
  // spread over kWord / kBits lines.
  Bits* const sights_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
