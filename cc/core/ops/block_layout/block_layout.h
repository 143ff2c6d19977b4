// The ops of a block layout: packing, unpacking, and softmax over the kept blocks.
//
// A layout cuts a matrix into square blocks, and a mask says which of them are kept. A packed
// tensor stores only those, as [..., num_blocks, block_size, block_size].
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::block_layout {

// Every op on a layout starts its inputs and attributes with these. The mask is a tensor, since it
// can be large. The count of its kept blocks is an attribute, because shapes depend on it. The CPU
// kernels check that the two agree.
enum Inputs { kTensor, kMask, kUpstream };
enum Outputs { kOutput };
enum Attributes { kBlockSize, kNumBlocks };

inline constexpr Input kMaskInput = {"block_mask", TypeRule::kBool};
inline constexpr Attribute kLayoutAttributes[] = {{"block_size", AttributeKind::kInteger},
                                                  {"num_blocks", AttributeKind::kInteger}};

struct Layout {
  explicit Layout(const Call& call);

  Status Check() const;
  Shape DenseShape() const { return {rows * block_size, columns * block_size}; }
  Shape PackedShape() const { return {blocks, block_size, block_size}; }
  Status RequirePacked(const char* name, const Shape& shape) const;

  const Tensor& mask;
  int64_t block_size;
  int64_t blocks;
  // The size of the mask, which is that of the matrix counted in blocks.
  int64_t rows = 0;
  int64_t columns = 0;
};

}  // namespace tf_fused::block_layout
