// Steps of a layer that treats each token alike, for a chunk of tokens that stays in the cache.
// Each is one parallel loop, computed in the accumulator's type T.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/context.h"
#include "cc/core/cpu/simd/storage.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A matrix with adjacent columns. While scratch is counted, or if nobody wants it, it has no data.
struct Rows {
  void* data;
  DType dtype;
  int64_t count, width, stride;

  // A row for each vector along the last axis.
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

  // Standardized tokens, followed by a column of ones, which meets the bias of an affine map.
  struct Standardized {
    Rows values;
    // One over each token's deviation.
    T* scales;
  };

  explicit TokenSteps(Context& context) : context_(context) {}

  Rows Take(int64_t count, int64_t width) const {
    return Rows::Take(context_.arena, kType, count, width);
  }
  // One number for each token: 0 where `mask` is False, and otherwise 1.
  Rows Factors(const Tensor* mask, int64_t tokens) const;

  // (x - mean) / sqrt(variance + 1e-5), in new scratch.
  Standardized Standardize(Rows x) const;

  // y = x * map, where x's last column is ones, with the rest of this epilogue.
  void Affine(Rows x, Rows map, Rows y, Product epilogue = {}) const;
  // y = affine(x, map) * sigmoid(affine(gating, gate_map)) * factors, if there are any.
  void Gated(Rows x, Rows map, Rows gating, Rows gate_map, Rows y, const void* factors) const;
  // dx = dy * map^T, without the column of ones.
  void InputGradient(Rows dy, Rows map, Rows dx) const;
  // dx = or += the gradient through both the map and the standardizing that gave `x`.
  void InputGradient(Rows dy, Rows map, const Standardized& x, Rows dx, bool adds) const;
  // dmap = or += x^T * dy.
  void MapGradient(Rows x, Rows dy, Rows dmap, bool adds) const;
  // total = the sum, in order, of the matrices of its size that lie one below the other in
  // `blocks`.
  void SumBlocks(Rows blocks, Rows total) const;
  // For y = u * sigmoid(g) * factors: puts dg in the place of `gate`, which holds the sigmoid, and
  // writes du, which may be in the place of y.
  void GatedBackward(Rows dy, Rows y, const void* factors, Rows gate, Rows du) const;

  // to = from * factors, if there are any. Either may be of a half type.
  void Copy(Rows from, Rows to, const void* factors = nullptr) const;
  // Calls fill(rows of type T), with the result's own rows if they are of that type.
  template <class Fill>
  void Through(Rows result, const Fill& fill) const {
    if (result.dtype == kType) return fill(result);
    const Rows wide = Take(result.count, result.width);
    fill(wide);
    Copy(wide, result);
  }

  // body(i)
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
