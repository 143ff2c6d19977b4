// The forward pass's two products for decoding, where a few rows meet a long cache of keys and
// values, and memory sets the speed. Keys and values are read once, in place, and in the order of
// their addresses. To allow that, a band has many key heads, and a tile has all the band's rows.
// Vectors run along the features.
#pragma once

#include "cc/core/ops/attention/cpu/tile_product.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class Sum>
class DecodingProducts {
 public:
  using T = Sum;
  static constexpr Precision kPrecision = Precision::kFull;

  DecodingProducts(const Call& call, const Rows& rows, int64_t, int64_t, Arena& arena)
      : call_(call),
        rows_(rows),
        queries_(TakeMatrix<T>(arena, IsDecoding(rows.problem()) ? rows.capacity() : 0,
                               rows.problem().key_size)) {}

  // These methods do what those of PackedProducts (forward/packed_products.h) do.
  void SelectRows() const;
  void SelectKeys(Range, T finite_factor) { finite_factor_ = finite_factor; }
  void ComputeLogits(const Tile& tile, const Addends<T>& addends, Matrix<T> logits,
                     Lookahead&) const;
  void AddValues(const Tile& tile, Matrix<T> weights, Matrix<T> sums, Lookahead&) const;
  int64_t sum_columns() const { return rows_.problem().value_size; }
  void Settle(Matrix<T>) const {}

 private:
  const Call& call_;
  const Rows& rows_;
  Matrix<T> queries_;
  T finite_factor_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
