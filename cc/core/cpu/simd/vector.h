// The vector types and operations that the CPU kernels are written in: compiler vector extensions,
// plus intrinsics for the few operations that those lack. A lane is one element of a vector.
//
// A kernel is compiled once for each instruction set, with TF_FUSED_ISA naming its namespace. The
// compiler is told not to fuse a * b + c, so a fused multiply-add happens only through Fma.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
// GCC 12 warns of uninitialised variables where the intrinsics leave a register undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TF_FUSED_INLINE [[gnu::always_inline]] inline
#define TF_FUSED_LAMBDA __attribute__((always_inline))
// Unrolls the next loop. An array of vectors stays in registers only if all loops over it unroll.
#define TF_FUSED_UNROLL _Pragma("GCC unroll 32")

namespace tf_fused::cpu::TF_FUSED_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int kCount>
struct VectorType {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kLanes<T>>
using Vec = typename VectorType<T, kCount>::Type;

template <class V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(LaneOf<V>);
// The signed integer vector that comparing two V gives.
template <class V>
using MaskOf = decltype(V{} < V{});

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class To, class From>
TF_FUSED_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Hides from the optimiser where `x` came from, so that it neither loads `x` again nor drops it.
template <class V>
TF_FUSED_INLINE void KeepInRegister(V& x) {
#if defined(TF_FUSED_EMULATED_VECTORS)
  asm volatile("" : "+m"(x));
#elif defined(__x86_64__)
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+w"(x));
#endif
}

// Returns a vector with `x` in every lane. Subtracting zero changes no x, not even -0, so the
// compiler emits only a broadcast.
template <class T>
TF_FUSED_INLINE Vec<T> Splat(T x) {
  return x - Vec<T>{};
}

// Returns the vector {0, 1, 2, ...}.
template <class V>
TF_FUSED_INLINE V LaneIndices() {
  V indices = {};
  TF_FUSED_UNROLL
  for (int i = 0; i < kLanesOf<V>; ++i) indices[i] = static_cast<LaneOf<V>>(i);
  return indices;
}

// a * b + c, with one rounding where the instruction set has a fused multiply-add.
template <class V>
TF_FUSED_INLINE V Fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<LaneOf<V>, float>;
#if defined(__AVX512F__)
  if constexpr (kFloat) return _mm512_fmadd_ps(a, b, c);
  if constexpr (!kFloat) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (kFloat) return _mm256_fmadd_ps(a, b, c);
  if constexpr (!kFloat) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (kFloat) return vfmaq_f32(c, a, b);
  if constexpr (!kFloat) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// Like Fma, but it keeps `sum` in its register. With few registers GCC would otherwise overwrite a
// factor, and then move and spill the sums of an unrolled loop.
template <class V>
TF_FUSED_INLINE V Accumulate(V a, V b, V sum) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<LaneOf<V>, float>) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
#endif
  return Fma(a, b, sum);
}

// Larger and Smaller are the maximum and the minimum in each lane. Both give `b` if either is NaN.
template <class V>
TF_FUSED_INLINE V Larger(V a, V b) {
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<V, Vec<float>>;
#if defined(__AVX512F__)
  if constexpr (kFloat) return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  if constexpr (kFloat) return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
  if constexpr (kFloat) return _mm_max_ps(a, b);
#endif
  return a > b ? a : b;
}
template <class V>
TF_FUSED_INLINE V Smaller(V a, V b) {
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<V, Vec<float>>;
#if defined(__AVX512F__)
  if constexpr (kFloat) return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  if constexpr (kFloat) return _mm256_min_ps(a, b);
#elif defined(__x86_64__)
  if constexpr (kFloat) return _mm_min_ps(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
TF_FUSED_INLINE V Abs(V x) {
  return BitCast<V>(BitCast<MaskOf<V>>(x) & ~BitCast<MaskOf<V>>(-V{}));
}

// Lane i comes from `set` if bit i of `bits` is set, and otherwise from `clear`.
template <class V>
TF_FUSED_INLINE V SelectByBits(uint64_t bits, V set, V clear) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<LaneOf<V>, float>) {
    return _mm512_mask_blend_ps(static_cast<__mmask16>(bits), clear, set);
  } else {
    return _mm512_mask_blend_pd(static_cast<__mmask8>(bits), clear, set);
  }
#else
  using Mask = MaskOf<V>;
  const Mask lane_bits = (Mask{} + 1) << LaneIndices<Mask>();
  return (lane_bits & static_cast<LaneOf<Mask>>(bits & 0xFFFF)) == lane_bits ? set : clear;
#endif
}

// A word whose lowest `count` bits are set. `count` may be negative, or over 64.
TF_FUSED_INLINE uint64_t LowBits(int64_t count) {
  return count >= 64 ? ~uint64_t{0} : count <= 0 ? 0 : (uint64_t{1} << count) - 1;
}

// Lane i of the result is lane Pattern::Source(i) of a and b laid end to end.
template <class Pattern, class V, int... kLane>
TF_FUSED_INLINE V Shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::Source(kLane)...);
#else
  return __builtin_shuffle(a, b, MaskOf<V>{Pattern::Source(kLane)...});
#endif
}
template <class Pattern, class V>
TF_FUSED_INLINE V Shuffle(V a, V b) {
  return Shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

// A Shuffle pattern that exchanges lanes that are kDistance apart.
template <int kDistance>
struct SwapLanes {
  static constexpr int Source(int lane) { return lane ^ kDistance; }
};

// Combines all lanes in a fixed order and leaves the result in each.
template <class V, class Combine, int kDistance = kLanesOf<V> / 2>
TF_FUSED_INLINE V Reduce(V x, Combine combine) {
  x = combine(x, Shuffle<SwapLanes<kDistance>>(x, x));
  if constexpr (kDistance > 1) x = Reduce<V, Combine, kDistance / 2>(x, combine);
  return x;
}
template <class V>
TF_FUSED_INLINE LaneOf<V> SumOfLanes(V x) {
  return Reduce(x, [](V a, V b) TF_FUSED_LAMBDA { return a + b; })[0];
}
template <class V>
TF_FUSED_INLINE LaneOf<V> LargestLane(V x) {
  return Reduce(x, [](V a, V b) TF_FUSED_LAMBDA { return Larger(a, b); })[0];
}

// A Shuffle pattern that alternates the lanes of two vectors of kCount lanes, starting at lane
// kFirst of each.
template <int kCount, int kFirst>
struct Zip {
  static constexpr int Source(int lane) { return kFirst + lane / 2 + lane % 2 * kCount; }
};

// A Shuffle pattern that takes every second lane, starting at lane kFirst.
template <int kFirst>
struct EveryOther {
  static constexpr int Source(int lane) { return kFirst + 2 * lane; }
};

// A Shuffle pattern that cuts two vectors into groups of kWidth lanes, and interleaves their even
// groups, or with kOdd their odd ones.
template <int kCount, int kWidth, bool kOdd>
struct InterleaveGroups {
  static constexpr int Source(int lane) {
    return (lane & ~kWidth) + (lane & kWidth ? kCount : 0) + (kOdd ? kWidth : 0);
  }
};

// Reduces kCount vectors at once: lane i of the result combines all lanes of x[i]. That holds for
// each i below both kCount and the number of lanes.
template <int kCount, int kWidth = 1, class V, class Combine>
TF_FUSED_INLINE V ReduceEach(const V* x, Combine combine) {
  constexpr int kAll = kLanesOf<V>;
  if constexpr (kWidth == kAll) {
    return x[0];
  } else {
    V halved[(kCount + 1) / 2];
    TF_FUSED_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const V even = x[i], odd = x[i + 1 < kCount ? i + 1 : i];
      halved[i / 2] = combine(Shuffle<InterleaveGroups<kAll, kWidth, false>>(even, odd),
                              Shuffle<InterleaveGroups<kAll, kWidth, true>>(even, odd));
    }
    return ReduceEach<(kCount + 1) / 2, 2 * kWidth>(halved, combine);
  }
}
template <int kCount, class V>
TF_FUSED_INLINE V SumEach(const V* x) {
  return ReduceEach<kCount>(x, [](V a, V b) TF_FUSED_LAMBDA { return a + b; });
}

// Transposes the square matrix `rows` in place, by exchanging ever smaller off-diagonal blocks.
template <class V, int kWidth = kLanesOf<V> / 2>
TF_FUSED_INLINE void Transpose(V (&rows)[kLanesOf<V>]) {
  constexpr int kCount = kLanesOf<V>;
  TF_FUSED_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i & kWidth) continue;
    const V upper = rows[i];
    const V lower = rows[i | kWidth];
    rows[i] = Shuffle<InterleaveGroups<kCount, kWidth, false>>(upper, lower);
    rows[i | kWidth] = Shuffle<InterleaveGroups<kCount, kWidth, true>>(upper, lower);
  }
  if constexpr (kWidth > 1) Transpose<V, kWidth / 2>(rows);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
