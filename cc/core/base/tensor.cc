// The names of types, and operations on shapes.
#include "cc/core/base/tensor.h"

#include "cc/core/base/arithmetic.h"

namespace tf_fused {

const char* NameOf(DType dtype) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64",
                                    "int32",   "int64",    "bool"};
  return kNames[static_cast<int>(dtype)];
}

Shape Shape::First(int count) const {
  Shape head;
  for (int i = 0; i < count; ++i) head.push_back(dim(i));
  return head;
}

Shape Shape::DropFirst(int count) const {
  Shape tail;
  for (int i = count; i < rank(); ++i) tail.push_back(dim(i));
  return tail;
}

Shape Shape::Append(const Shape& tail) const {
  Shape joined = *this;
  for (int64_t size : tail) joined.push_back(size);
  return joined;
}

int64_t Shape::elements() const {
  int64_t product = 1;
  bool known = true;
  for (int64_t size : *this) {
    if (size == kUnknown) {
      known = false;
    } else {
      product = SaturatingMul(product, size);
    }
  }
  return known || product == 0 ? product : kUnknown;
}

Shape Shape::Strides() const {
  Shape strides = *this;
  int64_t stride = 1;
  for (int i = rank() - 1; i >= 0; --i) {
    strides[i] = dim(i) == 1 ? 0 : stride;
    stride = SaturatingMul(stride, dim(i));
  }
  return strides;
}

bool Unify(int64_t& into, int64_t other) {
  if (into == kUnknown) into = other;
  return other == kUnknown || into == other;
}

bool Unify(Shape& into, const Shape& other) {
  if (into.rank() != other.rank()) return false;
  Shape unified = into;
  for (int i = 0; i < into.rank(); ++i) {
    if (!Unify(unified[i], other[i])) return false;
  }
  into = unified;
  return true;
}

bool Compatible(Shape a, const Shape& b) { return Unify(a, b); }

}  // namespace tf_fused
