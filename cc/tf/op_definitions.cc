// Registers every core op with TensorFlow, with its shape rules as the shape function.
#include "cc/core/ops/registry.h"
#include "cc/tf/conversions.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tf_fused::tf {
namespace {

using tensorflow::shape_inference::InferenceContext;

// Shape functions are not told the types, so this makes up ones that fit the signature.
void AssumeValidTypes(const Op& op, const Call& call) {
  for (int i = 0; i < op.inputs.size(); ++i) {
    const TypeRule rule = op.inputs[i].type;
    for (Tensor& tensor : call.inputs[i]) {
      tensor.dtype = rule == TypeRule::kBool    ? DType::kBool
                     : rule == TypeRule::kIndex ? DType::kInt64
                                                : DType::kFloat32;
    }
  }
}

absl::Status InferShapes(const Op& op, InferenceContext* context) {
  for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->UnknownShape());
  const Node node =
      ReadNode(op, [&](const std::string& name) { return ToCore(context->GetAttr(name)); });
  host::CallStorage storage(node);
  if (storage.inputs.size() != context->num_inputs() ||
      storage.outputs.size() != context->num_outputs()) {
    return absl::InvalidArgumentError("the node's attributes do not match its tensors");
  }
  for (int i = 0; i < context->num_inputs(); ++i) {
    const auto shape = context->input(i);
    if (!context->RankKnown(shape)) return absl::OkStatus();
    const auto size_at = [&](int axis) { return context->Value(context->Dim(shape, axis)); };
    TF_RETURN_IF_ERROR(
        ToTensorFlow(host::ReadShape(context->Rank(shape), size_at, storage.inputs[i].shape)));
  }
  AssumeValidTypes(op, storage.call);
  TF_RETURN_IF_ERROR(ToTensorFlow(Infer(op, storage.call)));
  for (int i = 0; i < context->num_outputs(); ++i) {
    std::vector<tensorflow::shape_inference::DimensionHandle> dimensions;
    for (int64_t size : IsSkipped(node, i) ? Shape{0} : storage.outputs[i].shape) {
      dimensions.push_back(size == kUnknown ? context->UnknownDim() : context->MakeDim(size));
    }
    context->set_output(i, context->MakeShape(dimensions));
  }
  return absl::OkStatus();
}

bool DefineOps() {
  for (const Op* op : kAllOps) {
    const Signature signature = SignatureOf(*op);
    tensorflow::register_op::OpDefBuilderWrapper builder(OpName(*op).c_str());
    for (const std::string& input : signature.inputs) builder.Input(input);
    for (const std::string& output : signature.outputs) builder.Output(output);
    for (const std::string& attribute : signature.attributes) builder.Attr(attribute);
    builder.Doc(op->summary);
    builder.SetShapeFn([op](InferenceContext* context) { return InferShapes(*op, context); });
    builder();
  }
  return true;
}

[[maybe_unused]] const bool kDefined = DefineOps();

}  // namespace
}  // namespace tf_fused::tf
