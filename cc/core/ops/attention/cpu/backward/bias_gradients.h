// The gradients of the biases. Each is the dlogits, summed over the axes that the bias broadcasts
// along.
#pragma once

#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/attention/cpu/backward/backward_schedule.h"
#include "cc/core/ops/attention/cpu/logit_terms.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Returns the biases whose gradients are wanted and must be summed from the dlogits. RowGradients
// handles a bias that is the same for all keys.
inline InlineVector<const LogitTerm*, kMaxBiases> TrainedBiases(const Call& call,
                                                                const Problem& p) {
  InlineVector<const LogitTerm*, kMaxBiases> trained;
  for (int b = 0; b < p.biases.size(); ++b) {
    if (p.BiasGradient(call, b) && p.biases[b].key_stride) trained.push_back(&p.biases[b]);
  }
  return trained;
}

// The sums of the biases' gradients, which all tasks add to. They start as zeros, and Finish adds
// up the chunks' copies into the op's outputs.
template <class T>
class BiasSums {
 public:
  struct Sums {
    const LogitTerm* bias;
    const Tensor* gradient;
    int64_t size, copies;
    T* data;
  };

  BiasSums(const Call& call, const Problem& p, const BackwardSchedule& schedule, Context& context) {
    for (const LogitTerm* bias : TrainedBiases(call, p)) {
      const Tensor* gradient = p.BiasGradient(call, static_cast<int>(bias - p.biases.begin()));
      Sums sums = {bias, gradient, gradient->shape.elements(),
                   schedule.IsShared(*bias) ? schedule.chunks.count() : 1};
      sums.data = InPlace(sums) ? gradient->as<T>() : context.arena.Take<T>(sums.copies, sums.size);
      FillWithZeros({AccumulatorOf(call.input(kQuery).dtype), {sums.copies, sums.size}, sums.data},
                    context);
      all_.push_back(sums);
    }
  }

  Span<const Sums> all() const { return all_.span(); }

  void Finish(Context& context) const {
    for (const Sums& sums : all_) {
      if (sums.copies > 1) Report(Route::kBiasCopies);
      if (!InPlace(sums)) SumCopies(sums.data, sums.copies, sums.size, *sums.gradient, context);
    }
  }

 private:
  static bool InPlace(const Sums& sums) {
    return sums.copies == 1 && SizeOf(sums.gradient->dtype) == sizeof(T);
  }

  InlineVector<Sums, kMaxBiases> all_;
};

// Adds one task's dlogits to the BiasSums. A bias with a row for each query is added to directly.
// Any other bias is shared by all bands, so a block's part is first summed here, and then added in
// the step's turn.
template <class T>
class BiasGradients {
 public:
  BiasGradients(const BiasSums<T>& sums, Terms terms, const Rows& rows, int64_t max_block,
                Arena& arena)
      : rows_(rows), problem_(rows.problem()) {
    for (const auto& each : sums.all()) {
      const bool is_own = each.bias - problem_.biases.begin() < problem_.own_biases;
      if (is_own != (terms == Terms::kOwn)) continue;
      const int64_t own_rows = each.bias->query_stride  ? 0
                               : each.bias->head_stride ? problem_.group
                                                        : 1;
      biases_.push_back({&each, own_rows, TakeMatrix<T>(arena, own_rows, max_block)});
    }
  }

  bool empty() const { return biases_.empty(); }

  void SelectRows(int64_t chunk) {
    for (Bias& bias : biases_) {
      bias.entry = bias.sums->data + (bias.sums->copies > 1 ? chunk * bias.sums->size : 0) +
                   problem_.BatchOffset(*bias.sums->bias, rows_.band().batch);
    }
  }

  void SelectKeys(Range keys) {
    keys_ = keys;
    for (const Bias& bias : biases_) Zero(bias.own, bias.own_rows);
  }

  // Returns where each line of the tile is summed for the first bias, or null if there are no
  // biases.
  T* const* RowsOfFirst(const Tile& tile) {
    if (empty()) return nullptr;
    for (int64_t line = 0; line < tile.rows.size(); ++line)
      rows_of_first_[line] = RowOf(biases_[0], tile, line);
    return rows_of_first_;
  }

  // Adds a tile's dlogits to the gradient of each bias from index `first` on.
  [[gnu::noinline]] void Add(const Tile& tile, Matrix<T> dlogits, int first) const {
    for (int i = first; i < biases_.size(); ++i) {
      for (int64_t line = 0; line < tile.rows.size(); ++line) {
        AddRow(dlogits.row(line), RowOf(biases_[i], tile, line), tile.keys.size(),
               kMaxBackwardStrip * biases_[i].sums->bias->query_stride);
      }
    }
  }

  // Adds the block's own sums to the BiasSums. Call it in the step's turn at the block.
  void FinishKeys() const {
    for (const Bias& bias : biases_) {
      for (int64_t member = 0; member < bias.own_rows; ++member) {
        Report(Route::kKeyBiasSums);
        const int64_t head = rows_.band().key_heads.begin * problem_.group + member;
        AddRow(bias.own.row(member), bias.entry + head * bias.sums->bias->head_stride + keys_.begin,
               keys_.size(), 0);
      }
    }
  }

 private:
  struct Bias {
    const typename BiasSums<T>::Sums* sums;
    int64_t own_rows;
    Matrix<T> own;
    T* entry;  // Where the step's batch entry starts in its copy.
  };

  TF_FUSED_INLINE T* RowOf(const Bias& bias, const Tile& tile, int64_t line) const {
    const int64_t row = tile.rows.begin + line;
    return bias.own_rows
               ? bias.own.row(rows_[row].head % bias.own_rows) + (tile.keys.begin - keys_.begin)
               : bias.entry + rows_.OffsetIn(*bias.sums->bias, row) + tile.keys.begin;
  }

  TF_FUSED_INLINE static void AddRow(const T* from, T* to, int64_t size, int64_t ahead) {
    ForEachVector<T>(size, [=](int64_t i, int64_t count) TF_FUSED_LAMBDA {
      PrefetchIntoL2(to + i, ahead);
      Store(to + i, Load(to + i, count) + Load(from + i), count);
    });
  }

  const Rows& rows_;
  const Problem& problem_;
  InlineVector<Bias, kMaxBiases> biases_;
  Range keys_ = {};
  T* rows_of_first_[kMaxBackwardStrip] = {};
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
