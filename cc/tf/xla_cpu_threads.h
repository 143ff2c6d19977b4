// Runs a CPU kernel on XLA's threads, for both handlers of custom calls on the CPU.
#pragma once

#include "cc/core/cpu/dispatch.h"
#include "cc/host/worker_pool.h"
#include "cc/tf/xla_buffers.h"

namespace tf_fused::tf {

// `find_scratch(bytes, data)` points `data` at that much memory, or returns why it cannot.
template <class FindScratch>
Status RunOnXlaThreads(xla::ffi::ThreadPool threads, const XlaCall& compiled, const Call& call,
                       const FindScratch& find_scratch) {
  const cpu::InstructionSet* instruction_set = nullptr;
  TF_FUSED_TRY(cpu::ActiveInstructionSet(instruction_set));
  const cpu::Kernel kernel = instruction_set->KernelFor(*compiled.node.op);
  void* scratch = nullptr;
  TF_FUSED_TRY(find_scratch(cpu::ScratchBytes(kernel, call, compiled.workers), scratch));
  host::WorkerPool pool([&](std::function<void()> help) { threads.Schedule(std::move(help)); });
  cpu::Context context(compiled.workers, pool, scratch);
  return kernel(call, context);
}

}  // namespace tf_fused::tf
