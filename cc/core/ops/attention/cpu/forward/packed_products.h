// The forward pass's two products, on packed blocks of keys and values.
#pragma once

#include "cc/core/ops/attention/cpu/packed_keys.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class Math>
class PackedProducts {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;
  static constexpr Precision kPrecision = Math::kPrecision;

  PackedProducts(const Call& call, const Rows& rows, int64_t max_strip, int64_t max_block,
                 Arena& arena)
      : query_(call.input(kQuery)),
        rows_(rows),
        queries_(TakeMatrix<Word>(arena, rows.capacity(), WordsFor<Math>(rows.problem().key_size))),
        keys_(rows, call.input(kKey), max_block, arena),
        values_(rows, call.input(kValue), max_strip, max_block, arena) {}

  void SelectRows() const { PackRows<Math>(rows_.In(query_), queries_); }
  // Packs a block. If `finite_factor` is not 0, the values are replaced by that times their finite
  // part.
  void SelectKeys(Range keys, T finite_factor) {
    keys_.Pack(keys);
    values_.Pack(keys, finite_factor);
  }

  void ComputeLogits(const Tile& tile, const Addends<T>& addends, Matrix<T> logits,
                     Lookahead& lookahead) const {
    keys_.Multiply(tile, queries_, &addends, logits, lookahead);
  }
  void AddValues(const Tile& tile, Matrix<T> weights, Matrix<T> sums, Lookahead& lookahead) const {
    values_.MultiplyAdd(tile, weights, sums, lookahead);
  }

  // The columns that the matrix of sums must have.
  int64_t sum_columns() const { return values_.sum_columns(); }
  // Leaves one sum for each feature, where KeysAsDepth has kept two.
  void Settle(Matrix<T> sums) const { values_.Settle(sums, rows_.count()); }

 private:
  const Tensor& query_;
  const Rows& rows_;
  Matrix<Word> queries_;
  KeysAsColumns<Math> keys_;
  KeysAsDepth<Math> values_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
