// An *extension* is an instruction set that adds only a faster product of bfloat16 to an older one,
// which TF_FUSED_EXTENDS names. Its build holds the kernels that use that product, in that type
// alone, and hands all other work to the older build. That saves two thirds of its compile time.
#pragma once

#include "cc/core/cpu/dispatch.h"

namespace tf_fused::cpu::TF_FUSED_EXTENDS {
extern const InstructionSet kInstructionSet;
}

namespace tf_fused::cpu::TF_FUSED_ISA {

inline constexpr const InstructionSet& kOlder = TF_FUSED_EXTENDS::kInstructionSet;

// The kernel of every op in this build's table.
Status RunOrHandOver(const Op& op, const Call& call, Context& context);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
