// Lets the AVX-512 kernels run on a processor that has only AVX2. It is included before each source
// of such a build, and gives every AVX-512 intrinsic that they use a definition lane by lane. That
// checks their tiles, edges and masks; it says nothing of speed or of the real instructions.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace tf_fused::emulated {

// The vector V whose lane i, of type T, is lane(i).
template <class V, class T, class Lane>
V Generate(const Lane& lane) {
  T lanes[sizeof(V) / sizeof(T)];
  for (unsigned i = 0; i < sizeof(V) / sizeof(T); ++i) lanes[i] = lane(i);
  return __builtin_bit_cast(V, lanes);
}
template <class T, class V>
T At(const V& x, int i) {
  T lane;
  std::memcpy(&lane, reinterpret_cast<const char*>(&x) + i * sizeof(T), sizeof lane);
  return lane;
}

template <class V, class T>
V Fma(V a, V b, V c) {
  return Generate<V, T>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
template <class V, class T>
V Blend(uint64_t mask, V clear, V set) {
  return Generate<V, T>([&](int i) { return mask >> i & 1 ? set[i] : clear[i]; });
}
template <class V>
V MaskedLoad(V other, uint64_t mask, const void* from) {
  return Generate<V, char>([&](int i) {
    return mask >> i & 1 ? static_cast<const char*>(from)[i] : At<char>(other, i);
  });
}
template <class V>
void MaskedStore(void* to, uint64_t mask, V x) {
  for (unsigned i = 0; i < sizeof x; ++i) {
    if (mask >> i & 1) static_cast<char*>(to)[i] = At<char>(x, i);
  }
}
template <class T>
uint64_t Test(__m512i a, __m512i b) {
  uint64_t mask = 0;
  for (unsigned i = 0; i < 64 / sizeof(T); ++i)
    mask |= uint64_t{(At<T>(a, i) & At<T>(b, i)) != 0} << i;
  return mask;
}

// x - floor(x), which the instruction rounds down, and 0 for an infinity.
inline float Fraction(float x) {
  return std::isinf(x) ? 0 : std::fmin(x - std::floor(x), std::isnan(x) ? x : 0x1.fffffep-1f);
}
inline float Scale(float x, float power) {
  if (std::isnan(power)) return power;
  return std::ldexp(x, static_cast<int>(std::fmax(-400, std::fmin(400, std::floor(power)))));
}
inline float Reciprocal14(float x) {
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, 1 / x) + 0x100 & ~0x1FFu);
}

// The bfloat16 instructions take subnormal numbers for zero.
inline uint16_t ToBFloat16(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  if (std::isnan(x)) return bits >> 16 | 0x40;
  return bits & 0x7F800000 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits >> 16 & 0x8000;
}
inline float FromBFloat16(__m512bh x, int i) {
  return __builtin_bit_cast(float, uint32_t{At<uint16_t>(x, i)} << 16);
}
inline __m512 DotOfPairs(__m512 sum, __m512bh a, __m512bh b) {
  for (int odd : {1, 0}) {
    const auto widen = [odd](__m512bh x) {
      return Generate<__m512, float>([&](int i) { return FromBFloat16(x, 2 * i + odd); });
    };
    sum = Fma<__m512, float>(widen(a), widen(b), sum);
  }
  return sum;
}

}  // namespace tf_fused::emulated

#undef _mm512_reduce_ps
#undef _mm512_cvtps_ph
#undef _mm512_test_epi8_mask
#undef _mm512_test_epi32_mask

// clang-format off
#define EMULATED ::tf_fused::emulated
#define EACH(V, T, lane) EMULATED::Generate<V, T>([&](int i_) { return lane; })
#define _mm512_fmadd_ps(a, b, c) EMULATED::Fma<__m512, float>(a, b, c)
#define _mm512_fmadd_pd(a, b, c) EMULATED::Fma<__m512d, double>(a, b, c)
#define _mm512_fnmadd_ps(a, b, c) EMULATED::Fma<__m512, float>(-(a), b, c)
#define _mm512_max_ps(a, b) ((a) > (b) ? (a) : (b))
#define _mm512_min_ps(a, b) ((a) < (b) ? (a) : (b))
#define _mm512_mask_blend_ps EMULATED::Blend<__m512, float>
#define _mm512_mask_blend_pd EMULATED::Blend<__m512d, double>
#define _mm512_mask_loadu_epi8 EMULATED::MaskedLoad<__m512i>
#define _mm256_mask_loadu_epi8 EMULATED::MaskedLoad<__m256i>
#define _mm512_maskz_loadu_epi8(mask, from) EMULATED::MaskedLoad(__m512i{}, mask, from)
#define _mm256_maskz_loadu_epi8(mask, from) EMULATED::MaskedLoad(__m256i{}, mask, from)
#define _mm512_mask_storeu_epi8 EMULATED::MaskedStore<__m512i>
#define _mm256_mask_storeu_epi8 EMULATED::MaskedStore<__m256i>
#define _mm512_stream_si512(to, x) (*(to) = (x))
#define _mm512_test_epi8_mask EMULATED::Test<uint8_t>
#define _mm512_test_epi32_mask EMULATED::Test<uint32_t>
#define _mm512_zextsi256_si512(x) __builtin_shufflevector(x, __m256i{}, 0, 1, 2, 3, 4, 5, 6, 7)
#define _mm512_cvtepu16_epi32(x) EACH(__m512i, uint32_t, EMULATED::At<uint16_t>(x, i_))
#define _mm512_cvtph_ps(x) EACH(__m512, float, _cvtsh_ss(EMULATED::At<uint16_t>(x, i_)))
#define _mm512_cvtps_ph(x, mode) EACH(__m256i, uint16_t, _cvtss_sh((x)[i_], mode))
#define _mm512_reduce_ps(x, mode) EACH(__m512, float, EMULATED::Fraction((x)[i_]))
#define _mm512_scalef_ps(x, power) \
  [](__m512 x_, __m512 p_) { return EACH(__m512, float, EMULATED::Scale(x_[i_], p_[i_])); }(x, power)
#define _mm512_rcp14_ps(x) [](__m512 x_) { return EACH(__m512, float, EMULATED::Reciprocal14(x_[i_])); }(x)
#define _mm512_cvtneps_pbh(x) EACH(__m256bh, uint16_t, EMULATED::ToBFloat16((x)[i_]))
#define _mm512_cvtne2ps_pbh(high, low) \
  EACH(__m512bh, uint16_t, EMULATED::ToBFloat16(i_ < 16 ? (low)[i_] : (high)[i_ - 16]))
#define _mm512_dpbf16_ps EMULATED::DotOfPairs
// clang-format on

#define TF_FUSED_EMULATED_VECTORS 1
#define __AVX512F__ 1
#if defined(TF_FUSED_EMULATE_BF16)
#define __AVX512BF16__ 1
#endif
