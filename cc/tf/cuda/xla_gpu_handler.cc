// Runs the custom calls of xla_kernels.cc on a GPU, on XLA's stream and in its buffers.
#include "cc/core/cuda/card.h"
#include "cc/core/cuda/dispatch.h"
#include "cc/tf/xla_buffers.h"

namespace tf_fused::tf {
namespace {

namespace ffi = xla::ffi;

// Fails if the call, or the card that it was given to, will not do.
Status Accept(const Node& node, ffi::RemainingArgs operands, ffi::RemainingRets results,
              host::CallStorage& storage, XlaScratch& scratch) {
  TF_FUSED_TRY(BindBuffers(node, operands, results, storage, scratch));
  int64_t needed = 0;
  TF_FUSED_TRY(cuda::ScratchBytes(*node.op, storage.call, needed));
  TF_FUSED_REQUIRE(needed <= scratch.bytes,
                   "this XLA program was compiled for another version of tf_fused");
  return cuda::CheckCard();
}

ffi::Error Handle(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Span<const int64_t> encoded) {
  XlaCall compiled;
  if (const Status status = Decode(encoded, compiled); !status.ok()) return ToXla(status);
  host::CallStorage storage(compiled.node);
  XlaScratch scratch;
  const Status accepted = Accept(compiled.node, operands, results, storage, scratch);
  if (!accepted.ok()) return ToXla(accepted);
  // The call was accepted, so what fails now is a launch.
  return ToXla(cuda::Enqueue(*compiled.node.op, storage.call, stream, scratch.data),
               ffi::ErrorCode::kInternal);
}

// With this trait XLA records the handler's launches in a CUDA graph, and replays them until a
// buffer moves. So the handler may only launch kernels on `stream`, at least one, and choose them
// by shapes, attributes and addresses. It must not allocate, wait for the card or read a tensor.
XLA_FFI_DEFINE_HANDLER(kHandler, Handle, Binding<ffi::PlatformStream<void*>>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), kXlaTarget, "CUDA", kHandler);

}  // namespace
}  // namespace tf_fused::tf
