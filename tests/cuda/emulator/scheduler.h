// Runs one block of CUDA threads as fibers.
//
// A warp runs as far as it can, to a barrier or its end, before the next one starts. That is the
// schedule under which a missing barrier does the most harm.
#pragma once

#include <functional>

namespace tf_fused::emulator {

inline constexpr int kLanes = 32;

extern int current_thread;

// `reversed` starts from the last warp, and in each warp from the last lane.
void RunThreads(int threads, bool reversed, const std::function<void()>& body);

// Returns once every thread of the block has called it.
void Barrier();

// Waits for the whole warp. Then `operation` runs once, on what each lane has brought.
using WarpOperation = void (*)(void* const* brought);
void Converge(WarpOperation operation, void* own);

// For what would be undefined on a GPU.
[[noreturn]] void Fail(const char* message);

}  // namespace tf_fused::emulator
