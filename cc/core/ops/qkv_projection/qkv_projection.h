// The query, key and value projections of one input, and all their gradients, as products.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/base/op.h"

namespace tf_fused::qkv_projection {

// `kernels` holds three tensors, or one with the three side by side. biases[i] belongs to
// kernels[bias_owners[i]].
enum Inputs { kX, kKernels, kBiases, kDQuery, kDKey, kDValue, kDResidual };
enum Outputs { kQuery, kKey, kValue, kResidual };
enum Gradients { kDX, kDKernels, kDBiases };
enum Attributes { kBiasOwners, kNumHeads, kHeadsFirst };

// Each of these four returns the products for one step of a valid call, and leaves out those whose
// results are not wanted.
Products Forward(const Call& call);
Products InputGradient(const Call& call);
// The gradients of kernels, and with them those of their biases.
Products KernelGradients(const Call& call);
// The gradients of trained biases whose kernels are frozen.
Products LoneBiasGradients(const Call& call);

using Step = Products (*)(const Call& call);
inline constexpr Step kForward[] = {Forward};
inline constexpr Step kBackward[] = {InputGradient, KernelGradients, LoneBiasGradients};

// Runs the op or its gradient. `steps` is kForward or kBackward, and multiply(products, dtype,
// context) is the device's kernel.
template <class Context, class Multiply>
Status Run(const Call& call, Span<const Step> steps, Context& context, Multiply multiply) {
  for (Step step : steps) multiply(step(call), call.input(kX).dtype, context);
  return {};
}

}  // namespace tf_fused::qkv_projection
