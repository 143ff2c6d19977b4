// The integer hash that decides which attention weights are dropped. It is part of the API
// (docs/numerics.md), and tf_fused/reference/_dropout.py must match it bit for bit. Its functions
// are constexpr so that CUDA kernels can call them too.
#pragma once

#include <cstdint>

namespace tf_fused::dropout {

// MurmurHash3's 32-bit finaliser. `Bits` is uint32_t or a vector of it.
template <class Bits>
[[gnu::always_inline]] constexpr Bits Mix(Bits x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

inline constexpr uint32_t kGoldenRatio = 0x9E3779B9u;

// Folds `word` into `state`, low half first.
constexpr uint32_t Absorb(uint32_t state, int64_t word) {
  const uint64_t bits = static_cast<uint64_t>(word);
  state = Mix((state + kGoldenRatio) ^ static_cast<uint32_t>(bits));
  return Mix((state + kGoldenRatio) ^ static_cast<uint32_t>(bits >> 32));
}

constexpr uint32_t SeedState(int64_t first, int64_t second) {
  return Absorb(Absorb(0, first), second);
}

// Returns the 32 random bits of one weight. `row_state` is Absorb(SeedState(...), row), where `row`
// is the flat index in [..., H, Lq]. Either argument may be a vector.
template <class State, class Key>
[[gnu::always_inline]] constexpr auto Draw(State row_state, Key key) {
  return Mix((key * kGoldenRatio) ^ row_state);
}

// The smallest draw for which a weight is kept.
constexpr uint32_t Threshold(double rate) { return static_cast<uint32_t>(rate * 4294967296.0); }

}  // namespace tf_fused::dropout
