// Runs the custom calls of xla_kernels.cc on the CPU, on XLA's threads and in its buffers.
#include "cc/core/cpu/dispatch.h"
#include "cc/host/huge_pages.h"
#include "cc/host/worker_pool.h"
#include "cc/tf/xla_buffers.h"

namespace tf_fused::tf {
namespace {

namespace ffi = xla::ffi;

Status Run(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
           ffi::Span<const int64_t> encoded) {
  XlaCall compiled;
  TF_FUSED_TRY(Decode({encoded.begin(), static_cast<int>(encoded.size())}, compiled));
  host::CallStorage storage(compiled.node);
  XlaScratch scratch;
  TF_FUSED_TRY(BindBuffers(compiled.node, operands, results, storage, scratch));
  for (const Tensor& output : storage.outputs) {
    host::AdviseHugePages(output.data, output.shape.elements() * SizeOf(output.dtype));
  }
  host::AdviseHugePages(scratch.data, scratch.bytes);

  const cpu::InstructionSet* instruction_set = nullptr;
  TF_FUSED_TRY(cpu::ActiveInstructionSet(instruction_set));
  const cpu::Kernel kernel = instruction_set->KernelFor(*compiled.node.op);
  TF_FUSED_REQUIRE(cpu::ScratchBytes(kernel, storage.call, compiled.workers) <= scratch.bytes,
                   "this XLA program was compiled for another processor");
  host::WorkerPool pool([&](std::function<void()> help) { threads.Schedule(std::move(help)); });
  cpu::Context context(compiled.workers, pool, scratch.data);
  return kernel(storage.call, context);
}

ffi::Error Handle(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Span<const int64_t> encoded) {
  return ToXla(Run(threads, operands, results, encoded));
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<ffi::Span<const int64_t>>(kXlaAttribute));
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), kXlaTarget, "Host", kHandler);

}  // namespace
}  // namespace tf_fused::tf
