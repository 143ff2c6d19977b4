// A strided product as the device sees it. Kernels ask it only where an element lies, so the same
// ones serve einsum, QKV projection and block einsum.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cuda/storage.cuh"
#include "cc/core/ops/block_layout/cuda/block_index.cuh"

namespace tf_fused::cuda {

// Which tensor of a product holds only the kept blocks of a layout.
enum class Sparse { kNone, kA, kC };

// Nested loops, as a stretch of ProductPlan::axes.
struct Loops {
  int begin = 0;
  int end = 0;
  int64_t extent = 1;
};

// The result is a set of matrices: one for each batch entry, and if a tensor is sparse, for each of
// its lines (a) or blocks (c). The loops then run within one block.
struct ProductPlan {
  // One of the products whose sum is c.
  struct Term {
    Loops rows, columns, depth;
    const void* a;
    const void* b;
  };
  // Where a matrix lies.
  struct Matrix {
    int64_t origin[3];
    // If a is sparse, the blocks to sum over. Otherwise any range of one.
    Range entries;
  };

  explicit ProductPlan(const Product& product)
      : batch(Add(product.loops.batch)), c(product.c), bias(product.bias), addend(product.addend) {
    AddTerm(product);
  }
  // `product` has the same c and batch loops as the first.
  void AddTerm(const Product& product) {
    const Contraction& loops = product.loops;
    terms[term_count++] = {Add(loops.rows), Add(loops.columns), Add(loops.depth), product.a,
                           product.b};
  }

  constexpr int64_t matrices() const { return batch.extent * matrices_per_batch; }
  constexpr int64_t rows() const { return terms[0].rows.extent; }
  constexpr int64_t columns() const { return terms[0].columns.extent; }
  constexpr int64_t results() const { return matrices() * rows() * columns(); }

  TF_FUSED_DEVICE int64_t Offset(Loops loops, Operand operand, int64_t position) const {
    int64_t offset = 0;
    TF_FUSED_UNROLL_BY(1)
    for (int i = loops.end - 1; i > loops.begin; --i) {
      offset += position % axes[i].size * axes[i].stride[operand];
      position /= axes[i].size;
    }
    return loops.begin == loops.end ? 0 : offset + position * axes[loops.begin].stride[operand];
  }

  TF_FUSED_DEVICE Matrix Locate(int64_t matrix) const {
    const int64_t entry = matrix / matrices_per_batch, place = matrix % matrices_per_batch;
    Matrix found = {{Offset(batch, kA, entry), Offset(batch, kB, entry), Offset(batch, kC, entry)},
                    {0, 1}};
    if (sparse != Sparse::kNone) found.origin[kC] += place * block_stride[kC];
    if (sparse == Sparse::kA) found.entries = index.EntriesOf(place);
    if (sparse == Sparse::kC) {
      found.origin[kA] += index.entries[place].line * block_stride[kA];
      found.origin[kB] += index.entries[place].across * block_stride[kB];
    }
    return found;
  }

  // For a position below matrix.entries.size() * depth.extent.
  TF_FUSED_DEVICE int64_t DepthOffset(const Matrix& matrix, Loops depth, Operand operand,
                                      int64_t position) const {
    if (sparse != Sparse::kA) return Offset(depth, operand, position);
    const BlockIndex::Entry entry = index.entries[matrix.entries.begin + position / depth.extent];
    return (operand == kA ? entry.block : entry.across) * block_stride[operand] +
           Offset(depth, operand, position % depth.extent);
  }

  // Two operands have at most 2 * kMaxRank labels, and a layout adds one loop.
  Axis axes[2 * kMaxRank + 1];
  int axis_count = 0;
  Loops batch;
  Term terms[3];
  int term_count = 0;
  void* c;
  // As in Product.
  const void* bias;
  const void* addend;

  Sparse sparse = Sparse::kNone;
  BlockIndex index;
  int64_t matrices_per_batch = 1;
  // From one block to the next, in each tensor.
  int64_t block_stride[3] = {};

 private:
  Loops Add(const Axes& loops) {
    const int begin = axis_count;
    for (const Axis& axis : loops) axes[axis_count++] = axis;
    return {begin, axis_count, loops.extent()};
  }
};

// `c` is the whole tensor that product.c points to. The product has no bias or addend.
void Multiply(const Product& product, const Tensor& c, Context& context);
// Every tensor of `products` has type `dtype`.
void MultiplyJoined(const Products& products, DType dtype, Context& context);

// On tiles in shared memory.
void MultiplyByTiles(const ProductPlan& plan, DType dtype, Context& context);
// For a product that uses each element about once, which tiles would mostly pad. It has no bias or
// addend.
void MultiplyByDots(const Product& product, DType dtype, Context& context);

// Completes c from float32 partial sums [parts, matrices, rows, columns].
void AddProductParts(const ProductPlan& plan, const float* sums, int64_t parts, DType dtype,
                     Context& context);

}  // namespace tf_fused::cuda
