// Finds out whether this process may use AMX.
#pragma once

namespace tf_fused::cpu::amx {

// Returns whether the processor has AMX for bfloat16. It changes nothing.
bool IsPresent();

// Asks Linux for the use of AMX. Returns true if the processor has AMX for bfloat16 and Linux
// agrees. Linux refuses if any thread has a signal stack that is too small for the tiles, and once
// it has agreed, it refuses such stacks instead. So call this only when AMX is asked for.
bool Acquire();

}  // namespace tf_fused::cpu::amx
