// What the OpKernels of every device have in common.
#pragma once

#include <memory>

#include "cc/core/ops/registry.h"
#include "cc/tf/conversions.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_fused::tf {

inline Node ReadNode(const Op& op, const tensorflow::NodeDef& definition) {
  return ReadNode(op, [&](const std::string& name) {
    return ToCore(tensorflow::AttrSlice(definition).Find(name));
  });
}

// An attribute sets the type of some outputs, and a raw op may be given a wrong one.
inline absl::Status CheckOutputType(const Node& node, int index, tensorflow::DataType asked,
                                    DType needed) {
  if (ToCore(asked) == needed) return absl::OkStatus();
  const Output* output = node.op->outputs.begin();
  while ((index -= node.OutputCount(*output)) >= 0) ++output;
  return ToTensorFlow(
      Status::Invalid(output->name, " was asked for as ", ToCore(asked), ", but must be ", needed));
}

// Registers Kernel(op, construction) for each core op.
template <class Kernel>
bool RegisterEveryOp(const char* device) {
  class Factory final : public tensorflow::kernel_factory::OpKernelFactory {
   public:
    explicit Factory(const Op& op) : op_(op) {}
    tensorflow::OpKernel* Create(tensorflow::OpKernelConstruction* construction) override {
      return new Kernel(op_, construction);
    }

   private:
    const Op& op_;
  };
  for (const Op* op : kAllOps) {
    tensorflow::kernel_factory::OpKernelRegistrar(
        tensorflow::KernelDefBuilder(OpName(*op).c_str()).Device(device).Build(),
        "tf_fused::Kernel", std::make_unique<Factory>(*op));
  }
  return true;
}

}  // namespace tf_fused::tf
