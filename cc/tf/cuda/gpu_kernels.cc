// Runs every core op as a TensorFlow GPU kernel, on TensorFlow's stream and in its memory.
#include "cc/core/cuda/card.h"
#include "cc/core/cuda/dispatch.h"
#include "cc/tf/core_kernel.h"
#include "xla/stream_executor/stream.h"

namespace tf_fused::tf {
namespace {

class GpuKernel final : public CoreKernel {
 public:
  using CoreKernel::CoreKernel;

 private:
  absl::Status Run(Context* context, const Call& call) const override {
    int64_t bytes = 0;
    TF_RETURN_IF_ERROR(ToTensorFlow(cuda::ScratchBytes(op(), call, bytes)));
    TF_RETURN_IF_ERROR(ToTensorFlow(cuda::CheckCard()));
    // It is freed before the kernels have run, but only later work on this stream can reuse it.
    tensorflow::Tensor scratch;
    TF_RETURN_IF_ERROR(AllocateScratch(context, bytes, scratch));
    void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
    // The call and the card were accepted above, so what fails now is a launch.
    const Status status = cuda::Enqueue(op(), call, stream, scratch.data());
    return status.ok() ? absl::OkStatus() : absl::InternalError(std::string(status.message()));
  }
};

[[maybe_unused]] const bool kRegistered =
    RegisterOps<GpuKernel>(kGpuOps, tensorflow::DEVICE_GPU, kGpuTypes);

}  // namespace
}  // namespace tf_fused::tf
