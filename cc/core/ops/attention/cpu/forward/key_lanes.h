// The forward pass's general layout, in which the keys lie along the vectors. It supports every
// option. `Products` is PackedProducts or DecodingProducts, and forward_parts.h explains the
// methods.
#pragma once

#include "cc/core/ops/attention/cpu/forward/forward_parts.h"
#include "cc/core/ops/attention/cpu/forward_schedule.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class Products>
class KeyLanes {
 public:
  using T = typename Products::T;
  static constexpr Precision kPrecision = Products::kPrecision;
  using Parts = ForwardParts<T, kPrecision>;

  KeyLanes(const Call& call, const ForwardSchedule& schedule, const Parts& parts, Arena& arena)
      : parts_(parts),
        products_(call, parts.rows, schedule.strip(), schedule.blocks.step, arena),
        logits_(TakeMatrix<T>(arena, schedule.strip(), schedule.blocks.step)) {}

  int64_t sum_columns() const { return products_.sum_columns(); }

  void SelectRows(bool) { products_.SelectRows(); }
  void Reset() const { Zero(parts_.softmax.sums(), parts_.rows.count()); }
  void SelectKeys(Range keys, T finite_factor) { products_.SelectKeys(keys, finite_factor); }

  void AttendTo(const Tile& tile, const TileWork<T>& work) {
    if (work.needs_keys) {
      parts_.terms.Compute(tile, logits_, {}, [&](const Addends<T>& addends) {
        products_.ComputeLogits(tile, addends, logits_, parts_.lookahead);
      });
    }
    if (work.mixes) parts_.exact.Fill(work, logits_);
    parts_.visible.Hide(tile, logits_, -kInfinity<T>);
    parts_.softmax.Absorb(tile, logits_);
    if (!work.needs_values) return;
    if (work.mixes && parts_.rows.problem().hiding.zeroes) parts_.exact.Clear(work, logits_);
    parts_.dropout.Drop(tile, logits_);
    products_.AddValues(tile, logits_, parts_.softmax.sums(), parts_.lookahead);
  }

  void Finish() const { products_.Settle(parts_.softmax.sums()); }
  bool Write(T factor, void* output, DType dtype) const {
    return parts_.softmax.Write(parts_.rows, {0, parts_.rows.count()}, factor, output, dtype);
  }
  // There is nothing to move, because this layout keeps its sums in the softmax's state.
  void Settle() const {}

 private:
  const Parts parts_;
  Products products_;
  Matrix<T> logits_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
