// The list of ops. Each is defined in a folder beside this file.
#pragma once

#include "cc/core/base/op.h"

// These macros apply X to the name of each op that has CUDA kernels, and to that of every op. The
// adapters and the tables of kernels are made from them.
#define TF_FUSED_FOR_EACH_GPU_OP(X) \
  X(Attention)                      \
  X(AttentionGrad)                  \
  X(QkvProjection)                  \
  X(QkvProjectionGrad)              \
  X(Einsum)                         \
  X(EinsumGrad)                     \
  X(BlockEinsum)                    \
  X(BlockEinsumGrad)                \
  X(BlockPack)                      \
  X(BlockUnpack)                    \
  X(BlockSoftmax)                   \
  X(BlockSoftmaxGrad)               \
  X(ScaledIndexAdd)                 \
  X(ScaledIndexAddGrad)             \
  X(IndexSelectCat)                 \
  X(IndexSelectCatGrad)             \
  X(AdditiveScores)                 \
  X(AdditiveScoresGrad)             \
  X(ExpertMatmul)                   \
  X(ExpertMatmulGrad)

#define TF_FUSED_FOR_EACH_OP(X) \
  TF_FUSED_FOR_EACH_GPU_OP(X)   \
  X(TriangleMultiplication)     \
  X(TriangleMultiplicationGrad) \
  X(OuterProductMean)           \
  X(OuterProductMeanGrad)       \
  X(LinearCrossEntropy)         \
  X(LinearCrossEntropyGrad)

namespace tf_fused {

#define TF_FUSED_DECLARE_OP(name) extern const Op k##name;
TF_FUSED_FOR_EACH_OP(TF_FUSED_DECLARE_OP)
#undef TF_FUSED_DECLARE_OP

#define TF_FUSED_ADDRESS_OF_OP(name) &k##name,
inline constexpr const Op* kAllOps[] = {TF_FUSED_FOR_EACH_OP(TF_FUSED_ADDRESS_OF_OP)};
inline constexpr const Op* kGpuOps[] = {TF_FUSED_FOR_EACH_GPU_OP(TF_FUSED_ADDRESS_OF_OP)};
#undef TF_FUSED_ADDRESS_OF_OP

}  // namespace tf_fused
