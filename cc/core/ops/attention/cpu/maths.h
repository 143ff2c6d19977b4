// The Maths that this build of attention has kernels for. avx512_bf16 differs from avx512 only in
// bfloat16, so it leaves the other types to that build, which saves half a minute of compiling.
#pragma once

#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/microkernel.h"
#include "cc/core/ops/attention/attention.h"

// By the build's name, since -march=native gives every build the same instructions.
#define TF_FUSED_HANDS_OVER_avx512_bf16 1
#define TF_FUSED_JOIN(a, b) a##b
#define TF_FUSED_HANDS_OVER_IN(isa) TF_FUSED_JOIN(TF_FUSED_HANDS_OVER_, isa)
#define TF_FUSED_HANDS_OVER TF_FUSED_HANDS_OVER_IN(TF_FUSED_ISA)

#if TF_FUSED_HANDS_OVER
#define TF_FUSED_FOR_EACH_ATTENTION_MATH(X) X(PairMath)

namespace tf_fused::cpu::avx512 {
Status RunAttention(const Call& call, Context& context);
Status RunAttentionGrad(const Call& call, Context& context);
}  // namespace tf_fused::cpu::avx512
#else
#define TF_FUSED_FOR_EACH_ATTENTION_MATH(X) TF_FUSED_FOR_EACH_MATH(X)
#endif

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

enum class Direction { kForward, kBackward };

// Calls run(Math()) for the query's type, or hands the call to the build that has that Math.
template <class Run>
Status RunOrHandOver([[maybe_unused]] Direction direction, const Call& call,
                     [[maybe_unused]] Context& context, const Run& run) {
  const DType dtype = call.input(attention::kQuery).dtype;
#if TF_FUSED_HANDS_OVER
  if (dtype != DType::kBFloat16) {
    return direction == Direction::kForward ? avx512::RunAttention(call, context)
                                            : avx512::RunAttentionGrad(call, context);
  }
  run(PairMath());
#else
  WithMath(dtype, run);
#endif
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
