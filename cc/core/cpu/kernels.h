// The entry point of each op's kernel, for the instruction set being compiled.
#pragma once

#include "cc/core/cpu/context.h"
#include "cc/core/ops/registry.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

#define TF_FUSED_DECLARE_KERNEL(name) Status Run##name(const Call& call, Context& context);
TF_FUSED_FOR_EACH_OP(TF_FUSED_DECLARE_KERNEL)
#undef TF_FUSED_DECLARE_KERNEL

}  // namespace tf_fused::cpu::TF_FUSED_ISA
