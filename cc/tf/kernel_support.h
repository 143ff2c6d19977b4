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

inline constexpr tensorflow::DataType kGpuTypes[] = {tensorflow::DT_HALF, tensorflow::DT_BFLOAT16,
                                                     tensorflow::DT_FLOAT};

// Registers Kernel(op, construction) for each of `ops`: in `types`, or without them in every type.
template <class Kernel>
bool RegisterOps(Span<const Op* const> ops, const char* device,
                 absl::Span<const tensorflow::DataType> types = {}) {
  class Factory final : public tensorflow::kernel_factory::OpKernelFactory {
   public:
    explicit Factory(const Op& op) : op_(op) {}
    tensorflow::OpKernel* Create(tensorflow::OpKernelConstruction* construction) override {
      return new Kernel(op_, construction);
    }

   private:
    const Op& op_;
  };
  for (const Op* op : ops) {
    tensorflow::KernelDefBuilder definition(OpName(*op).c_str());
    if (!types.empty()) definition.TypeConstraint("T", types);
    tensorflow::kernel_factory::OpKernelRegistrar(
        definition.Device(device).Build(), "tf_fused::Kernel", std::make_unique<Factory>(*op));
  }
  return true;
}

}  // namespace tf_fused::tf
