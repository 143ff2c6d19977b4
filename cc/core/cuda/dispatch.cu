// Finds an op's CUDA kernels and runs them, either to count their scratch or to launch them.
#include "cc/core/cuda/dispatch.h"

#include "cc/core/cuda/card.h"
#include "cc/core/cuda/kernels.h"

namespace tf_fused::cuda {
namespace {

#define TF_FUSED_KERNEL(name) Run##name,
constexpr Status (*kKernels[])(const Call&, Context&) = {TF_FUSED_FOR_EACH_GPU_OP(TF_FUSED_KERNEL)};

Status Run(const Op& op, const Call& call, Context& context) {
  TF_FUSED_REQUIRE(call.input(0).dtype != DType::kFloat64, op.inputs[0].name,
                   " has type float64, but on a GPU must be float16, bfloat16 or float32");
  const auto* found = std::find(std::begin(kGpuOps), std::end(kGpuOps), &op);
  TF_FUSED_REQUIRE(found != std::end(kGpuOps), op.name, " has no CUDA kernel");
  TF_FUSED_TRY(kKernels[found - kGpuOps](call, context));
  return context.launch_error ? LaunchFailure(context.launch_error) : Status();
}

}  // namespace

Status ScratchBytes(const Op& op, const Call& call, int64_t& bytes) {
  Context counting;
  TF_FUSED_TRY(Run(op, call, counting));
  bytes = counting.arena.peak();
  return {};
}

Status Enqueue(const Op& op, const Call& call, void* stream, void* scratch) {
  TF_FUSED_TRY(CheckCard());
  Context context(stream, scratch);
  return Run(op, call, context);
}

}  // namespace tf_fused::cuda
