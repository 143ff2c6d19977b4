// Reads and writes float16, bfloat16 and float32 in memory: one element, a pair, or a vector of 16
// bytes.
#pragma once

#include <type_traits>

#include "cc/core/base/arithmetic.h"
#include "cc/core/base/tensor.h"
#include "cc/core/cuda/hardware.cuh"

namespace tf_fused::cuda {

template <class T>
inline constexpr bool kIsHalf = sizeof(T) == 2;

TF_FUSED_DEVICE float Widen(float x) { return x; }
TF_FUSED_DEVICE float Widen(BFloat16 x) { return FloatFromBits(uint32_t{x.bits} << 16); }

template <class T>
TF_FUSED_DEVICE T Round(float x) {
  if constexpr (kIsHalf<T>) {
    return {static_cast<uint16_t>(RoundPair(T(), x, 0))};
  } else {
    return x;
  }
}

// kCount neighbouring elements that move in one access. They stay packed until they are used, so a
// thread can have many loads in flight.
template <class T, int kCount>
struct alignas(Min(kCount * sizeof(T), 16)) Packed {
  static constexpr int kWords = kCount * sizeof(T) / 4;

  // Builds one from element(0), element(1) and so on. Each is a T, or a float that is then rounded.
  template <class Element>
  TF_FUSED_DEVICE static Packed Of(const Element& element) {
    Packed packed;
    TF_FUSED_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if constexpr (!kIsHalf<T>) {
        packed.words[i] = BitsOf(element(i));
      } else if constexpr (std::is_same_v<decltype(element(0)), float>) {
        packed.words[i] = RoundPair(T(), element(2 * i), element(2 * i + 1));
      } else {
        packed.words[i] = element(2 * i).bits | uint32_t{element(2 * i + 1).bits} << 16;
      }
    }
    return packed;
  }

  TF_FUSED_DEVICE static bool IsAligned(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(Packed) == 0;
  }
  TF_FUSED_DEVICE static Packed LoadAligned(const T* from) {
    return *reinterpret_cast<const Packed*>(from);
  }
  TF_FUSED_DEVICE void StoreAligned(T* to) const { *reinterpret_cast<Packed*>(to) = *this; }

  // Load and Store take any address, and touch only the first `count` elements in memory. The other
  // elements load as zeros.
  TF_FUSED_DEVICE static Packed Load(const T* from, int64_t count) {
    if (count >= kCount && IsAligned(from)) return LoadAligned(from);
    if (count <= 0) return {};
    return Of([&](int i) { return i < count ? from[i] : T(); });
  }
  TF_FUSED_DEVICE void Store(T* to, int64_t count) const {
    if (count >= kCount && IsAligned(to)) return StoreAligned(to);
    TF_FUSED_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = Stored(i);
    }
  }

  TF_FUSED_DEVICE T Stored(int i) const {
    if constexpr (kIsHalf<T>) {
      return {static_cast<uint16_t>(words[i / 2] >> 16 * (i % 2))};
    } else {
      return FloatFromBits(words[i]);
    }
  }
  TF_FUSED_DEVICE float operator[](int i) const { return Widen(Stored(i)); }

  uint32_t words[kWords];
};

template <class T>
inline constexpr int kVectorSize = 16 / sizeof(T);
template <class T>
using Vector = Packed<T, kVectorSize<T>>;
template <class T>
using Pair = Packed<T, 2>;

// An array whose type is looked up on each access. It is for data that is touched too seldom to be
// worth a template parameter.
struct AnyArray {
  static AnyArray Of(const Tensor* tensor) {
    return tensor ? AnyArray{tensor->data, tensor->dtype} : AnyArray{};
  }

  TF_FUSED_DEVICE int64_t Integer(int64_t i) const {
    return dtype == DType::kInt32 ? As<int32_t>()[i] : As<int64_t>()[i];
  }
  TF_FUSED_DEVICE float Real(int64_t i) const {
    return dtype == DType::kFloat16    ? Widen(As<Float16>()[i])
           : dtype == DType::kBFloat16 ? Widen(As<BFloat16>()[i])
           : dtype == DType::kFloat32  ? As<float>()[i]
                                       : static_cast<float>(As<double>()[i]);
  }
  TF_FUSED_DEVICE void Store(int64_t i, float x) const {
    if (dtype == DType::kFloat16) As<Float16>()[i] = Round<Float16>(x);
    if (dtype == DType::kBFloat16) As<BFloat16>()[i] = Round<BFloat16>(x);
    if (dtype == DType::kFloat32) As<float>()[i] = x;
  }
  template <class T>
  constexpr T* As() const {
    return static_cast<T*>(data);
  }

  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// The elements of an optional tensor, or null if it is absent.
template <class T>
T* DataOf(const Tensor* tensor) {
  return tensor ? tensor->as<T>() : nullptr;
}

}  // namespace tf_fused::cuda
