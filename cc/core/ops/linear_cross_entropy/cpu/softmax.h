// The softmax of one token's logits, a block of words at a time, and its gradient.
#pragma once

#include <cmath>

#include "cc/core/cpu/simd/storage.h"
#include "cc/core/cpu/simd/transcendental.h"
#include "cc/core/ops/linear_cross_entropy/linear_cross_entropy.h"

namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy {

// What a token's loss and prediction need to know of one block of its logits.
template <class T>
struct Summary {
  T largest;
  // The sum of exp(logit - largest).
  T total;
  // The sum of (largest - logit) / V, for label smoothing.
  T shortfall;
  // The position in the block of the first largest logit.
  T first;
};

// The same summary for all of a token's logits.
struct RowSummary {
  double largest, total, shortfall;
  int64_t first;
};

// The numbers from which the gradients of a token's logits follow. Each gradient is scale *
// exp(logit - largest) - spread, and that of the label is smaller by `at_label`.
template <class T>
struct RowGradient {
  T largest, scale, spread, at_label;
};

template <class T>
class Softmax {
 public:
  explicit Softmax(const linear_cross_entropy::Problem& problem)
      : cap_(static_cast<T>(problem.soft_cap)),
        inverse_cap_(static_cast<T>(problem.soft_cap ? 1 / problem.soft_cap : 0)),
        smoothing_(problem.smoothing),
        share_(1.0 / Max(1, problem.words)) {}

  // Turns a row of products into logits, in place, and returns their summary. `row` and `bias` are
  // padded to whole vectors, and the row's padding becomes -inf.
  Summary<T> Summarize(T* row, const T* bias, int64_t size) const {
    const T largest = cap_ ? MakeLogits<true>(row, bias, size) : MakeLogits<false>(row, bias, size);
    // A bias of -inf bans a word. If a whole block is banned, its terms must be 0 and not NaN.
    const T shift = largest == -kInfinity<T> ? 0 : largest;
    const Vec<T> share = Splat(static_cast<T>(share_)), none = Splat(static_cast<T>(size));
    Vec<T> total = {}, shortfall = {}, first = none, index = LaneIndices<Vec<T>>();
    ForEachVector<T>(size, [&](int64_t j, int64_t count) TF_FUSED_LAMBDA {
      const Vec<T> shifted = Load(row + j) - shift;
      total += Exp(shifted);
      shortfall = Fma(Padded(-shifted, count, 0), share, shortfall);
      first = Smaller(Load(row + j) == largest ? index : none, first);
      index += kLanes<T>;
    });
    return {largest, SumOfLanes(total), SumOfLanes(shortfall), -LargestLane(-first)};
  }

  // Merges the summaries of a token's blocks. That of block b is summaries[b * stride].
  RowSummary Merge(const Summary<T>* summaries, int64_t stride, Partition blocks) const {
    RowSummary row = {-kInfinity<double>, 0, 0, 0};
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const Summary<T>& block = summaries[b * stride];
      if (!(block.largest > row.largest)) continue;
      row.largest = block.largest;
      row.first = blocks[b].begin + static_cast<int64_t>(block.first);
    }
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const Summary<T>& block = summaries[b * stride];
      const double gap = row.largest - block.largest;
      row.total += block.total * std::exp(-gap);
      row.shortfall += block.shortfall + gap * blocks[b].size() * share_;
    }
    return row;
  }

  // Returns a token's loss. Every term is measured from the largest logit, so an offset that all
  // logits share costs no digits.
  double Loss(const RowSummary& row, T label_logit) const {
    // A term whose factor is 0 is left out, because a banned word can make it infinite.
    return std::log(row.total) +
           (smoothing_ < 1 ? (1 - smoothing_) * (row.largest - label_logit) : 0) +
           (smoothing_ > 0 ? smoothing_ * row.shortfall : 0);
  }

  RowGradient<T> Gradient(const RowSummary& row, T factor) const {
    return {static_cast<T>(row.largest), static_cast<T>(factor / row.total),
            static_cast<T>(factor * smoothing_ * share_),
            static_cast<T>(factor * (1 - smoothing_))};
  }

  // Writes the gradients of a row's logits before the cap, padded with zeros, and adds them to
  // `sums`. `label` counts from the start of the block, and may lie outside it.
  template <class S>
  void Differentiate(const T* logits, int64_t size, RowGradient<T> row, int64_t label, S* gradients,
                     T* sums) const {
    const Vec<T> target = Splat(static_cast<T>(Clamp(label, -1, size)));
    const Vec<T> off_label = Splat(row.spread), on_label = Splat(row.spread + row.at_label);
    const T cap = cap_, inverse_cap = inverse_cap_;
    Vec<T> index = LaneIndices<Vec<T>>();
    ForEachVector<T>(size, [&](int64_t j, int64_t count) TF_FUSED_LAMBDA {
      const Vec<T> z = Load(logits + j);
      Vec<T> gradient = Exp(z - row.largest) * row.scale - (index == target ? on_label : off_label);
      // Multiply by the cap's slope, 1 - tanh^2. It is exactly 0 at the cap and for a banned word.
      if (cap) gradient *= Larger(Vec<T>{}, (cap - z) * inverse_cap * ((cap + z) * inverse_cap));
      gradient = Padded(gradient, count, 0);
      Store(gradients + j, gradient);
      Store(sums + j, Load(sums + j) + gradient);
      index += kLanes<T>;
    });
  }

 private:
  TF_FUSED_INLINE static Vec<T> Padded(Vec<T> x, int64_t count, T padding) {
    return count >= kLanes<T> ? x : SelectByBits(LowBits(count), x, Splat(padding));
  }

  // Adds the bias and applies the cap, in place. Returns the largest logit that is not NaN.
  template <bool kCapped>
  TF_FUSED_INLINE T MakeLogits(T* row, const T* bias, int64_t size) const {
    const T cap = cap_, inverse_cap = inverse_cap_;
    Vec<T> largest = Splat(-kInfinity<T>);
    ForEachVector<T>(size, [&](int64_t j, int64_t count) TF_FUSED_LAMBDA {
      const Vec<T> offset = Load(bias + j);
      Vec<T> z = Load(row + j) + offset;
      if constexpr (kCapped) {
        z = offset == -kInfinity<T> ? z : cap * Tanh<Precision::kFull>(z * inverse_cap);
      }
      z = Padded(z, count, -kInfinity<T>);
      Store(row + j, z);
      largest = Larger(z, largest);
    });
    return LargestLane(largest);
  }

  T cap_, inverse_cap_;
  double smoothing_;
  // 1 / V, where V is the number of words.
  double share_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy
