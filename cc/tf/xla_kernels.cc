// Compiles every core op, under XLA, to a custom call. Keep this the only file that includes the
// compiler's headers: they take half a minute to read.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cc/core/cpu/dispatch.h"
#include "cc/core/cuda/dispatch.h"
#include "cc/tf/kernel_support.h"
#include "cc/tf/xla_call.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace tf_fused::tf {
namespace {

using tensorflow::XlaOpKernelContext;

xla::Shape RowMajor(DType dtype, const Shape& shape) {
  constexpr xla::PrimitiveType kTypes[] = {xla::F16, xla::BF16, xla::F32, xla::F64,
                                           xla::S32, xla::S64,  xla::PRED};
  return xla::ShapeUtil::MakeShapeWithDescendingLayout(
      kTypes[static_cast<int>(dtype)], std::vector<int64_t>(shape.begin(), shape.end()));
}

class XlaKernel : public tensorflow::XlaOpKernel {
 public:
  XlaKernel(const Op& op, tensorflow::OpKernelConstruction* construction)
      : XlaOpKernel(construction), node_(ReadNode(op, construction->def())) {}

  void Compile(XlaOpKernelContext* context) final {
    host::CallStorage storage(node_);
    OP_REQUIRES_OK(context, ReadInputs(context, storage));
    OP_REQUIRES_OK(context, ToTensorFlow(Infer(*node_.op, storage.call)));
    for (int i = 0; i < storage.outputs.size(); ++i) {
      OP_REQUIRES_OK(context, CheckOutputType(node_, i, context->expected_output_dtype(i),
                                              storage.outputs[i].dtype));
    }
    MarkResults(node_, storage.call);
    XlaCall compiled = {node_};
    int64_t scratch_bytes = 0;
    OP_REQUIRES_OK(context, ToTensorFlow(Plan(context, storage.call, compiled, scratch_bytes)));
    OP_REQUIRES(context, scratch_bytes < kMaxSize / 2,
                absl::InvalidArgumentError(absl::StrCat(
                    OpName(*node_.op), " needs more scratch memory than can be addressed")));
    SetOutputs(context, storage, Emit(context, storage, compiled, scratch_bytes));
  }

 private:
  // The one step that depends on the device.
  virtual Status Plan(XlaOpKernelContext* context, const Call& call, XlaCall& compiled,
                      int64_t& scratch_bytes) const = 0;

  absl::Status ReadInputs(XlaOpKernelContext* context, host::CallStorage& storage) const {
    for (int i = 0; i < storage.inputs.size(); ++i) {
      const absl::StatusOr<xla::Shape> shape = context->InputXlaShape(i);
      TF_RETURN_IF_ERROR(shape.status());
      if (!shape->is_static()) {
        return absl::InvalidArgumentError(absl::StrCat(
            "input ", i, " of ", OpName(*node_.op), " has shape ", shape->ToString(),
            ", but under XLA no size may depend on values, as that of tf.boolean_mask or of x[:i] "
            "does; pad it to a fixed size, or call this op outside jit_compile"));
      }
      const auto sizes = shape->dimensions();
      Tensor& tensor = storage.inputs[i];
      tensor.dtype = ToCore(context->input_type(i));
      TF_RETURN_IF_ERROR(ToTensorFlow(
          host::ReadShape(sizes.size(), [&](int axis) { return sizes[axis]; }, tensor.shape)));
    }
    return absl::OkStatus();
  }

  static xla::XlaOp Emit(XlaOpKernelContext* context, const host::CallStorage& storage,
                         const XlaCall& compiled, int64_t scratch_bytes) {
    std::vector<xla::XlaOp> operands;
    std::vector<xla::Shape> operand_shapes, result_shapes;
    for (int i = 0; i < storage.inputs.size(); ++i) {
      operands.push_back(context->Input(i));
      operand_shapes.push_back(RowMajor(storage.inputs[i].dtype, storage.inputs[i].shape));
    }
    // XLA would drop a call that has only empty results, and with it the check of its indices.
    bool must_run = true;
    for (const Tensor& output : storage.outputs) {
      must_run &= !output.wanted || output.shape.elements() == 0;
      if (output.wanted) result_shapes.push_back(RowMajor(output.dtype, output.shape));
    }
    result_shapes.push_back(xla::ShapeUtil::MakeShapeWithDescendingLayout(
        xla::U8, {scratch_bytes + kXlaScratchAlignment}));
    const std::string attributes = absl::StrCat(
        "{", kXlaAttribute, " = array<i64: ", absl::StrJoin(Encode(compiled), ", "), ">}");
    return xla::CustomCallWithLayout(context->builder(), kXlaTarget, operands,
                                     xla::ShapeUtil::MakeTupleShape(result_shapes), operand_shapes,
                                     attributes, /*has_side_effect=*/must_run, {}, nullptr,
                                     xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
  }

  void SetOutputs(XlaOpKernelContext* context, const host::CallStorage& storage,
                  xla::XlaOp results) const {
    int index = 0, result = 0;
    for (int i = 0; i < node_.op->outputs.size(); ++i) {
      const int alias = storage.PositionOf(node_.op->outputs[i].aliases);
      for (const Tensor& tensor : storage.call.outputs[i]) {
        if (tensor.wanted) {
          context->SetOutput(index, xla::GetTupleElement(results, result++));
        } else if (alias >= 0) {
          context->SetOutput(index, context->Input(alias));
        } else {
          context->SetConstantOutput(
              index, tensorflow::Tensor(context->expected_output_dtype(index), {0}));
        }
        ++index;
      }
    }
  }

  const Node node_;
};

class XlaCpuKernel final : public XlaKernel {
 public:
  using XlaKernel::XlaKernel;

 private:
  Status Plan(XlaOpKernelContext* context, const Call& call, XlaCall& compiled,
              int64_t& scratch_bytes) const override {
    const cpu::InstructionSet* instruction_set = nullptr;
    TF_FUSED_TRY(cpu::ActiveInstructionSet(instruction_set));
    compiled.workers =
        context->op_kernel_context()->device()->tensorflow_cpu_worker_threads()->num_threads;
    scratch_bytes =
        cpu::ScratchBytes(instruction_set->KernelFor(*compiled.node.op), call, compiled.workers);
    return {};
  }
};

// Not through REGISTER_XLA_OP: TensorFlow reads that list once, and so would miss this library if
// any function had run before it was loaded.
[[maybe_unused]] const bool kRegistered = RegisterOps<XlaCpuKernel>(kAllOps, "XLA_CPU_JIT");

#if TF_FUSED_WITH_CUDA
class XlaGpuKernel final : public XlaKernel {
 public:
  using XlaKernel::XlaKernel;

 private:
  Status Plan(XlaOpKernelContext*, const Call& call, XlaCall& compiled,
              int64_t& scratch_bytes) const override {
    return cuda::ScratchBytes(*compiled.node.op, call, scratch_bytes);
  }
};

[[maybe_unused]] const bool kRegisteredOnGpu =
    RegisterOps<XlaGpuKernel>(kGpuOps, "XLA_GPU_JIT", kGpuTypes);
#endif

}  // namespace
}  // namespace tf_fused::tf
