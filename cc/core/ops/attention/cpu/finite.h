// Helpers that separate finite numbers from infinities and NaNs. A weight of zero does not hide
// those from a product, because zero times either is NaN. So where keys can be hidden, kernels
// multiply an operand's finite part, and add the rest only for the rows that see it.
#pragma once

#include "cc/core/cpu/matmul/microkernel.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class V>
TF_FUSED_INLINE V FinitePart(V x) {
  return Abs(x) < kInfinity<LaneOf<V>> ? x : 0;
}
template <class V>
TF_FUSED_INLINE V NonFinitePart(V x) {
  return Abs(x) < kInfinity<LaneOf<V>> ? 0 : x;
}

// Returns zero in the lanes where x is finite, and NaN in the others. A sum of such probes is zero
// only if all their inputs were finite.
template <class V>
TF_FUSED_INLINE V Probe(V x) {
  return x - x;
}

// Applies `change` to the numbers in a vector of packed words, and returns them packed again.
template <class Math, class Change>
TF_FUSED_INLINE auto ChangeTerms(Vec<typename Math::Word> words, const Change& change) {
  if constexpr (Math::kDepthPerWord == 2) {
    const auto changed = [&](Words bits) {
      return BitCast<Words>(change(BitCast<Vec<float>>(bits)));
    };
    return changed(words << 16) >> 16 | (changed(words & 0xFFFF0000) & 0xFFFF0000);
  } else {
    return change(words);
  }
}

// Sets to = factor * the finite part of `from`. The factor must be a power of two, so that nothing
// is rounded.
template <class Math>
void CopyFinite(const typename Math::Word* from, typename Math::Word* to, int64_t words,
                typename Math::Sum factor = 1) {
  using V = Vec<typename Math::Word>;
  for (int64_t i = 0; i < words; i += kLanesOf<V>) {
    StoreBits(to + i, ChangeTerms<Math>(LoadBits<V>(from + i),
                                        [=](auto x) { return FinitePart(x) * factor; }));
  }
}

template <class Math>
bool IsFinite(Matrix<typename Math::Word> matrix, int64_t rows, int64_t words) {
  using V = Vec<typename Math::Word>;
  using Bits = MaskOf<Vec<typename Math::Sum>>;
  Bits found = {};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < words; i += kLanesOf<V>) {
      found |= BitCast<Bits>(ChangeTerms<Math>(LoadBits<V>(matrix.row(row) + i, words - i),
                                               [](auto x) { return Probe(x); }));
    }
  }
  return Reduce(found, [](Bits a, Bits b) { return a | b; })[0] == 0;
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
