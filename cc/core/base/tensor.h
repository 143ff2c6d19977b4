// Types, shapes and tensors as the core sees them: dense, row-major, owned by the caller.
#pragma once

#include <cstdint>

#include "cc/core/base/containers.h"

namespace tf_fused {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64, kBool };

const char* NameOf(DType dtype);

constexpr int SizeOf(DType dtype) {
  constexpr int kSizes[] = {2, 2, 4, 8, 4, 8, 1};
  return kSizes[static_cast<int>(dtype)];
}

// The type in which sums of `dtype` are kept.
constexpr DType AccumulatorOf(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// A size that is not known until the op runs.
inline constexpr int64_t kUnknown = -1;
inline constexpr int kMaxRank = 32;
// A tensor has at most 2^kElementBits elements. That is far beyond any memory, and small enough
// that sizes in bytes, padded or summed, cannot overflow.
inline constexpr int kElementBits = 48;

// The sizes of a tensor. It has room for kMaxRank + 1 of them, since an op may add a dimension
// before the rank of its result is checked.
class Shape : public InlineVector<int64_t, kMaxRank + 1> {
 public:
  using InlineVector::InlineVector;

  int rank() const { return size(); }
  // The size of dimension `i`. A negative `i` counts from the end, as in Python.
  int64_t dim(int i) const { return (*this)[i < 0 ? rank() + i : i]; }
  Shape First(int count) const;
  Shape DropFirst(int count) const;
  Shape DropLast(int count) const { return First(rank() - count); }
  Shape Append(const Shape& tail) const;
  // The number of elements: kUnknown if it depends on an unknown size, and kMaxSize on overflow.
  int64_t elements() const;
  // Row-major strides in elements, with 0 for every size of 1 so that it broadcasts.
  Shape Strides() const;
};

// Unify returns whether two sizes or shapes can be equal. If so, it replaces each kUnknown in
// `into` with the size in `other`. Compatible makes the same test and changes nothing.
bool Unify(int64_t& into, int64_t other);
bool Unify(Shape& into, const Shape& other);
bool Compatible(Shape a, const Shape& b);

struct Tensor {
  DType dtype = DType::kFloat32;
  Shape shape;
  // The elements. Kernels only read their inputs, although this pointer is not const.
  void* data = nullptr;
  // False for a gradient that nobody uses. Such a tensor has no storage, and kernels skip its work.
  bool wanted = true;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  // Element `i` of an int32 or int64 tensor.
  int64_t IntegerAt(int64_t i) const {
    return dtype == DType::kInt32 ? as<int32_t>()[i] : as<int64_t>()[i];
  }
};

}  // namespace tf_fused
