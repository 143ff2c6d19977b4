// The CPU kernels of expert_matmul. They sort the slots (see ../expert_matmul.h) by expert, and
// make one product for each expert that has any.
//
// Tasks divide rows and columns, but never a sum. The choice of kernel for an expert depends on its
// number of slots, and not on a task's share of them. So the bits of the results do not depend on
// the thread count.
#include "cc/core/cpu/kernels.h"

#include "cc/core/ops/expert_matmul/cpu/row_products.h"
#include "cc/core/ops/expert_matmul/cpu/weight_gradients.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace experts {
namespace {

// Calls function(TypeTag<S>, Math) for the type of the call.
template <class Function>
void WithTypes(DType dtype, const Function& function) {
  WithMath(dtype, [&](auto math) {
    WithOperandType<decltype(math)>(dtype, [&](auto tag) { function(tag, math); });
  });
}

Status CheckIndex(const Tensor& index, const Problem& problem, Context& context) {
  Status status;
  context.Once([&] {
    for (int64_t slot = 0; slot < problem.slots && status.ok(); ++slot) {
      const int64_t expert = index.IntegerAt(slot);
      if (expert < 0 || expert >= problem.experts) {
        status = Status::Invalid("index at position ", slot, " is ", expert,
                                 ", but must be at least 0 and below ", problem.experts);
      }
    }
  });
  return status;
}

}  // namespace
}  // namespace experts

Status RunExpertMatmul(const Call& call, Context& context) {
  using namespace experts;
  const Problem problem(call);
  TF_FUSED_TRY(CheckIndex(call.input(kIndex), problem, context));
  if (problem.has_nothing_to_sum) return ZeroOutputs(call, context);
  const Plan plan(call, problem, context);
  WithTypes(plan.kernels.dtype, [&](auto tag, auto math) {
    WriteRows<TF_FUSED_TYPE_OF(tag), decltype(math)>(plan, call.input(kX), plan.channels,
                                                     plan.outputs, call.optional_input(kBiases),
                                                     call.output(kY), context);
  });
  return {};
}

Status RunExpertMatmulGrad(const Call& call, Context& context) {
  using namespace experts;
  const Problem problem(call);
  TF_FUSED_TRY(CheckIndex(call.input(kIndex), problem, context));
  if (problem.has_nothing_to_sum) return ZeroOutputs(call, context);
  const Plan plan(call, problem, context);
  const Tensor& upstream = call.input(kUpstream);
  WithTypes(upstream.dtype, [&](auto tag, auto math) {
    using S = TF_FUSED_TYPE_OF(tag);
    using Math = decltype(math);
    if (const Tensor* dbiases = call.wanted_output(kDBiases)) {
      WriteBiasGradients<S>(plan, upstream, *dbiases, context);
    }
    if (problem.channels == 0) return;
    if (const Tensor* dx = call.wanted_output(kDX)) {
      problem.slots_per_row > 1
          ? SumRows<S, Math>(plan, upstream, *dx, context)
          : WriteRows<S, Math>(plan, upstream, plan.outputs, plan.channels, nullptr, *dx, context);
    }
    if (const Tensor* dkernels = call.wanted_output(kDKernels)) {
      WriteKernelGradients<Math>(plan, call.input(kX), upstream, *dkernels, context);
    }
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
