// A weight of zero does not hide an infinity or a NaN from a product. So where keys can be hidden,
// an operand's finite part is multiplied, and the rest is added only where it is seen.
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

// Zero in the lanes where x is finite, and NaN in the others. So is a sum of these.
template <class V>
TF_FUSED_INLINE V Probe(V x) {
  return x - x;
}

// Calls change(numbers) for each term of a vector of packed words, and packs the results again.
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

// to = factor * the finite part of `from`. The factor is a power of two.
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
