// The rules for keys that are hidden by a finite number, such as -1e9, as stock programs do it.
// They are constexpr so that the CPU and CUDA kernels can share them.
//
// A hidden key is one that the mask, the window or the segment ids rule out. If the call has
// *hidden biases*, such a key stays in the softmax, and the sum of those biases is its logit. A
// *faint* key is a visible key that the caller marks as having a very low logit. The caller
// promises that no hidden or faint key's logit is over the *ceiling*.
//
// In a row whose other logits are far enough above the ceiling, those keys have weights of exactly
// 0, and are skipped. Any other row is called *exact*, and is computed again with them.
#pragma once

#include <limits>

namespace tf_fused::attention {

struct Hiding {
  // Whether hidden keys stay in the softmax. If not, the next two are false.
  bool stays = false;
  // Whether the hidden biases are added to a hidden key's ordinary logit, instead of replacing it.
  bool adds = false;
  // Whether a hidden key's weight becomes 0 after the softmax.
  bool zeroes = false;

  // Whether a hidden key's logit is independent of the query, the key and the ordinary biases.
  constexpr bool replaces() const { return stays && !adds; }
};

// For every x of at least this, exp(-x) rounds to exactly 0, even where subnormals are kept.
template <class T>
inline constexpr T kVanishingGap = sizeof(T) == 4 ? 110 : 750;

// Whether a row may skip all keys whose logits are under the ceiling. `largest` and `total` are the
// row's statistics. The answer is the same whether or not they include those keys, which cannot
// raise the largest logit that far above the ceiling.
//
// The test subtracts the largest logit, as the softmax does, so rounding keeps the order at any
// magnitude. `ceiling + gap` could round back to the ceiling. A NaN gives false.
template <class T>
constexpr bool Outweighs(T largest, T total, T ceiling) {
  return total == 0 ? ceiling < std::numeric_limits<T>::lowest()
                    : ceiling - largest < -kVanishingGap<T>;
}

}  // namespace tf_fused::attention
