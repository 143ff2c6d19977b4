// Overlaps the loads of one step with the arithmetic of the step before.
#pragma once

#include "cc/core/cuda/hardware.cuh"

namespace tf_fused::cuda {

// Makes what the block's threads have copied or stored visible to all of them.
TF_FUSED_DEVICE void PublishCopies() {
  WaitForCopies();
  SyncBlock();
}

// find(index) gives the first step from `index` on that has work: something with an `index`, which
// is false if there is none. All threads must find the same. load(step, stage) starts copies into
// one of kStages buffers, and compute(step, stage) uses them.
//
// Copies started earlier have arrived by the first compute. On return, the buffers are free.
template <int kStages = 2, class Find, class Load, class Compute>
TF_FUSED_DEVICE void Pipeline(int64_t first, const Find& find, const Load& load,
                              const Compute& compute) {
  static_assert(kStages == 1 || kStages == 2);
  auto step = find(first);
  if (step) load(step, 0);
  for (int stage = 0; step; stage ^= kStages - 1) {
    // Past this barrier, no thread still reads the other stage either.
    PublishCopies();
    const auto next = find(step.index + 1);
    if (kStages == 2 && next) load(next, stage ^ 1);
    compute(step, stage);
    if (kStages == 1 && next) {
      SyncBlock();
      load(next, 0);
    }
    step = next;
  }
  PublishCopies();
}

}  // namespace tf_fused::cuda
