// Describes a product of two strided tensors as nested loops. Ops such as einsum and QKV projection
// hand this description to the CPU's matrix engine or to the CUDA product kernels.
#pragma once

#include <utility>

#include "cc/core/base/arithmetic.h"
#include "cc/core/base/containers.h"
#include "cc/core/base/tensor.h"

namespace tf_fused {

// The tensors of c = a * b.
enum Operand { kA, kB, kC };

// One loop of a product: its length, and how many elements a step of it moves in each Operand. The
// stride is 0 in a tensor that lacks the dimension or broadcasts it. Along a diagonal it is the sum
// of the strides of the repeated dimensions.
struct Axis {
  int64_t size;
  int64_t stride[3];
};

// Nested loops, outermost first. One flat index counts through all their steps.
class Axes : public InlineVector<Axis, 2 * kMaxRank> {
 public:
  using InlineVector::InlineVector;

  // The number of flat indices, which is the product of the loops' sizes.
  int64_t extent() const;
  // The stride of the innermost loop; 0 if there is none.
  int64_t InnerStride(Operand operand) const { return empty() ? 0 : back().stride[operand]; }
  bool HasUnitStride(Operand operand) const;
  // The offset in `operand`, in elements, of a flat index.
  int64_t OffsetAt(Operand operand, int64_t index) const;
  // Writes OffsetAt for each index in `range` to `offsets`.
  void FillOffsets(Operand operand, Range range, int64_t* offsets) const;
  // Sorts the loops into the order in which they lie in `preferred`. It uses `other` instead if
  // only that is contiguous along one of them, because whole vectors need contiguous elements.
  void Order(Operand preferred, Operand other);
  // Drops loops of size 1, and merges neighbouring loops that act as one in every tensor.
  void Simplify();
};

// The loops of a product, in four groups:
//
//   c[batch, rows, columns] = sum over depth of a[batch, rows, depth] * b[batch, depth, columns]
struct Contraction {
  Axes batch;
  Axes rows;
  Axes columns;
  Axes depth;

  void Simplify();
  // One more than the largest offset that the loops reach in `operand`. No loop may be empty.
  int64_t Reach(Operand operand) const;
  // The flat row and column indices of the element at `offset` in c.
  std::pair<int64_t, int64_t> PlaceOf(int64_t offset) const;
  // The same product with the roles of a and b exchanged.
  Contraction Transposed() const;
};

enum class Activation { kNone, kSigmoid };

// A product with its tensors: c = activation(a * b + bias) * gate * mask + addend. The steps after
// a * b are called the epilogue, and each is optional. The CUDA kernels support only the bias and
// the addend.
//
// With a bias, a column loop that has stride 1 in c must be the last column loop. With a mask, the
// same holds for the row loops.
struct Product {
  Contraction loops;
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  // The bias has one value for each flat column index.
  const void* bias = nullptr;
  Activation activation = Activation::kNone;
  // The gate is laid out like c, and may be c itself.
  const void* gate = nullptr;
  // The mask has one value for each flat row index.
  const void* mask = nullptr;
  // The addend is laid out like c, and may be c itself.
  const void* addend = nullptr;
  // If set, this receives the sums of b over depth, one for each flat column index. It needs
  // Products::sums_columns.
  void* column_sums = nullptr;

  bool has_epilogue() const {
    return bias || gate || mask || addend || activation != Activation::kNone;
  }
};

// What the products in a Products have in common.
enum class Join {
  kColumns,  // They share a, which is then packed once.
  kDepth,    // They share c, which receives their sum.
};

// Up to three products that run together, because they share a tensor.
struct Products {
  Join join = Join::kColumns;
  // Whether any part has column_sums. Such products have no batch loops.
  bool sums_columns = false;
  InlineVector<Product, 3> parts;
};

}  // namespace tf_fused
