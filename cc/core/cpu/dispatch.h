// Chooses among the instruction sets that the kernels were compiled for.
#pragma once

#include <array>

#include "cc/core/base/op.h"
#include "cc/core/cpu/context.h"

namespace tf_fused::cpu {

// A function that runs a call which has passed Infer. It fails only on bad values, such as an index
// out of range.
using Kernel = Status (*)(const Call& call, Context& context);

// The kernels as compiled for one instruction set.
struct InstructionSet {
  const char* name;
  // The kernel of each entry of kAllOps, in the same order.
  const Kernel* kernels;
  // Runs `steps` rounds of the multiply-add that `dtype` uses, all in registers, and returns the
  // number of floating-point operations. Benchmarks time it to find the processor's peak speed.
  double (*multiply_add_loop)(DType dtype, int64_t steps);

  Kernel KernelFor(const Op& op) const;
};

// The names of the instruction sets, from the oldest to the newest.
inline constexpr std::array<std::string_view, 5> kInstructionSetNames = {
    "baseline", "avx2", "avx512", "avx512_bf16", "amx_bf16"};

// Returns the names of those that the processor has. It asks for no permission.
Span<const std::string_view> InstructionSetsOfProcessor();

// Returns the instruction sets that this machine can run, oldest first. If the processor has AMX,
// this asks Linux for permission to use it.
Span<const InstructionSet* const> AvailableInstructionSets();

// Sets `chosen` to the newest available set that TF_FUSED_MAX_ISA allows. The variable is read
// once. amx_bf16 has never run on a real processor, so it is chosen only if the variable names it.
Status ActiveInstructionSet(const InstructionSet*& chosen);

// Returns the bytes of scratch that a call needs, by making the counting run (see context.h).
int64_t ScratchBytes(Kernel kernel, const Call& call, int workers);

}  // namespace tf_fused::cpu
