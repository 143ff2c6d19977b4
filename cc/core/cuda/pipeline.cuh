// A loop that overlaps the loads of each step with the arithmetic of the step before.
#pragma once

#include "cc/core/cuda/hardware.cuh"

namespace tf_fused::cuda {

// Makes what the block's threads have copied or stored visible to all of them.
TF_FUSED_DEVICE void PublishCopies() {
  WaitForCopies();
  SyncBlock();
}

// Runs the steps from `first` on, with kStages buffers in shared memory, which are called stages.
//
//   find(index)           Returns the first step from `index` on that has work. A step has an
//                         `index`, and converts to false at the end. All threads must agree.
//   load(step, stage)     Starts the copies into a stage.
//   compute(step, stage)  Uses what those copies brought.
//
// Copies that the caller started earlier arrive before the first compute. On return, no thread uses
// the buffers any more.
template <int kStages = 2, class Find, class Load, class Compute>
TF_FUSED_DEVICE void Pipeline(int64_t first, const Find& find, const Load& load,
                              const Compute& compute) {
  static_assert(kStages == 1 || kStages == 2);
  auto step = find(first);
  if (step) load(step, 0);
  for (int stage = 0; step; stage ^= kStages - 1) {
    // After this barrier no thread still reads the other stage, so that can be loaded again.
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
