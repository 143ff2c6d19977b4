// What a CUDA kernel gets from its caller: a stream, and scratch memory on the device.
//
// As on the CPU, an op runs twice. The first, counting run has no memory and launches nothing, so
// all it does is count the scratch that it takes. Host code never reads a tensor, and never waits
// for the device.
#pragma once

#include "cc/core/base/arena.h"

namespace tf_fused::cuda {

struct Context {
  // Makes the context of the counting run.
  Context() = default;
  // Makes the context of the real run. `scratch` is aligned to 16 bytes, and is as large as the
  // counting run found.
  Context(void* stream, void* scratch) : counts_only(false), stream(stream), arena(scratch) {}

  bool counts_only = true;
  void* stream = nullptr;
  Arena arena;
  // Why a launch failed, or null if none did. After a failure, later launches are skipped.
  const char* launch_error = nullptr;
};

}  // namespace tf_fused::cuda
