// y[..., j, :] = x[..., j, :] @ kernels[index[..., j]] + biases[index[..., j]], and its gradients.
//
// A slot is one entry of `index`: one of the choices that a token has made. Slots are counted in
// the order in which they lie, so slot s owns row s of y.
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::expert_matmul {

enum Inputs { kX, kKernels, kIndex, kBiases, kUpstream };
enum Outputs { kY };
enum Gradients { kDX, kDKernels, kDBiases };
enum Attributes { kTransposeKernels };

// The sizes of a call whose shapes have been checked.
struct Problem {
  explicit Problem(const Call& call);

  int64_t slots, experts, channels, outputs;
  // Slot s reads row s / slots_per_row of x. This is K if a token's experts share one row, else 1.
  int64_t slots_per_row;
  // Whether the kernels are [E, M, C], and not [E, C, M].
  bool transposed;
  // Then every result is empty or zero.
  bool has_nothing_to_sum;
};

}  // namespace tf_fused::expert_matmul
