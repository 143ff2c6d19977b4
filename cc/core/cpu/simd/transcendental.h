// exp, tanh and sigmoid on vectors. A NaN argument gives NaN. The float32 coefficients are minimax
// fits of the relative error, constrained to be exact at zero.
#pragma once

#include "cc/core/cpu/simd/vector.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

template <class T>
inline constexpr T kLog2E = static_cast<T>(1.4426950408889634);

// coefficients[0] + coefficients[1] * x + ...
template <class T, int kCount>
TF_FUSED_INLINE Vec<T> Polynomial(Vec<T> x, const T (&coefficients)[kCount]) {
  Vec<T> sum = Splat(coefficients[kCount - 1]);
  TF_FUSED_UNROLL
  for (int i = kCount - 2; i >= 0; --i) sum = Fma(sum, x, Splat(coefficients[i]));
  return sum;
}

// Adding kShifter to x rounds x to an integer, and leaves that integer plus the exponent's bias in
// the lowest bits of the sum.
template <class T>
inline constexpr T kShifter = T{1.5} * (int64_t{1} << (std::numeric_limits<T>::digits - 1)) +
                              (std::numeric_limits<T>::max_exponent - 1);

// Returns 2^round(x) for shifted = x + kShifter. The least x allowed is minus the exponent's bias,
// which gives 0.
template <class V>
TF_FUSED_INLINE V PowerFrom(V shifted) {
  using Bits = Vec<std::conditional_t<sizeof(LaneOf<V>) == 4, uint32_t, uint64_t>>;
  return BitCast<V>(BitCast<Bits>(shifted) << (std::numeric_limits<LaneOf<V>>::digits - 1));
}

// Splits x into an integer n and a fraction in [-0.5, 0.5]. Returns the fraction, and sets `power`
// to 2^n.
template <class V>
TF_FUSED_INLINE V SplitExponent(V x, V& power) {
  const V shifted = x + kShifter<LaneOf<V>>;
  power = PowerFrom(shifted);
  return x - (shifted - kShifter<LaneOf<V>>);
}

// 2^fraction - 1 for a fraction in [-0.5, 0.5], by Taylor's series.
TF_FUSED_INLINE Vec<double> Exp2MinusOne(Vec<double> fraction) {
  constexpr double kSeries[] = {1.0,
                                1.0 / 2,
                                1.0 / 6,
                                1.0 / 24,
                                1.0 / 120,
                                1.0 / 720,
                                1.0 / 5040,
                                1.0 / 40320,
                                1.0 / 362880,
                                1.0 / 3628800,
                                1.0 / 39916800,
                                1.0 / 479001600,
                                1.0 / 6227020800};
  const Vec<double> x = fraction * 0.6931471805599453;
  return x * Polynomial(x, kSeries);
}

enum class Precision {
  kFull,
  // Allows an error of about 1e-4, for a result that will be rounded to a half type.
  kHalf,
};

// The coefficients of a polynomial for 2^x on [-0.5, 0.5]. Its error is 9e-8.
inline constexpr float kExp2AroundZero[] = {1.0f,          0.693146978f,   0.240222421f,
                                            0.0555073374f, 0.00967151283f, 0.00132647273f};

// 2^x for x up to 127. It is exactly 1 at 0, and exactly 0 at -inf.
template <Precision kPrecision = Precision::kFull>
TF_FUSED_INLINE Vec<float> Exp2(Vec<float> x) {
#if defined(__AVX512F__)
  // These polynomials approximate 2^x on [0, 1). The error of the longer one is 8e-8.
  constexpr float kFull[] = {1.0f,          0.693151295f,   0.240164444f,
                             0.0557999127f, 0.00901702885f, 0.00186713063f};
  constexpr float kShort[] = {1.0f, 0.695116818f, 0.227644950f, 0.0770670772f};
  const Vec<float> fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(
      kPrecision == Precision::kFull ? Polynomial(fraction, kFull) : Polynomial(fraction, kShort),
      x);
#else
  Vec<float> power;
  const Vec<float> fraction = SplitExponent(Larger(Splat(-127.0f), x), power);
  return Polynomial(fraction, kExp2AroundZero) * power;
#endif
}

template <Precision = Precision::kFull>
TF_FUSED_INLINE Vec<double> Exp2(Vec<double> x) {
  Vec<double> power;
  const Vec<double> fraction = SplitExponent(Larger(Splat(-1023.0), x), power);
  return Fma(Exp2MinusOne(fraction), power, power);
}

template <Precision kPrecision = Precision::kFull, class V>
TF_FUSED_INLINE V Exp(V x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // This is Exp2(x * log2(e)), with that product folded into the two steps of SplitExponent.
  if constexpr (std::is_same_v<V, Vec<float>>) {
    x = Larger(Splat(-127 / kLog2E<float>), x);
    const V shifted = Fma(x, Splat(kLog2E<float>), Splat(kShifter<float>));
    const V fraction = Fma(x, Splat(kLog2E<float>), kShifter<float> - shifted);
    return Polynomial(fraction, kExp2AroundZero) * PowerFrom(shifted);
  }
#endif
  return Exp2<kPrecision>(x * kLog2E<LaneOf<V>>);
}

template <class T>
TF_FUSED_INLINE Vec<T> WithinPlusMinus(T limit, Vec<T> x) {
  return Smaller(Splat(limit), Larger(Splat(-limit), x));
}

// tanh(x) as a ratio of polynomials. That keeps its relative accuracy near zero, unlike a form
// built on exp. Arguments are clamped at a point where the computed ratio is exactly 1.
template <Precision kPrecision>
TF_FUSED_INLINE Vec<float> Tanh(Vec<float> x) {
  if constexpr (kPrecision == Precision::kFull) {
    constexpr float kAbove[] = {1.0f, 0.133839804f, 0.00349899621f, 2.06612649e-5f, 1.34198253e-8f};
    constexpr float kBelow[] = {1.0f, 0.467173019f, 0.0258902069f, 3.2910386e-4f, 7.80473072e-7f};
    x = WithinPlusMinus(9.0f, x);
    return x * Polynomial(x * x, kAbove) / Polynomial(x * x, kBelow);
  } else {
    constexpr float kAbove[] = {1.0f, 0.103887368f, 7.16341735e-4f};
    constexpr float kBelow[] = {1.0f, 0.437073953f, 0.0132700348f};
#if defined(__AVX512F__)
    x = WithinPlusMinus(4.77141762f, x);
    return x * Polynomial(x * x, kAbove) * _mm512_rcp14_ps(Polynomial(x * x, kBelow));
#else
    x = WithinPlusMinus(4.80556059f, x);
    return x * Polynomial(x * x, kAbove) / Polynomial(x * x, kBelow);
#endif
  }
}

template <Precision>
TF_FUSED_INLINE Vec<double> Tanh(Vec<double> x) {
  x = WithinPlusMinus(20.0, x);
  Vec<double> power;
  const Vec<double> fraction = SplitExponent(x * (2 * kLog2E<double>), power);
  const Vec<double> exp_minus_one = Fma(Exp2MinusOne(fraction), power, power - 1);
  return exp_minus_one / (exp_minus_one + 2);
}

template <class V>
TF_FUSED_INLINE V Sigmoid(V x) {
  // At x = -87 the result is near the smallest normal float32, and beyond it exp would overflow.
  return 1 / (1 + Exp(Smaller(Splat(LaneOf<V>{87}), -x)));
}

// 1 - 1 / x for a normal, finite x.
template <Precision kPrecision, class V>
TF_FUSED_INLINE V OneMinusReciprocal(V x) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<LaneOf<V>, float>) {
    const V estimate = _mm512_rcp14_ps(x);
    if constexpr (kPrecision == Precision::kHalf) return 1 - estimate;
    // One Newton step on the 14-bit estimate takes half the time of a division.
    return _mm512_fnmadd_ps(estimate, _mm512_fnmadd_ps(x, estimate, Splat(2.0f)), Splat(1.0f));
  }
#endif
  return 1 - 1 / x;
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
