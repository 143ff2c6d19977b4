// The steps of a layer that treats every token alike: norms, affine maps and gates, and their
// gradients. The steps compute in the accumulator type T. They are meant for a chunk of tokens that
// stays in the cache (see token_sweep.h).
//
// A `map` is the matrix of an affine map, whose last row is the bias. `factors` has one number of
// type T for each token, and may be null.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/context.h"
#include "cc/core/cpu/simd/storage.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A view of a row-major matrix. `data` is null in the counting run, and for an output that is not
// wanted.
struct Rows {
  void* data;
  DType dtype;
  int64_t count, width, stride;

  // Views a tensor as a matrix whose rows lie along its last axis.
  static Rows Of(const Tensor& tensor) {
    const int64_t width = tensor.shape.dim(-1);
    return {tensor.wanted ? tensor.data : nullptr, tensor.dtype,
            tensor.shape.DropLast(1).elements(), width, width};
  }
  static Rows Take(Arena& arena, DType dtype, int64_t count, int64_t width);

  void* At(int64_t row, int64_t column = 0) const {
    return data ? ElementAt(data, dtype, row * stride + column) : nullptr;
  }
  template <class T>
  T* row(int64_t i) const {
    return static_cast<T*>(data) + i * stride;
  }
  Rows operator[](Range rows) const { return {At(rows.begin), dtype, rows.size(), width, stride}; }
  Rows First(int64_t rows) const { return (*this)[{0, rows}]; }
  Rows Columns(int64_t first, int64_t size) const {
    return {At(0, first), dtype, count, size, stride};
  }
};

template <class T>
class TokenSteps {
 public:
  static constexpr DType kType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;

  // Standardized tokens. `values` has an extra last column of ones, from which MapGradient gets the
  // gradient of a map's bias.
  struct Standardized {
    Rows values;
    // The reciprocal of each token's standard deviation.
    T* scales;
  };

  explicit TokenSteps(Context& context) : context_(context) {}

  Rows Take(int64_t count, int64_t width) const {
    return Rows::Take(context_.arena, kType, count, width);
  }
  // Returns a column with one number for each token: 0 where `mask` is False, and otherwise 1.
  Rows Factors(const Tensor* mask, int64_t tokens) const;

  // Returns (x - mean) / sqrt(variance + 1e-5) for each token, in new scratch.
  Standardized Standardize(Rows x) const;

  // Sets y = x * map + bias, and applies the activation, gate and mask that `epilogue` has. The
  // column of ones in x is not read.
  void Affine(Rows x, Rows map, Rows y, Product epilogue = {}) const;
  // Sets y = affine(x, map) * sigmoid(affine(gating, gate_map)) * factors.
  void Gated(Rows x, Rows map, Rows gating, Rows gate_map, Rows y, const void* factors) const;
  // Sets dx = dy * map^T, leaving out the map's bias.
  void InputGradient(Rows dy, Rows map, Rows dx) const;
  // Takes dy back through the map and through the Standardize that gave `x`. The result overwrites
  // dx, or with `adds` is added to it.
  void InputGradient(Rows dy, Rows map, const Standardized& x, Rows dx, bool adds) const;
  // Sets dmap = x^T * dy, or with `adds` adds that to dmap.
  void MapGradient(Rows x, Rows dy, Rows dmap, bool adds) const;
  // `blocks` is a stack of matrices of the size of `total`. Sets `total` to their sum, in order.
  void SumBlocks(Rows blocks, Rows total) const;
  // The gradient of y = u * sigmoid(g) * factors. `gate` holds sigmoid(g), and is overwritten with
  // the gradient of g. `du` receives the gradient of u, and may be the same memory as y.
  void GatedBackward(Rows dy, Rows y, const void* factors, Rows gate, Rows du) const;

  // Sets to = from * factors. One of the two may have a half type.
  void Copy(Rows from, Rows to, const void* factors = nullptr) const;
  // Calls fill(rows) to compute `result` in type T. If `result` has another type, the rows are
  // scratch, and are then rounded into it.
  template <class Fill>
  void Through(Rows result, const Fill& fill) const {
    if (result.dtype == kType) return fill(result);
    const Rows wide = Take(result.count, result.width);
    fill(wide);
    Copy(wide, result);
  }

  // Calls body(i) for each row i, in parallel.
  template <class Body>
  void ForEachRow(Rows rows, const Body& body) const {
    const Partition tasks = {rows.count, Max(1, (kElementsPerTask / 8) / Max(1, rows.width))};
    context_.ParallelFor(tasks.count(), WorkersToWrite(context_, rows.count * rows.width, kType),
                         [&](int64_t task) {
                           for (int64_t i = tasks[task].begin; i < tasks[task].end; ++i) body(i);
                         });
  }

 private:
  void StandardizeBackward(Rows dy, const Standardized& y, Rows dx, bool adds) const;

  Context& context_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
