// The forward pass's tiles with the rows along the vectors, and the keys down them:
//
//   logits^T  = key @ query^T
//   sums^T   += value^T @ weights^T
//
// Keys and values are then read by broadcast, where they lie. A row's largest logit and its total
// stay in one lane, and no head size leaves a lane idle. Each logit has the bits that it has with
// the keys along the vectors, which the backward pass relies on. This layout has no soft cap, no
// relative bias and no exact rows.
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
  // The keys of a tile go by in *words* of a mask, whose logits take a third of L1.
  static constexpr int kWord = 64;
  using Bits = LaneOf<MaskOf<Vec<T>>>;
  static constexpr int kBits = 8 * sizeof(Bits);

  // The lines of `queries_` or `sums_`, from a row on.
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
  // Strip by strip, with a line of kStrip for each feature.
  T *const queries_, *const sums_;
  // Whether a strip has sums yet.
  bool* const has_sums_;
  const Matrix<T> logits_;
  // A bit for each key of the word that a row sees, in as many lines as that takes.
  Bits* const sights_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
