// Compiles every core op, under XLA, to a custom call. Keep this the only file that includes the
// compiler's headers: they take half a minute to read.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cc/core/cpu/dispatch.h"
#include "cc/core/cuda/dispatch.h"
#include "cc/tf/kernel_support.h"
#include "cc/tf/xla_bounds.h"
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

xla::Shape SizeList(int64_t count) { return RowMajor(DType::kInt32, {count}); }

// The operands and the results of a custom call, as they are gathered.
struct CustomCall {
  void AddOperand(xla::XlaOp operand, xla::Shape shape) {
    operands.push_back(operand);
    operand_shapes.push_back(std::move(shape));
  }

  void AddResult(DType dtype, const Shape& shape) {
    has_only_empty_results &= shape.elements() == 0;
    result_shapes.push_back(RowMajor(dtype, shape));
  }

  // Gives one op for each result, and one more for `last`, which is no output of the op.
  std::vector<xla::XlaOp> Emit(xla::XlaBuilder* builder, const char* target,
                               const XlaCall& compiled, xla::Shape last) {
    result_shapes.push_back(std::move(last));
    const std::string attributes = absl::StrCat(
        "{", kXlaAttribute, " = array<i64: ", absl::StrJoin(Encode(compiled), ", "), ">}");
    // XLA would drop a call that has only empty results, and with it the check of its indices.
    const bool has_side_effect = has_only_empty_results;
    const xla::XlaOp tuple = xla::CustomCallWithLayout(
        builder, target, operands, xla::ShapeUtil::MakeTupleShape(result_shapes), operand_shapes,
        attributes, has_side_effect, {}, nullptr, xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
    std::vector<xla::XlaOp> results;
    for (size_t i = 0; i < result_shapes.size(); ++i) {
      results.push_back(xla::GetTupleElement(tuple, i));
    }
    return results;
  }

  std::vector<xla::XlaOp> operands;
  std::vector<xla::Shape> operand_shapes, result_shapes;
  bool has_only_empty_results = true;
};

class XlaKernel : public tensorflow::XlaOpKernel {
 public:
  XlaKernel(const Op& op, tensorflow::OpKernelConstruction* construction)
      : XlaOpKernel(construction), node_(ReadNode(op, construction->def())) {}

  void Compile(XlaOpKernelContext* context) final {
    host::CallStorage storage(node_);
    std::vector<BoundedShape> shapes;
    OP_REQUIRES_OK(context, ReadInputs(context, storage, shapes));
    MarkResults(node_, storage.call);
    const bool is_static = std::all_of(shapes.begin(), shapes.end(), [](const BoundedShape& x) {
      return std::count(x.sizes.begin(), x.sizes.end(), kUnknown) == 0;
    });
    std::vector<xla::XlaOp> results;
    OP_REQUIRES_OK(context,
                   ToTensorFlow(is_static ? EmitStatic(context, storage, results)
                                          : EmitBounded(context, storage, shapes, results)));
    for (int i = 0; i < storage.outputs.size(); ++i) {
      OP_REQUIRES_OK(context, CheckOutputType(node_, i, context->expected_output_dtype(i),
                                              storage.outputs[i].dtype));
    }
    SetOutputs(context, storage, results);
  }

 private:
  // The steps that depend on the device.
  virtual Status Plan(XlaOpKernelContext* context, const Call& call, XlaCall& compiled,
                      int64_t& scratch_bytes) const = 0;
  virtual Status PlanBounded(XlaOpKernelContext* context, XlaCall& compiled) const = 0;
  virtual bool RunsCallsWithEmptyResults() const = 0;

  static absl::Status ReadInputs(XlaOpKernelContext* context, host::CallStorage& storage,
                                 std::vector<BoundedShape>& shapes) {
    for (int i = 0; i < storage.inputs.size(); ++i) {
      const absl::StatusOr<xla::Shape> shape = context->InputXlaShape(i);
      TF_RETURN_IF_ERROR(shape.status());
      const auto bounds = shape->dimensions();
      Tensor& tensor = storage.inputs[i];
      tensor.dtype = ToCore(context->input_type(i));
      TF_RETURN_IF_ERROR(ToTensorFlow(
          host::ReadShape(bounds.size(), [&](int axis) { return bounds[axis]; }, tensor.shape)));
      shapes.push_back({tensor.shape, tensor.shape});
      for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
        if (bounds[axis] < 0) return absl::InvalidArgumentError("under XLA a size needs a bound");
        if (shape->is_dynamic_dimension(axis)) shapes.back().sizes[axis] = kUnknown;
      }
    }
    return absl::OkStatus();
  }

  Status EmitStatic(XlaOpKernelContext* context, const host::CallStorage& storage,
                    std::vector<xla::XlaOp>& results) const {
    TF_FUSED_TRY(Infer(*node_.op, storage.call));
    XlaCall compiled = {node_};
    int64_t scratch_bytes = 0;
    TF_FUSED_TRY(Plan(context, storage.call, compiled, scratch_bytes));
    TF_FUSED_REQUIRE(scratch_bytes < kMaxSize / 2, OpName(*node_.op),
                     " needs more scratch memory than can be addressed");
    CustomCall call;
    for (int i = 0; i < storage.inputs.size(); ++i) {
      call.AddOperand(context->Input(i),
                      RowMajor(storage.inputs[i].dtype, storage.inputs[i].shape));
    }
    for (const Tensor& output : storage.outputs) {
      if (output.wanted) call.AddResult(output.dtype, output.shape);
    }
    if (call.has_only_empty_results && !RunsCallsWithEmptyResults()) return {};
    results = call.Emit(context->builder(), kXlaTarget, compiled,
                        xla::ShapeUtil::MakeShapeWithDescendingLayout(
                            xla::U8, {scratch_bytes + kXlaScratchAlignment}));
    return {};
  }

  // XLA passes no bounded size through a custom call, so the sizes go in and come out as numbers.
  Status EmitBounded(XlaOpKernelContext* context, host::CallStorage& storage,
                     const std::vector<BoundedShape>& inputs,
                     std::vector<xla::XlaOp>& results) const {
    XlaCall compiled = {node_};
    TF_FUSED_TRY(PlanBounded(context, compiled));
    std::vector<BoundedShape> outputs;
    TF_FUSED_TRY(InferBounds(*node_.op, inputs, storage, outputs));

    xla::XlaBuilder* builder = context->builder();
    CustomCall call;
    std::vector<xla::XlaOp> sizes;
    for (int i = 0; i < storage.inputs.size(); ++i) {
      xla::XlaOp padded = context->Input(i);
      for (int axis = 0; axis < inputs[i].sizes.rank(); ++axis) {
        const bool is_bounded = inputs[i].sizes[axis] == kUnknown;
        sizes.push_back(xla::Reshape(is_bounded ? xla::GetDimensionSize(context->Input(i), axis)
                                                : xla::ConstantR0(builder, kXlaStaticSize),
                                     {1}));
        if (is_bounded) padded = xla::RemoveDynamicDimension(padded, axis);
      }
      call.AddOperand(padded, RowMajor(storage.inputs[i].dtype, inputs[i].bounds));
    }
    call.AddOperand(xla::ConcatInDim(builder, sizes, 0), SizeList(sizes.size()));

    std::vector<const BoundedShape*> wanted;
    int64_t axes = 0;
    for (int i = 0; i < storage.outputs.size(); ++i) {
      if (!storage.outputs[i].wanted) continue;
      call.AddResult(storage.outputs[i].dtype, outputs[i].bounds);
      wanted.push_back(&outputs[i]);
      axes += outputs[i].bounds.rank();
    }
    results = call.Emit(builder, kXlaBoundedTarget, compiled, SizeList(axes));

    int64_t next = 0;
    for (size_t i = 0; i < wanted.size(); ++i) {
      for (int axis = 0; axis < wanted[i]->sizes.rank(); ++axis, ++next) {
        if (wanted[i]->sizes[axis] != kUnknown) continue;
        TF_FUSED_REQUIRE(wanted[i]->bounds[axis] <= INT32_MAX, "a result may have shape ",
                         wanted[i]->bounds, ", but under XLA a size that depends on values must ",
                         "be below 2^31");
        const xla::XlaOp size = xla::Slice(results.back(), {next}, {next + 1}, {1});
        results[i] = xla::SetDimensionSize(results[i], xla::Reshape(size, {}), axis);
      }
    }
    return {};
  }

  // There are no `results` if the call was left out because they are all empty.
  void SetOutputs(XlaOpKernelContext* context, const host::CallStorage& storage,
                  const std::vector<xla::XlaOp>& results) const {
    int index = 0, result = 0;
    for (int i = 0; i < node_.op->outputs.size(); ++i) {
      const int alias = storage.PositionOf(node_.op->outputs[i].aliases);
      for (const Tensor& tensor : storage.call.outputs[i]) {
        if (tensor.wanted && !results.empty()) {
          context->SetOutput(index, results[result++]);
        } else if (alias >= 0) {
          context->SetOutput(index, context->Input(alias));
        } else {
          tensorflow::TensorShape shape;
          for (int64_t size : tensor.wanted ? tensor.shape : Shape{0}) {
            OP_REQUIRES_OK(context, shape.AddDimWithStatus(size));
          }
          context->SetConstantOutput(
              index, tensorflow::Tensor(context->expected_output_dtype(index), shape));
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
    compiled.workers = Workers(context);
    scratch_bytes =
        cpu::ScratchBytes(instruction_set->KernelFor(*compiled.node.op), call, compiled.workers);
    return {};
  }

  Status PlanBounded(XlaOpKernelContext* context, XlaCall& compiled) const override {
    compiled.workers = Workers(context);
    return {};
  }

  bool RunsCallsWithEmptyResults() const override { return true; }

  static int Workers(XlaOpKernelContext* context) {
    return context->op_kernel_context()->device()->tensorflow_cpu_worker_threads()->num_threads;
  }
};

// Not through REGISTER_XLA_OP: TensorFlow reads that list once, and so would miss this library if
// any function had run before it was loaded.
[[maybe_unused]] const bool kRegisteredOnCpu = RegisterOps<XlaCpuKernel>(kAllOps, "XLA_CPU_JIT");

#if TF_FUSED_WITH_CUDA
class XlaGpuKernel final : public XlaKernel {
 public:
  using XlaKernel::XlaKernel;

 private:
  Status Plan(XlaOpKernelContext*, const Call& call, XlaCall& compiled,
              int64_t& scratch_bytes) const override {
    return cuda::ScratchBytes(*compiled.node.op, call, scratch_bytes);
  }

  // The true sizes lie on the card, and no op waits for it.
  Status PlanBounded(XlaOpKernelContext*, XlaCall& compiled) const override {
    return Status::Invalid(
        "under XLA on a GPU, no size of an input of ", OpName(*compiled.node.op),
        " may depend on values, as that of tf.boolean_mask or of x[:i] does; pad it to a fixed "
        "size, or call this op outside jit_compile");
  }

  // Such a call can raise nothing on a card and may launch nothing, and some versions of XLA fail
  // when they record no launch for a CUDA graph.
  bool RunsCallsWithEmptyResults() const override { return false; }
};

[[maybe_unused]] const bool kRegisteredOnGpu =
    RegisterOps<XlaGpuKernel>(kGpuOps, "XLA_GPU_JIT", kGpuTypes);
#endif

}  // namespace
}  // namespace tf_fused::tf
