// The products of a mixture of experts, and their gradients:
//
//   y[..., j, :] = x[..., j, :] @ kernels[index[..., j]] + biases[index[..., j]]
//
// A slot is one entry of `index`, and so one of the K experts that a token has chosen. Slots are
// numbered in the order in which they lie in memory, so slot s gives row s of y.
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
  // Whether every result is empty or zero.
  bool has_nothing_to_sum;
};

}  // namespace tf_fused::expert_matmul
