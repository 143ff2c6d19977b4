// Runs the custom calls of xla_kernels.cc on the CPU, on XLA's threads and in its buffers.
#include "cc/host/huge_pages.h"
#include "cc/tf/xla_cpu_threads.h"

namespace tf_fused::tf {
namespace {

namespace ffi = xla::ffi;

Status Run(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
           ffi::Span<const int64_t> encoded) {
  XlaCall compiled;
  TF_FUSED_TRY(Decode(encoded, compiled));
  host::CallStorage storage(compiled.node);
  XlaScratch scratch;
  TF_FUSED_TRY(BindBuffers(compiled.node, operands, results, storage, scratch));
  for (const Tensor& output : storage.outputs) {
    host::AdviseHugePages(output.data, output.shape.elements() * SizeOf(output.dtype));
  }
  host::AdviseHugePages(scratch.data, scratch.bytes);
  return RunOnXlaThreads(threads, compiled, storage.call, [&](int64_t bytes, void*& data) {
    TF_FUSED_REQUIRE(bytes <= scratch.bytes, "this XLA program was compiled for another processor");
    data = scratch.data;
    return Status();
  });
}

ffi::Error Handle(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Span<const int64_t> encoded) {
  return ToXla(Run(threads, operands, results, encoded));
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle, Binding<ffi::ThreadPool>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), kXlaTarget, "Host", kHandler);

}  // namespace
}  // namespace tf_fused::tf
