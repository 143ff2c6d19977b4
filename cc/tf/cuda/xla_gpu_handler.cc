// Runs the custom calls of xla_kernels.cc on a GPU, on XLA's stream and in its buffers.
#include "cc/core/cuda/dispatch.h"
#include "cc/tf/xla_buffers.h"

namespace tf_fused::tf {
namespace {

namespace ffi = xla::ffi;

Status Run(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
           ffi::Span<const int64_t> encoded) {
  XlaCall compiled;
  TF_FUSED_TRY(Decode({encoded.begin(), static_cast<int>(encoded.size())}, compiled));
  host::CallStorage storage(compiled.node);
  XlaScratch scratch;
  TF_FUSED_TRY(BindBuffers(compiled.node, operands, results, storage, scratch));
  int64_t needed = 0;
  TF_FUSED_TRY(cuda::ScratchBytes(*compiled.node.op, storage.call, needed));
  TF_FUSED_REQUIRE(needed <= scratch.bytes,
                   "this XLA program was compiled for another version of tf_fused");
  return cuda::Enqueue(*compiled.node.op, storage.call, stream, scratch.data);
}

ffi::Error Handle(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Span<const int64_t> encoded) {
  return ToXla(Run(stream, operands, results, encoded));
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<void*>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<ffi::Span<const int64_t>>(kXlaAttribute));
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), kXlaTarget, "CUDA", kHandler);

}  // namespace
}  // namespace tf_fused::tf
