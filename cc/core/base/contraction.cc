// Orders and merges the loops of a product, and converts between their indices and offsets.
#include "cc/core/base/contraction.h"

#include <utility>

namespace tf_fused {
namespace {

// Whether two nested loops walk through `operand` as one longer loop would.
bool StepAsOne(const Axis& outer, const Axis& inner, Operand operand) {
  return outer.stride[operand] == inner.stride[operand] * inner.size;
}

}  // namespace

int64_t Axes::extent() const {
  int64_t product = 1;
  for (const Axis& axis : *this) product = SaturatingMul(product, axis.size);
  return product;
}

bool Axes::HasUnitStride(Operand operand) const {
  return std::any_of(begin(), end(), [&](const Axis& axis) { return axis.stride[operand] == 1; });
}

void Axes::Order(Operand preferred, Operand other) {
  const Operand key = !HasUnitStride(preferred) && HasUnitStride(other) ? other : preferred;
  // A stride of 0 wraps around to the largest key, so loops that the tensor lacks go outermost.
  const auto step = [&](int i) { return static_cast<uint64_t>((*this)[i].stride[key] - 1); };
  for (int i = 1; i < size(); ++i) {
    for (int j = i; j > 0 && step(j - 1) < step(j); --j) std::swap((*this)[j - 1], (*this)[j]);
  }
}

int64_t Axes::OffsetAt(Operand operand, int64_t index) const {
  int64_t offset = 0;
  for (int i = size() - 1; i > 0; --i) {
    offset += index % (*this)[i].size * (*this)[i].stride[operand];
    index /= (*this)[i].size;
  }
  return empty() ? 0 : offset + index * (*this)[0].stride[operand];
}

void Axes::FillOffsets(Operand operand, Range range, int64_t* offsets) const {
  const int64_t inner_size = empty() ? 1 : back().size;
  const int64_t inner_stride = InnerStride(operand);
  for (int64_t index = range.begin; index < range.end;) {
    const int64_t first = OffsetAt(operand, index);
    const int64_t run = Min(range.end - index, inner_size - index % inner_size);
    for (int64_t i = 0; i < run; ++i) *offsets++ = first + i * inner_stride;
    index += run;
  }
}

void Axes::Simplify() {
  Axes kept;
  for (Axis axis : *this) {
    if (axis.size == 1) continue;
    if (!kept.empty() && StepAsOne(kept.back(), axis, kA) && StepAsOne(kept.back(), axis, kB) &&
        StepAsOne(kept.back(), axis, kC)) {
      axis.size = SaturatingMul(axis.size, kept.back().size);
      kept.pop_back();
    }
    kept.push_back(axis);
  }
  *this = kept;
}

void Contraction::Simplify() {
  for (Axes* axes : {&batch, &rows, &columns, &depth}) axes->Simplify();
}

int64_t Contraction::Reach(Operand operand) const {
  int64_t reach = 1;
  for (const Axes* axes : {&batch, &rows, &columns, &depth}) {
    for (const Axis& axis : *axes) reach += Max(axis.size - 1, 0) * axis.stride[operand];
  }
  return reach;
}

std::pair<int64_t, int64_t> Contraction::PlaceOf(int64_t offset) const {
  // A loop's index is found from what remains of the offset after all loops with longer strides.
  const auto flat_index = [&](const Axes& own) {
    int64_t index = 0;
    for (const Axis& axis : own) {
      int64_t rest = offset;
      for (int64_t longer = kMaxSize;;) {
        int64_t next = 0;
        for (const Axes* axes : {&batch, &rows, &columns}) {
          for (const Axis& x : *axes) next = x.stride[kC] < longer ? Max(next, x.stride[kC]) : next;
        }
        if (next <= axis.stride[kC]) break;
        rest %= longer = next;
      }
      index = index * axis.size + rest / axis.stride[kC];
    }
    return index;
  };
  return {flat_index(rows), flat_index(columns)};
}

Contraction Contraction::Transposed() const {
  Contraction other = {batch, columns, rows, depth};
  for (Axes* axes : {&other.batch, &other.rows, &other.columns, &other.depth}) {
    for (Axis& axis : *axes) std::swap(axis.stride[kA], axis.stride[kB]);
  }
  return other;
}

}  // namespace tf_fused
