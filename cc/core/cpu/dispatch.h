// Chooses among the instruction sets that the kernels were compiled for.
#pragma once

#include <array>

#include "cc/core/base/op.h"
#include "cc/core/cpu/context.h"

namespace tf_fused::cpu {

// Runs a call that has passed Infer. Fails only on bad values, such as an index out of range.
using Kernel = Status (*)(const Call& call, Context& context);

struct InstructionSet {
  const char* name;
  // One for each entry of kAllOps.
  const Kernel* kernels;
  // Runs `steps` rounds of independent multiply-adds in registers, as used for `dtype`, and
  // returns how many floating-point operations that was. Benchmarks time it to find the ceiling.
  double (*multiply_add_loop)(DType dtype, int64_t steps);

  Kernel KernelFor(const Op& op) const;
};

// From the oldest to the newest.
inline constexpr std::array<std::string_view, 5> kInstructionSetNames = {
    "baseline", "avx2", "avx512", "avx512_bf16", "amx_bf16"};

// The first few of them, which this machine can run. It asks Linux for the use of AMX.
Span<const InstructionSet* const> AvailableInstructionSets();

// The newest one that TF_FUSED_MAX_ISA allows. The variable is read once. amx_bf16 has never run on
// a real processor, so it is allowed only by name.
Status ActiveInstructionSet(const InstructionSet*& chosen);

int64_t ScratchBytes(Kernel kernel, const Call& call, int workers);

}  // namespace tf_fused::cpu
