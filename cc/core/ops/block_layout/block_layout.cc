// The signatures and shape checks of the ops that pack, unpack and take the softmax of blocks.
#include "cc/core/ops/block_layout/block_layout.h"

#include "cc/core/base/arithmetic.h"
#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace block_layout {

Layout::Layout(const Call& call)
    : mask(call.input(kMask)),
      block_size(call.attributes[kBlockSize].integer),
      blocks(call.attributes[kNumBlocks].integer) {
  if (mask.shape.rank() == 2) rows = mask.shape[0], columns = mask.shape[1];
}

Status Layout::Check() const {
  TF_FUSED_REQUIRE(mask.shape.rank() == 2 && rows != kUnknown && columns != kUnknown,
                   "block_mask has shape ", mask.shape, ", but must be a matrix of known size");
  TF_FUSED_REQUIRE(
      block_size > 0 && SaturatingMul(Max(1, Max(rows, columns)), block_size) <= 1 << 30,
      "block_size is ", block_size,
      ", but must be positive and keep the layout within 2^30 rows and columns");
  TF_FUSED_REQUIRE(0 <= blocks && blocks <= rows * columns, "num_blocks is ", blocks,
                   ", but block_mask has shape ", mask.shape);
  return {};
}

Status Layout::RequirePacked(const char* name, const Shape& shape) const {
  TF_FUSED_REQUIRE(
      shape.rank() >= 3 && Compatible(shape.DropFirst(shape.rank() - 3), PackedShape()), name,
      " has shape ", shape, ", but to fit its layout must end in ", PackedShape(),
      ": [num_blocks, block_size, block_size]");
  return {};
}

namespace {

Status InferPack(const Call& call) {
  const Layout layout(call);
  TF_FUSED_TRY(layout.Check());
  const Shape& dense = call.input(kTensor).shape;
  TF_FUSED_REQUIRE(
      dense.rank() >= 2 && Compatible(dense.DropFirst(dense.rank() - 2), layout.DenseShape()),
      "dense has shape ", dense, ", but to fit its layout must end in ", layout.DenseShape());
  call.output(kOutput).shape = dense.DropLast(2).Append(layout.PackedShape());
  return {};
}

// Gives the output the shape of the packed input, with its last three sizes replaced by `tail`.
Status InferFromPacked(const Call& call, Shape (Layout::*tail)() const) {
  const Layout layout(call);
  TF_FUSED_TRY(layout.Check());
  TF_FUSED_TRY(layout.RequirePacked("blocks", call.input(kTensor).shape));
  call.output(kOutput).shape = call.input(kTensor).shape.DropLast(3).Append((layout.*tail)());
  return {};
}

Status InferUnpack(const Call& call) { return InferFromPacked(call, &Layout::DenseShape); }
Status InferSoftmax(const Call& call) { return InferFromPacked(call, &Layout::PackedShape); }

Status InferSoftmaxGrad(const Call& call) {
  TF_FUSED_TRY(InferSoftmax(call));
  return RequireShape("upstream", call.input(kUpstream), call.input(kTensor).shape);
}

constexpr Input kDenseInputs[] = {{"dense"}, kMaskInput};
constexpr Input kPackedInputs[] = {{"blocks"}, kMaskInput};
constexpr Input kGradientInputs[] = {{"output"}, kMaskInput, {"upstream"}};
constexpr Output kOutputs[] = {{"output"}};
constexpr Output kGradients[] = {GradientOf(kTensor, "dblocks")};

}  // namespace
}  // namespace block_layout

const Op kBlockPack = {"BlockPack",
                       "The kept blocks of a dense tensor.",
                       block_layout::kDenseInputs,
                       block_layout::kOutputs,
                       block_layout::kLayoutAttributes,
                       block_layout::InferPack};
const Op kBlockUnpack = {"BlockUnpack",
                         "A dense tensor from its kept blocks, with zeros elsewhere.",
                         block_layout::kPackedInputs,
                         block_layout::kOutputs,
                         block_layout::kLayoutAttributes,
                         block_layout::InferUnpack};
const Op kBlockSoftmax = {"BlockSoftmax",
                          "Softmax along each row, over the kept blocks.",
                          block_layout::kPackedInputs,
                          block_layout::kOutputs,
                          block_layout::kLayoutAttributes,
                          block_layout::InferSoftmax};
const Op kBlockSoftmaxGrad = {
    "BlockSoftmaxGrad",       "The gradient of a block softmax.", block_layout::kGradientInputs,
    block_layout::kGradients, block_layout::kLayoutAttributes,    block_layout::InferSoftmaxGrad};

}  // namespace tf_fused
