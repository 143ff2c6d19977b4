// Runs every core op as a TensorFlow CPU kernel, on TensorFlow's threads and in its memory.
#include "cc/core/cpu/dispatch.h"
#include "cc/host/huge_pages.h"
#include "cc/host/worker_pool.h"
#include "cc/tf/core_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

namespace tf_fused::tf {
namespace {

class CpuKernel final : public CoreKernel {
 public:
  CpuKernel(const Op& op, tensorflow::OpKernelConstruction* construction)
      : CoreKernel(op, construction) {
    const cpu::InstructionSet* instruction_set = nullptr;
    OP_REQUIRES_OK(construction, ToTensorFlow(cpu::ActiveInstructionSet(instruction_set)));
    kernel_ = instruction_set->KernelFor(op);
  }

 private:
  absl::Status Run(Context* context, const Call& call) const override {
    const auto& threads = *context->device()->tensorflow_cpu_worker_threads();
    tensorflow::Tensor scratch;
    TF_RETURN_IF_ERROR(
        AllocateScratch(context, cpu::ScratchBytes(kernel_, call, threads.num_threads), scratch));
    for (const Span<Tensor>& outputs : call.outputs) {
      for (const Tensor& output : outputs) {
        host::AdviseHugePages(output.data, output.shape.elements() * SizeOf(output.dtype));
      }
    }
    host::AdviseHugePages(scratch.data(), scratch.TotalBytes());
    host::WorkerPool pool(
        [&](std::function<void()> help) { threads.workers->Schedule(std::move(help)); });
    cpu::Context kernel_context(threads.num_threads, pool, scratch.data());
    return ToTensorFlow(kernel_(call, kernel_context));
  }

  cpu::Kernel kernel_ = nullptr;
};

[[maybe_unused]] const bool kRegistered = RegisterOps<CpuKernel>(kAllOps, tensorflow::DEVICE_CPU);

}  // namespace
}  // namespace tf_fused::tf
