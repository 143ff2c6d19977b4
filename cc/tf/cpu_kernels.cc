// Runs every core op as a TensorFlow CPU kernel, on TensorFlow's threads and in its memory.
#include "cc/core/cpu/dispatch.h"
#include "cc/host/huge_pages.h"
#include "cc/host/worker_pool.h"
#include "cc/tf/kernel_support.h"
#include "tensorflow/core/platform/threadpool.h"

namespace tf_fused::tf {
namespace {

using tensorflow::OpKernelContext;

class CpuKernel final : public tensorflow::OpKernel {
 public:
  CpuKernel(const Op& op, tensorflow::OpKernelConstruction* construction)
      : OpKernel(construction), node_(ReadNode(op, construction->def())) {
    const cpu::InstructionSet* instruction_set = nullptr;
    OP_REQUIRES_OK(construction, ToTensorFlow(cpu::ActiveInstructionSet(instruction_set)));
    kernel_ = instruction_set->KernelFor(op);
  }

  void Compute(OpKernelContext* context) override {
    host::CallStorage storage(node_);
    OP_REQUIRES_OK(context, ToTensorFlow(ReadInputs(context, storage)));
    OP_REQUIRES_OK(context, ToTensorFlow(Infer(*node_.op, storage.call)));
    OP_REQUIRES_OK(context, AllocateOutputs(context, storage));
    OP_REQUIRES_OK(context, Run(context, storage.call));
  }

 private:
  static Status ReadInputs(OpKernelContext* context, host::CallStorage& storage) {
    for (int i = 0; i < storage.inputs.size(); ++i) {
      const tensorflow::Tensor& input = context->input(i);
      Tensor& tensor = storage.inputs[i];
      tensor.dtype = ToCore(input.dtype());
      tensor.data = input.data();
      TF_FUSED_TRY(host::ReadShape(
          input.dims(), [&](int axis) { return input.dim_size(axis); }, tensor.shape));
    }
    return {};
  }

  absl::Status AllocateOutputs(OpKernelContext* context, host::CallStorage& storage) const {
    int index = 0;
    for (int i = 0; i < node_.op->outputs.size(); ++i) {
      const Output& output = node_.op->outputs[i];
      for (Tensor& tensor : storage.call.outputs[i]) {
        if (output.aliases != kNoInput) {
          context->set_output(index, context->input(storage.PositionOf(output.aliases)));
        } else {
          TF_RETURN_IF_ERROR(Allocate(context, index, storage.PositionOf(output.reuses), tensor));
        }
        ++index;
      }
    }
    return absl::OkStatus();
  }

  absl::Status Allocate(OpKernelContext* context, int index, int reusable, Tensor& tensor) const {
    TF_RETURN_IF_ERROR(
        CheckOutputType(node_, index, context->expected_output_dtype(index), tensor.dtype));
    tensor.wanted =
        !node_.op->is_gradient() || (!IsSkipped(node_, index) && context->output_required(index));
    tensorflow::TensorShape shape;
    for (int64_t size : tensor.wanted ? tensor.shape : Shape{0}) {
      TF_RETURN_IF_ERROR(shape.AddDimWithStatus(size));
    }
    tensorflow::Tensor* allocated = nullptr;
    TF_RETURN_IF_ERROR(reusable >= 0 ? context->forward_input_or_allocate_output({reusable}, index,
                                                                                 shape, &allocated)
                                     : context->allocate_output(index, shape, &allocated));
    tensor.data = tensor.wanted ? allocated->data() : nullptr;
    host::AdviseHugePages(tensor.data, allocated->TotalBytes());
    return absl::OkStatus();
  }

  absl::Status Run(OpKernelContext* context, const Call& call) const {
    const auto& threads = *context->device()->tensorflow_cpu_worker_threads();
    tensorflow::TensorShape size;
    TF_RETURN_IF_ERROR(
        size.AddDimWithStatus(cpu::ScratchBytes(kernel_, call, threads.num_threads)));
    tensorflow::Tensor scratch;
    static_assert(tensorflow::Allocator::kAllocatorAlignment % cpu::kCacheLine == 0);
    TF_RETURN_IF_ERROR(context->allocate_temp(tensorflow::DT_UINT8, size, &scratch));
    host::AdviseHugePages(scratch.data(), scratch.TotalBytes());
    host::WorkerPool pool(
        [&](std::function<void()> help) { threads.workers->Schedule(std::move(help)); });
    cpu::Context kernel_context(threads.num_threads, pool, scratch.data());
    return ToTensorFlow(kernel_(call, kernel_context));
  }

  const Node node_;
  cpu::Kernel kernel_ = nullptr;
};

[[maybe_unused]] const bool kRegistered = RegisterEveryOp<CpuKernel>(tensorflow::DEVICE_CPU);

}  // namespace
}  // namespace tf_fused::tf
