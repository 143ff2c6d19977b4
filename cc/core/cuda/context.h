// What a CUDA kernel gets from its caller: a stream, and scratch memory on the device.
//
// As on the CPU, an op runs twice. The first run has no memory and launches nothing, so all it does
// is count the scratch that it takes. Host code never reads a tensor, and never waits for one.
#pragma once

#include "cc/core/base/arena.h"

namespace tf_fused::cuda {

struct Context {
  // For the counting run.
  Context() = default;
  // `scratch` is aligned to 16 bytes, and as large as a counting run found.
  Context(void* stream, void* scratch) : counts_only(false), stream(stream), arena(scratch) {}

  bool counts_only = true;
  void* stream = nullptr;
  Arena arena;
  // Why a launch failed, if one did. Later ones are then skipped.
  const char* launch_error = nullptr;
};

}  // namespace tf_fused::cuda
