// A strided product as the device sees it. Kernels ask it only where an element lies, so the same
// ones serve einsum, QKV projection, block einsum and the products of experts.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cuda/indices/groups.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/cuda/storage.cuh"
#include "cc/core/ops/block_layout/cuda/block_index.cuh"

namespace tf_fused::cuda {

// Which tensor of a product holds only the kept blocks of a layout.
enum class Sparse { kNone, kA, kC };

// Which loop of a product runs over the positions in one piece of a group. That loop is a single
// axis, and no tensor has its vectors along it.
enum class Ragged { kNone, kRows, kDepth };

// Nested loops, as a stretch of ProductPlan::axes.
struct Loops {
  int begin = 0;
  int end = 0;
  int64_t extent = 1;
};

// The result is a set of matrices: one for each batch entry, and if a tensor is sparse, for each of
// its lines (a) or blocks (c). The loops then run within one block. A ragged product has one matrix
// for each piece of a group, and no batch.
struct ProductPlan {
  // One of the products whose sum is c.
  struct Term {
    Loops rows, columns, depth;
    const void* a;
    const void* b;
  };
  // Where a matrix lies.
  struct Matrix {
    int64_t number;
    int64_t origin[3];
    // If a is sparse, the blocks to sum over. In a ragged product, the entries of the piece.
    // Otherwise any range of one.
    Range entries;
    // A gap among the pieces has no result.
    bool exists;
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
    Matrix found = {matrix,
                    {Offset(batch, kA, entry), Offset(batch, kB, entry), Offset(batch, kC, entry)},
                    {0, 1},
                    true};
    if (sparse != Sparse::kNone) found.origin[kC] += place * block_stride[kC];
    if (sparse == Sparse::kA) found.entries = index.EntriesOf(place);
    if (sparse == Sparse::kC) {
      found.origin[kA] += index.entries[place].line * block_stride[kA];
      found.origin[kB] += index.entries[place].across * block_stride[kB];
    }
    return found;
  }

  // Takes the place of Locate in a ragged product.
  TF_FUSED_DEVICE Matrix LocatePiece(int64_t matrix) const {
    const auto [group, entries, is_first] = groups.PieceAt(matrix);
    return {matrix,
            {group * block_stride[kA], group * block_stride[kB], group * block_stride[kC]},
            entries,
            entries.size() > 0 || (is_first && ragged == Ragged::kDepth)};
  }

  TF_FUSED_DEVICE int64_t RowsOf(const Matrix& matrix) const {
    return ragged == Ragged::kRows ? matrix.entries.size() : rows();
  }
  TF_FUSED_DEVICE int64_t DepthOf(const Matrix& matrix, Loops depth) const {
    return ragged == Ragged::kRows ? depth.extent : matrix.entries.size() * depth.extent;
  }

  // For a position below RowsOf.
  TF_FUSED_DEVICE int64_t RowOffset(const Matrix& matrix, Loops rows, Operand operand,
                                    int64_t position) const {
    return ragged == Ragged::kRows ? RaggedOffset(matrix, rows, operand, position)
                                   : Offset(rows, operand, position);
  }
  // For a position below DepthOf.
  TF_FUSED_DEVICE int64_t DepthOffset(const Matrix& matrix, Loops depth, Operand operand,
                                      int64_t position) const {
    if (ragged == Ragged::kDepth) return RaggedOffset(matrix, depth, operand, position);
    if (sparse != Sparse::kA) return Offset(depth, operand, position);
    const BlockIndex::Entry entry = index.entries[matrix.entries.begin + position / depth.extent];
    return (operand == kA ? entry.block : entry.across) * block_stride[operand] +
           Offset(depth, operand, position % depth.extent);
  }

  // With ragged rows, each group has its own bias.
  TF_FUSED_DEVICE int64_t BiasOffset(const Matrix& matrix) const {
    return ragged == Ragged::kRows ? groups.GroupAt(matrix.entries.begin) * columns() : 0;
  }

  // With a ragged depth, a group of one piece needs no partial sums.
  TF_FUSED_DEVICE bool IsWholeGroup(const Matrix& matrix) const {
    return ragged == Ragged::kDepth &&
           (matrix.entries.size() == 0 || !groups.IsLong(groups.GroupAt(matrix.entries.begin)));
  }
  // Partial sums are [parts, matrices, rows, columns]. With ragged rows they are [parts, positions,
  // columns], and with a ragged depth [long pieces, rows, columns].
  TF_FUSED_DEVICE int64_t PartialOffset(const Matrix& matrix, int64_t part, int64_t row) const {
    if (ragged == Ragged::kRows) {
      return (part * groups.positions + groups.PositionAt(matrix.entries.begin + row)) * columns();
    }
    const int64_t copy = ragged == Ragged::kDepth ? groups.LongPieceAt(matrix.entries.begin)
                                                  : part * matrices() + matrix.number;
    return (copy * rows() + row) * columns();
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
  // From one block or group to the next, in each tensor.
  int64_t block_stride[3] = {};

  Ragged ragged = Ragged::kNone;
  Groups groups;
  // How many neighbouring positions of the index stand for one step of the ragged loop, in each
  // tensor.
  int64_t positions_per_step[3] = {1, 1, 1};

 private:
  TF_FUSED_DEVICE int64_t RaggedOffset(const Matrix& matrix, Loops loop, Operand operand,
                                       int64_t position) const {
    const int64_t step =
        groups.PositionAt(matrix.entries.begin + position) / positions_per_step[operand];
    return step * axes[loop.begin].stride[operand];
  }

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

// A scalar 1 in scratch. With strides of 0 it is a row of ones, whose product with b sums b.
const void* MakeOne(DType dtype, Context& context);

// On tiles in shared memory. The product is not ragged.
void MultiplyByTiles(const ProductPlan& plan, DType dtype, Context& context);
// For a product that uses each element about once, which tiles would mostly pad. It has no bias or
// addend.
void MultiplyByDots(const Product& product, DType dtype, Context& context);

// The side of the tiles that cover this many rows or columns.
constexpr int TileSide(int64_t extent) { return extent > 64 ? 128 : 32; }
constexpr int64_t TilesAlong(int64_t extent) { return CeilDiv(extent, TileSide(extent)); }
// Into how many parts to cut a sum over `depth`, if `tiles` blocks would work on it uncut. Half as
// many blocks as usual fill a card, since few of this size fit on a multiprocessor.
constexpr int64_t PartsForTiles(int64_t tiles, int64_t depth) {
  return PartsFor(2 * tiles, depth, 512);
}
// The kernel of the tiles alone. It writes c, or if there are `partial_sums`, leaves the parts of
// each sum there for the caller to add, without bias or addend.
void LaunchTiles(const ProductPlan& plan, int64_t parts, float* partial_sums, DType dtype,
                 Context& context);

// Completes c from float32 partial sums [parts, matrices, rows, columns].
void AddProductParts(const ProductPlan& plan, const float* sums, int64_t parts, DType dtype,
                     Context& context);

}  // namespace tf_fused::cuda
