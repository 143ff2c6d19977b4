// The matrix products on a GPU. A ProductPlan tells the kernels where each element lies, so the
// same kernels serve einsum, QKV projection, block einsum and the products of experts.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cuda/indices/groups.cuh"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/cuda/storage.cuh"
#include "cc/core/ops/block_layout/cuda/block_index.cuh"

namespace tf_fused::cuda {

// Which tensor of a product is block-sparse, and so holds only the kept blocks of a layout.
enum class Sparse { kNone, kA, kC };

// Which loop of a product is ragged: it runs over the positions in one piece of a group (see
// indices/groups.cuh), such as some of the tokens of one expert. That loop is a single axis, and no
// tensor is read or written in vectors along it.
enum class Ragged { kNone, kRows, kDepth };

// Nested loops: the entries [begin, end) of ProductPlan::axes, with `extent` steps in all.
struct Loops {
  int begin = 0;
  int end = 0;
  int64_t extent = 1;
};

// A product as its kernels take it. The result c is a set of matrices, one for each batch entry.
//
// If a is sparse, each batch entry has a matrix for each row or column of blocks, and if c is
// sparse, for each kept block. The loops then run within one block. A ragged product has one matrix
// for each piece of a group, and no batch.
struct ProductPlan {
  // One of the products whose sum is c.
  struct Term {
    Loops rows, columns, depth;
    const void* a;
    const void* b;
  };
  // Where one matrix of the result starts, and where its operands do.
  struct Matrix {
    int64_t number;
    int64_t origin[3];
    // The blocks to sum over if a is sparse, or the entries of the piece in a ragged product.
    // Otherwise it is a range of size 1.
    Range entries;
    // False for a gap in the numbering of the pieces, which has no result.
    bool exists;
  };

  explicit ProductPlan(const Product& product)
      : batch(Add(product.loops.batch)), c(product.c), bias(product.bias), addend(product.addend) {
    AddTerm(product);
  }
  // Adds a product to the sum. It must have the same c and the same batch loops as the first.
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

  // Like Locate, for a ragged product.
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

  // The offset in `operand` of row `position`, which is below RowsOf(matrix).
  TF_FUSED_DEVICE int64_t RowOffset(const Matrix& matrix, Loops rows, Operand operand,
                                    int64_t position) const {
    return ragged == Ragged::kRows ? RaggedOffset(matrix, rows, operand, position)
                                   : Offset(rows, operand, position);
  }
  // The offset in `operand` of step `position` of the sum, which is below DepthOf(matrix, depth).
  TF_FUSED_DEVICE int64_t DepthOffset(const Matrix& matrix, Loops depth, Operand operand,
                                      int64_t position) const {
    if (ragged == Ragged::kDepth) return RaggedOffset(matrix, depth, operand, position);
    if (sparse != Sparse::kA) return Offset(depth, operand, position);
    const BlockIndex::Entry entry = index.entries[matrix.entries.begin + position / depth.extent];
    return (operand == kA ? entry.block : entry.across) * block_stride[operand] +
           Offset(depth, operand, position % depth.extent);
  }

  // Where the matrix's bias starts. With ragged rows, each group has its own bias.
  TF_FUSED_DEVICE int64_t BiasOffset(const Matrix& matrix) const {
    return ragged == Ragged::kRows ? groups.GroupAt(matrix.entries.begin) * columns() : 0;
  }

  // Whether the depth is ragged and the matrix is its group's only piece. It then needs no partial
  // sums.
  TF_FUSED_DEVICE bool IsWholeGroup(const Matrix& matrix) const {
    return ragged == Ragged::kDepth &&
           (matrix.entries.size() == 0 || !groups.IsLong(groups.GroupAt(matrix.entries.begin)));
  }
  // Where a row starts in the partial sums, which are [parts, matrices, rows, columns]. With ragged
  // rows they are [parts, positions, columns], and with a ragged depth
  // [long pieces, rows, columns].
  TF_FUSED_DEVICE int64_t PartialOffset(const Matrix& matrix, int64_t part, int64_t row) const {
    if (ragged == Ragged::kRows) {
      return (part * groups.positions + groups.PositionAt(matrix.entries.begin + row)) * columns();
    }
    const int64_t copy = ragged == Ragged::kDepth ? groups.LongPieceAt(matrix.entries.begin)
                                                  : part * matrices() + matrix.number;
    return (copy * rows() + row) * columns();
  }

  // Two operands have at most 2 * kMaxRank dimensions, and a block layout adds one loop.
  Axis axes[2 * kMaxRank + 1];
  int axis_count = 0;
  Loops batch;
  Term terms[3];
  int term_count = 0;
  void* c;
  // The bias and the addend are optional, and are laid out as in Product.
  const void* bias;
  const void* addend;

  Sparse sparse = Sparse::kNone;
  BlockIndex index;
  int64_t matrices_per_batch = 1;
  // The stride from one block or group to the next, in each tensor.
  int64_t block_stride[3] = {};

  Ragged ragged = Ragged::kNone;
  Groups groups;
  // How many consecutive positions of the index share one step of the ragged loop, in each tensor.
  // It is over 1 where all the experts of a token read the same row.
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

// Computes a product that has no bias or addend. `c` is the tensor that product.c points to.
void Multiply(const Product& product, const Tensor& c, Context& context);
// Computes products that share a tensor. All their tensors have type `dtype`.
void MultiplyJoined(const Products& products, DType dtype, Context& context);

// Returns a scalar 1 in scratch. Read with strides of 0 it is a row of ones, and multiplying that
// by b sums b.
const void* MakeOne(DType dtype, Context& context);

// Computes a product on tiles in shared memory. The product must not be ragged.
void MultiplyByTiles(const ProductPlan& plan, DType dtype, Context& context);
// Computes each result as a dot product of its own, with no bias or addend. This suits a product
// that uses each element about once, whose tiles would be mostly padding.
void MultiplyByDots(const Product& product, DType dtype, Context& context);

// The side of the tiles that cover this many rows or columns.
constexpr int TileSide(int64_t extent) { return extent > 64 ? 128 : 32; }
constexpr int64_t TilesAlong(int64_t extent) { return CeilDiv(extent, TileSide(extent)); }
// Into how many parts to cut a sum of `depth` terms, if the result has this many tiles. Few blocks
// of the tile kernel fit on a multiprocessor, so each counts as two.
constexpr int64_t PartsForTiles(int64_t tiles, int64_t depth) {
  return PartsFor(2 * tiles, depth, 512);
}
// Launches the tile kernel, which writes c. Given `partial_sums`, it leaves the parts of each sum
// there instead, without bias or addend, for the caller to add up.
void LaunchTiles(const ProductPlan& plan, int64_t parts, float* partial_sums, DType dtype,
                 Context& context);

// Adds up the partial sums [parts, matrices, rows, columns], the bias and the addend into c.
void AddProductParts(const ProductPlan& plan, const float* sums, int64_t parts, DType dtype,
                     Context& context);

}  // namespace tf_fused::cuda
