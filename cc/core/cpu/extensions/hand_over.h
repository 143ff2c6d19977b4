// An *extension* is an instruction set that adds only a faster product of bfloat16 to an older set,
// which TF_FUSED_EXTENDS names. Its build compiles only the kernels that gain from its
// instructions, and runs them only for bfloat16. It hands all other work over to the older set's
// build, which saves much of its compile time.
#pragma once

#include "cc/core/cpu/dispatch.h"

namespace tf_fused::cpu::TF_FUSED_EXTENDS {
extern const InstructionSet kInstructionSet;
}

namespace tf_fused::cpu::TF_FUSED_ISA {

inline constexpr const InstructionSet& kOlder = TF_FUSED_EXTENDS::kInstructionSet;

// Runs a call with this build's kernel if it has one for the op and the type, and otherwise with
// the older set's. Every entry in an extension's table of kernels calls this.
Status RunOrHandOver(const Op& op, const Call& call, Context& context);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
