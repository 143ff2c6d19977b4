// Loads and stores vectors. In memory, elements have a storage type S, which may be a 16-bit float.
// In registers they have the compute type T, which is float or double.
#pragma once

#include "cc/core/base/tensor.h"
#include "cc/core/cpu/simd/vector.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class S>
using ComputeType = std::conditional_t<std::is_same_v<S, double>, double, float>;

// As many elements as a Vec<T> has, in the storage type S.
template <class T, class S>
using Stored = Vec<std::conditional_t<std::is_enum_v<S>, uint16_t, S>, kLanes<T>>;

template <class T>
struct TypeTag {
  using Type = T;
};
#define TF_FUSED_TYPE_OF(tag) typename decltype(tag)::Type

// Calls function(TypeTag<S>) for the storage type of a float `dtype`.
template <class Function>
TF_FUSED_INLINE auto WithStorageType(DType dtype, const Function& function) {
  if (dtype == DType::kFloat32) return function(TypeTag<float>());
  if (dtype == DType::kBFloat16) return function(TypeTag<BFloat16>());
  if (dtype == DType::kFloat16) return function(TypeTag<Float16>());
  return function(TypeTag<double>());
}

// Like WithStorageType, for the type that a whole call computes on. An extension's build gets only
// calls in bfloat16: see extensions/hand_over.h.
template <class Function>
TF_FUSED_INLINE auto WithTypeOfCall([[maybe_unused]] DType dtype, const Function& function) {
#if defined(TF_FUSED_EXTENDS)
  return function(TypeTag<BFloat16>());
#else
  return WithStorageType(dtype, function);
#endif
}

// Like WithStorageType, but only for the storage types that a kernel computing in T can meet.
template <class T, class Function>
TF_FUSED_INLINE void WithStorageTypeOf(DType dtype, const Function& function) {
  if (dtype == DType::kFloat32) {
    function(TypeTag<float>());
  } else if constexpr (std::is_same_v<T, double>) {
    function(TypeTag<double>());
  } else if (dtype == DType::kBFloat16) {
    function(TypeTag<BFloat16>());
  } else {
    function(TypeTag<Float16>());
  }
}

using Words = Vec<uint32_t>;
using HalfWords = Vec<uint16_t, kLanes<float>>;

TF_FUSED_INLINE Words ZeroExtend(HalfWords bits) {
#if defined(__AVX512F__)
  return BitCast<Words>(_mm512_cvtepu16_epi32(BitCast<__m256i>(bits)));
#elif defined(__AVX2__)
  return BitCast<Words>(_mm256_cvtepu16_epi32(BitCast<__m128i>(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

// Narrows each lane to 16 bits. Every lane must be below 2^16.
TF_FUSED_INLINE HalfWords Truncate(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i both = BitCast<__m256i>(words);
  return BitCast<HalfWords>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(words, HalfWords);
#endif
}

TF_FUSED_INLINE Vec<float> WidenFloat16(HalfWords bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(BitCast<__m256i>(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(BitCast<__m128i>(bits));
#elif defined(__aarch64__)
  return vcvt_f32_f16(BitCast<float16x4_t>(bits));
#else
  const Words wide = ZeroExtend(bits);
  const auto magnitude = BitCast<Vec<int32_t>>(wide & 0x7FFF);
  // Subnormal float16s are converted as integers, because kernels run with float32 subnormals
  // flushed to zero.
  const Words tiny = BitCast<Words>(__builtin_convertvector(magnitude, Vec<float>) * 0x1p-24f);
  const Words moved = BitCast<Words>(magnitude) << 13;
  const Words normal = magnitude >= 0x7C00 ? moved | 0x7F800000 : moved + (112 << 23);
  return BitCast<Vec<float>>((magnitude < 0x400 ? tiny : normal) | (wide & 0x8000) << 16);
#endif
}

TF_FUSED_INLINE HalfWords NarrowFloat16(Vec<float> x) {
#if defined(__AVX512F__)
  return BitCast<HalfWords>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return BitCast<HalfWords>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return BitCast<HalfWords>(vcvt_f16_f32(x));
#else
  const Vec<float> size = Abs(x);
  const Words bits = BitCast<Words>(size);
  // Next to 0.5, float32 has the spacing of float16's subnormals, so adding 0.5 rounds them.
  const Words tiny = BitCast<Words>(size + 0.5f) - BitCast<uint32_t>(0.5f);
  const Words normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  Words result = size < 0x1p-14f ? tiny : normal;
  result = size >= 65536.0f ? 0x7C00 : result;
  result = size != size ? 0x7E00 : result;
  return __builtin_convertvector(result | (BitCast<Words>(x) >> 16 & 0x8000), HalfWords);
#endif
}

TF_FUSED_INLINE HalfWords NarrowBFloat16(Vec<float> x) {
#if defined(__AVX512BF16__)
  return BitCast<HalfWords>(_mm512_cvtneps_pbh(x));
#else
  const Words bits = BitCast<Words>(x);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return Truncate(x != x ? 0x7FC0 : rounded);
#endif
}

// Converts a vector from the storage type S to the compute type T.
template <class T, class S>
TF_FUSED_INLINE Vec<T> Widen(Stored<T, S> x) {
  if constexpr (std::is_same_v<S, Float16>) {
    return WidenFloat16(x);
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return BitCast<Vec<float>>(ZeroExtend(x) << 16);
  } else {
    return __builtin_convertvector(x, Vec<T>);
  }
}

// Converts a vector to the storage type S. It rounds to nearest, with ties to even.
template <class S, class V>
TF_FUSED_INLINE Stored<LaneOf<V>, S> Narrow(V x) {
  if constexpr (std::is_same_v<S, Float16>) {
    return NarrowFloat16(x);
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return NarrowBFloat16(x);
  } else {
    return __builtin_convertvector(x, Stored<LaneOf<V>, S>);
  }
}

template <class V>
TF_FUSED_INLINE V LoadBits(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

// Copies fewer than 2 * kLargest bytes without calling memcpy, which would spill every register.
template <int kLargest>
TF_FUSED_INLINE void CopyFewBytes(void* to, const void* from, int64_t bytes) {
  int done = 0;
  TF_FUSED_UNROLL
  for (int piece = kLargest; piece > 0; piece /= 2) {
    if (!(bytes & piece)) continue;
    std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, piece);
    done += piece;
  }
}

// LoadBits and StoreBits with a `count` touch only the first `count` lanes in memory. The other
// lanes load as zeros. `count` may be negative, or more than the vector has.
template <class V>
TF_FUSED_INLINE V LoadBits(const void* from, int64_t count) {
  if (__builtin_expect(count >= kLanesOf<V>, 1)) return LoadBits<V>(from);
  const int64_t bytes = (count > 0 ? count : 0) * sizeof(LaneOf<V>);
#if defined(__AVX512F__)
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) {
    // Even masked-off lanes make the processor wait for the cache line that they fall in.
    if (bytes <= 32) {
      return BitCast<V>(
          _mm512_zextsi256_si512(_mm256_maskz_loadu_epi8(static_cast<__mmask32>(mask), from)));
    }
    return BitCast<V>(_mm512_maskz_loadu_epi8(mask, from));
  } else {
    return BitCast<V>(_mm256_maskz_loadu_epi8(static_cast<__mmask32>(mask), from));
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(LaneOf<V>) >= 4) {
    const auto mask = LaneIndices<Vec<int32_t>>() < static_cast<int32_t>(bytes / 4);
    return BitCast<V>(_mm256_maskload_ps(static_cast<const float*>(from), BitCast<__m256i>(mask)));
  }
#endif
  V x = {};
  CopyFewBytes<sizeof(V) / 2>(&x, from, bytes);
  return x;
#endif
}

template <class V>
TF_FUSED_INLINE void StoreBits(void* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

template <class V>
TF_FUSED_INLINE void StoreBits(void* to, V x, int64_t count) {
  if (__builtin_expect(count >= kLanesOf<V>, 1)) return StoreBits(to, x);
  const int64_t bytes = (count > 0 ? count : 0) * sizeof(LaneOf<V>);
#if defined(__AVX512F__)
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) {
    if (bytes <= 32) {
      const __m256i low = LoadBits<__m256i>(&x);
      return _mm256_mask_storeu_epi8(to, static_cast<__mmask32>(mask), low);
    }
    _mm512_mask_storeu_epi8(to, mask, BitCast<__m512i>(x));
  } else {
    _mm256_mask_storeu_epi8(to, static_cast<__mmask32>(mask), BitCast<__m256i>(x));
  }
#else
  const V copy = x;
  CopyFewBytes<sizeof(V) / 2>(to, &copy, bytes);
#endif
}

// LoadAs, Load and Store convert between the storage type and the compute type. Each takes an
// optional count of lanes, as LoadBits does.
template <class T, class S, class... Count>
TF_FUSED_INLINE Vec<T> LoadAs(const S* from, Count... count) {
  return Widen<T, S>(LoadBits<Stored<T, S>>(from, count...));
}
template <class S, class... Count>
TF_FUSED_INLINE Vec<ComputeType<S>> Load(const S* from, Count... count) {
  return LoadAs<ComputeType<S>>(from, count...);
}
template <class S, class V, class... Count>
TF_FUSED_INLINE void Store(S* to, V x, Count... count) {
  StoreBits(to, Narrow<S>(x), count...);
}

template <class T, class S>
TF_FUSED_INLINE T LoadScalar(const S* from) {
  if constexpr (std::is_enum_v<S>) {
    return Load(from, 1)[0];
  } else {
    return static_cast<T>(*from);
  }
}

// Calls step(position, count) for each vector of an array of `size` elements. `count` is the number
// of lanes in use, and is a compile-time constant for every whole vector.
template <class T, class Step>
TF_FUSED_INLINE void ForEachVector(int64_t size, const Step& step) {
  int64_t c = 0;
  for (; c + kLanes<T> <= size; c += kLanes<T>) step(c, kLanes<T>);
  if (c < size) step(c, size - c);
}

// The address of element `offset` in an untyped array of `dtype`.
template <class Byte>
TF_FUSED_INLINE Byte* ElementAt(Byte* data, DType dtype, int64_t offset) {
  using Char = std::conditional_t<std::is_const_v<Byte>, const char, char>;
  return static_cast<Char*>(data) + offset * SizeOf(dtype);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
