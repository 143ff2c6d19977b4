// Logit terms: what turns a product into a logit. Both directions use this code, so the backward
// pass recomputes the forward's logits bit for bit.
//
//   logit = scale * product + (the biases that all of a band's rows share) + each other bias
#pragma once

#include "cc/core/ops/attention/cpu/rows.h"
#include "cc/core/ops/attention/cpu/tile_product.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class T>
class LogitTerms {
 public:
  LogitTerms(const Rows& rows, int64_t max_strip, int64_t max_block, Arena& arena)
      : rows_(rows),
        problem_(rows.problem()),
        shared_sum_(arena.Take<T>(RoundUp(max_block, kLanes<T>))) {
    // A band has one query head if there are no groups, and if it has one key head.
    const bool one_head = problem_.group == 1 && !IsDecoding(problem_);
    for (const LogitTerm& bias : problem_.biases) {
      if (bias.query_stride == 0 && (bias.head_stride == 0 || one_head)) {
        shared_.push_back({&bias});
      } else {
        per_row_.push_back({&bias, TakeMatrix<T>(arena, max_strip, max_block)});
        of_rows_.push_back({arena.Take<const T*>(max_strip)});
      }
    }
  }

  void SelectRows() {
    for (auto* biases : {&shared_, &per_row_}) {
      for (Bias& bias : *biases) bias.entry = problem_.BatchOffset(*bias.term, rows_.band().batch);
    }
  }

  void SelectKeys(Range keys) {
    first_key_ = keys.begin;
    T* const sum = shared_sum_;
    for (int64_t i = 0; i < keys.size(); i += kLanes<T>) Store(sum + i, Vec<T>{});
    for (const Bias& bias : shared_) {
      ReadRow(bias, 0, keys, 0, [=](int64_t i, Vec<T> x) { Store(sum + i, Load(sum + i) + x); });
    }
  }

  // They last until the next call.
  Addends<T> For(const Tile& tile) {
    for (int i = 0; i < per_row_.size(); ++i) Locate(per_row_[i], tile, of_rows_[i]);
    return {static_cast<T>(problem_.scale), shared_sum_ + tile.keys.begin - first_key_,
            of_rows_.span()};
  }

 private:
  struct Bias {
    const LogitTerm* term;
    // For its rows of a tile, where they cannot be read in place.
    Matrix<T> copy;
    int64_t entry;  // Where the band's batch entry starts.
  };

  [[gnu::noinline]] void Locate(const Bias& bias, const Tile tile,
                                typename Addends<T>::OfRows& located) const {
    const Tensor& tensor = *bias.term->tensor;
    // A pair bias is seldom in L2, and is asked for one strip early.
    const int64_t queries = rows_[tile.rows.end - 1].query - rows_[tile.rows.begin].query + 1;
    const int64_t ahead = queries * bias.term->query_stride;
    const bool fits = SizeOf(tensor.dtype) == sizeof(T) && bias.term->key_stride;
    // A last vector may run into the next row, but not past the tensor.
    const int64_t last_start =
        tensor.shape.elements() - tile.keys.begin - RoundUp(tile.keys.size(), kLanes<T>);
    Report(fits ? Route::kBiasInPlace : Route::kBiasCopied);
    located.ahead = fits ? ahead : 0;
    const LogitTerm& term = *bias.term;
    const int64_t entry = bias.entry;
    const T** const starts = located.starts;
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      const int64_t start = entry + rows_.OffsetIn(term, tile.rows.begin + line);
      if (__builtin_expect(fits && start <= last_start, 1)) {
        starts[line] = tensor.as<T>() + start + tile.keys.begin;
        continue;
      }
      T* const copy = bias.copy.row(line);
      ReadRow(bias, tile.rows.begin + line, tile.keys, ahead,
              [=](int64_t i, Vec<T> x) { Store(copy + i, x); });
      starts[line] = copy;
    }
  }

  // Calls use(position among the keys, vector).
  template <class Use>
  TF_FUSED_INLINE void ReadRow(const Bias& bias, int64_t row, Range keys, int64_t ahead,
                               const Use& use) const {
    const LogitTerm& term = *bias.term;
    WithStorageTypeOf<T>(term.tensor->dtype, [&](auto tag) TF_FUSED_LAMBDA {
      const auto* from =
          term.tensor->as<TF_FUSED_TYPE_OF(tag)>() + bias.entry + rows_.OffsetIn(term, row);
      if (term.key_stride == 0) {
        for (int64_t i = 0; i < keys.size(); i += kLanes<T>) use(i, Splat(LoadScalar<T>(from)));
        return;
      }
      ForEachVector<T>(keys.size(), [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
        PrefetchIntoL2(from + keys.begin + i, ahead);
        use(i, LoadAs<T>(from + keys.begin + i, count));
      });
    });
  }

  const Rows& rows_;
  const Problem& problem_;
  InlineVector<Bias, kMaxBiases> shared_, per_row_;
  InlineVector<typename Addends<T>::OfRows, kMaxBiases> of_rows_;
  T* shared_sum_;
  int64_t first_key_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
