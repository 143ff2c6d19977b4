// Hiding by finite numbers, as stock programs do it. Being constexpr, this serves the CPU and CUDA.
//
// With hidden biases, a hidden key stays in the softmax, and their sum is its logit. The caller
// promises that no hidden or faint key's logit is over the *ceiling*. A row whose other logits rise
// far enough above that gives those keys weights of exactly 0, and skips them. Any other row is
// *exact*: it is computed again, with them.
#pragma once

#include <limits>

namespace tf_fused::attention {

struct Hiding {
  // Whether hidden keys stay in the softmax. If not, the next two are false.
  bool stays = false;
  // Whether a hidden key keeps its own logit, beside the hidden biases.
  bool adds = false;
  // Whether a hidden key's weight becomes 0 after the softmax.
  bool zeroes = false;

  // Whether a hidden key's logit owes nothing to the query, the key and the ordinary biases.
  constexpr bool replaces() const { return stays && !adds; }
};

// exp(-x) is exactly 0 from here on, even among the subnormal numbers.
template <class T>
inline constexpr T kVanishingGap = sizeof(T) == 4 ? 110 : 750;

// Whether a row with these statistics may skip whatever is under the ceiling. The skipped keys
// cannot raise a largest logit that far, so the statistics with them give the same answer.
//
// The softmax subtracts the largest logit, and so does this: rounding then keeps the order at any
// magnitude, where `ceiling + gap` would round back to the ceiling. A NaN gives false.
template <class T>
constexpr bool Outweighs(T largest, T total, T ceiling) {
  return total == 0 ? ceiling < std::numeric_limits<T>::lowest()
                    : ceiling - largest < -kVanishingGap<T>;
}

}  // namespace tf_fused::attention
