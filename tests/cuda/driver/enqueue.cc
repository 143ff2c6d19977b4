// Stands between the glue and cuda::Enqueue, by the linker's --wrap. The emulator can read any
// memory, so only here would a tensor on the host or on another card be noticed.
//
// TF_FUSED_WRONG_OP names an op whose first result gets the wrong sign.
#include <cstdlib>
#include <cstring>

#include "cc/core/cuda/dispatch.h"
#include "tests/cuda/driver/stand_in.h"

namespace tf_fused::cuda {

decltype(Enqueue) RealEnqueue asm("__real_" TF_FUSED_ENQUEUE);
decltype(Enqueue) CheckedEnqueue asm("__wrap_" TF_FUSED_ENQUEUE);

namespace {

int64_t BytesOf(const Tensor& tensor) {
  // An output that is an input under another name has no data.
  return tensor.wanted && tensor.data ? tensor.shape.elements() * SizeOf(tensor.dtype) : 0;
}

Status RequireOnDevice(const char* name, const void* data, int64_t bytes) {
  TF_FUSED_REQUIRE(bytes == 0 || stand_in::DeviceOfMemory(data, bytes) == stand_in::CurrentDevice(),
                   name, " is not in the memory of the current device");
  return {};
}

template <class Argument>
Status RequireOnDevice(Span<const Argument> arguments,
                       const InlineVector<Span<Tensor>, kMaxArguments>& tensors) {
  for (int i = 0; i < arguments.size(); ++i) {
    for (const Tensor& tensor : tensors[i]) {
      TF_FUSED_TRY(RequireOnDevice(arguments[i].name, tensor.data, BytesOf(tensor)));
    }
  }
  return {};
}

void Negate(const Tensor& tensor) {
  const int size = SizeOf(tensor.dtype);
  for (int64_t i = size - 1; i < BytesOf(tensor); i += size) tensor.as<uint8_t>()[i] ^= 0x80;
}

}  // namespace

Status CheckedEnqueue(const Op& op, const Call& call, void* stream, void* scratch) {
  int64_t scratch_bytes = 0;
  TF_FUSED_TRY(ScratchBytes(op, call, scratch_bytes));
  TF_FUSED_TRY(RequireOnDevice("scratch", scratch, scratch_bytes));
  TF_FUSED_TRY(RequireOnDevice(op.inputs, call.inputs));
  TF_FUSED_TRY(RequireOnDevice(op.outputs, call.outputs));
  // XLA reuses its buffers. If scratch overlaps an input, this shows it too.
  if (scratch_bytes) std::memset(scratch, 0xff, scratch_bytes);
  TF_FUSED_TRY(RealEnqueue(op, call, stream, scratch));
  stand_in::RecordLaunch(op.name, stream);
  const char* wrong = std::getenv("TF_FUSED_WRONG_OP");
  if (wrong && std::strcmp(wrong, op.name) == 0) Negate(call.output(0));
  return {};
}

}  // namespace tf_fused::cuda
