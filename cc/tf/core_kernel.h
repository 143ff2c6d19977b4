// A core op as an OpKernel, on any device: it checks the call and allocates the outputs.
#pragma once

#include "cc/core/base/arena.h"
#include "cc/tf/kernel_support.h"

namespace tf_fused::tf {

class CoreKernel : public tensorflow::OpKernel {
 public:
  using Context = tensorflow::OpKernelContext;

  CoreKernel(const Op& op, tensorflow::OpKernelConstruction* construction)
      : OpKernel(construction), node_(ReadNode(op, construction->def())) {}

  void Compute(Context* context) final {
    host::CallStorage storage(node_);
    OP_REQUIRES_OK(context, ToTensorFlow(ReadInputs(context, storage)));
    OP_REQUIRES_OK(context, ToTensorFlow(Infer(*node_.op, storage.call)));
    OP_REQUIRES_OK(context, AllocateOutputs(context, storage));
    OP_REQUIRES_OK(context, Run(context, storage.call));
  }

 protected:
  const Op& op() const { return *node_.op; }

  static absl::Status AllocateScratch(Context* context, int64_t bytes,
                                      tensorflow::Tensor& scratch) {
    static_assert(tensorflow::Allocator::kAllocatorAlignment % Arena::kAlignment == 0);
    tensorflow::TensorShape size;
    TF_RETURN_IF_ERROR(size.AddDimWithStatus(bytes));
    return context->allocate_temp(tensorflow::DT_UINT8, size, &scratch);
  }

 private:
  // The one step that depends on the device.
  virtual absl::Status Run(Context* context, const Call& call) const = 0;

  static Status ReadInputs(Context* context, host::CallStorage& storage) {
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

  absl::Status AllocateOutputs(Context* context, host::CallStorage& storage) const {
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

  absl::Status Allocate(Context* context, int index, int reusable, Tensor& tensor) const {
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
    return absl::OkStatus();
  }

  const Node node_;
};

}  // namespace tf_fused::tf
