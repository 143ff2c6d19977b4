// Whether this process may use AMX.
#pragma once

namespace tf_fused::cpu::amx {

// Returns whether the processor multiplies tiles of bfloat16 and Linux lets the process use them.
// Linux refuses if any thread has a signal stack too small for the tiles, and after it has agreed
// it refuses such stacks instead. So this is called only where AMX is asked for.
bool Acquire();

}  // namespace tf_fused::cpu::amx
