// The two block-sparse products that block einsum and all its gradients come down to: sparse times
// dense gives dense, and dense times dense gives sparse. The sparse tensor is called packed (see
// block_einsum.h). Both products copy each dense element into the microkernel's layout once for
// many blocks, and leave the arithmetic to the microkernel.
#pragma once

#include "cc/core/cpu/simd/vector.h"
#include "cc/core/ops/block_einsum/block_einsum.h"
#include "cc/core/ops/block_layout/cpu/block_index.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A product together with the index of its kept blocks.
struct BlockProduct : block_einsum::Product {
  const BlockIndex& index;

  int64_t size() const { return layout.block_size; }
  // The loop over the blocked label, which is the label that a dense tensor shares with the layout.
  Axes Blocked() const {
    const int64_t* strides = plan.blocked_stride;
    return {{kMaxSize, {strides[kA], strides[kB], strides[kC]}}};
  }
  int Workers(const Context& context, int64_t uses_of_each_block) const {
    const double elements = (layout.blocks + index.lines() + index.width()) * 1.0 * size() * size();
    return context.WorkersFor(elements * plan.batch.extent() * uses_of_each_block / kLanes<float>);
  }
};

// The two products. No tensor may be empty.
void MultiplyIntoDense(const BlockProduct& product, Context& context);
void MultiplyIntoPacked(const BlockProduct& product, Context& context);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
