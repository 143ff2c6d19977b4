// A product of two strided tensors: what einsum and QKV projection hand to the matrix engine.
#pragma once

#include <utility>

#include "cc/core/base/arithmetic.h"
#include "cc/core/base/containers.h"
#include "cc/core/base/tensor.h"

namespace tf_fused {

// The tensors of c = a * b.
enum Operand { kA, kB, kC };

// One loop of a product, and how far a step of it moves in each tensor. A stride is 0 in a tensor
// that lacks the label or broadcasts it, and a sum of strides along a diagonal.
struct Axis {
  int64_t size;
  int64_t stride[3];
};

// Nested loops, outermost first, that are addressed by one flat index.
class Axes : public InlineVector<Axis, 2 * kMaxRank> {
 public:
  using InlineVector::InlineVector;

  int64_t extent() const;
  // The stride of the innermost loop; 0 if there is none.
  int64_t InnerStride(Operand operand) const { return empty() ? 0 : back().stride[operand]; }
  bool HasUnitStride(Operand operand) const;
  int64_t OffsetAt(Operand operand, int64_t index) const;
  // Writes the offset of each index in `range`.
  void FillOffsets(Operand operand, Range range, int64_t* offsets) const;
  // Orders loops as they lie in memory, for the first of the two tensors that is contiguous along
  // them: only that one can use whole vectors there.
  void Order(Operand preferred, Operand other);
  // Drops loops of size 1 and joins neighbours that step as one in every tensor.
  void Simplify();
};

// c[batch, rows, columns] = sum over depth of a[batch, rows, depth] * b[batch, depth, columns].
struct Contraction {
  Axes batch;
  Axes rows;
  Axes columns;
  Axes depth;

  void Simplify();
  // One past the last element of a tensor that the loops reach, if none of them is empty.
  int64_t Reach(Operand operand) const;
  // The row and the column at `offset` in c.
  std::pair<int64_t, int64_t> PlaceOf(int64_t offset) const;
  // The same product with the roles of a and b exchanged.
  Contraction Transposed() const;
};

enum class Activation { kNone, kSigmoid };

// c = activation(a * b + bias) * gate * mask + addend, where all but the product is optional. The
// CUDA kernels have the bias and the addend only. Among the columns, a loop of stride 1 in c must
// be the last for a bias; among the rows, for a mask.
struct Product {
  Contraction loops;
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  // By flat column index.
  const void* bias = nullptr;
  Activation activation = Activation::kNone;
  // Laid out like c, and may be c.
  const void* gate = nullptr;
  // By flat row index.
  const void* mask = nullptr;
  // Like the gate.
  const void* addend = nullptr;
  // See Products::sums_columns: receives the sums of b over depth, by flat column index.
  void* column_sums = nullptr;

  bool has_epilogue() const {
    return bias || gate || mask || addend || activation != Activation::kNone;
  }
};

// How the products of one call to the engine are related.
enum class Join {
  kColumns,  // They share a, which is then packed once.
  kDepth,    // They share c, which receives their sum.
};

struct Products {
  Join join = Join::kColumns;
  // Whether any part has column_sums. Such products have no batch loops.
  bool sums_columns = false;
  InlineVector<Product, 3> parts;
};

}  // namespace tf_fused
