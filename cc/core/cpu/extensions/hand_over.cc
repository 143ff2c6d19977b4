// Lists the ops and routes that an extension computes itself, and forwards the others.
#include "cc/core/cpu/extensions/hand_over.h"

#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/engine.h"

#if defined(TF_FUSED_AMX)
#include "cc/core/cpu/extensions/amx/instructions.h"
#endif

// These list the ops that this build has kernels for, and the engine's routes that it leaves to the
// older build. flags.bzl lists the sources to match.
#define TF_FUSED_FOR_EACH_PRODUCT_OP(X) \
  X(Attention) X(QkvProjection) X(Einsum) X(BlockEinsum) X(ExpertMatmul) X(LinearCrossEntropy)
#if defined(TF_FUSED_AMX)
#define TF_FUSED_FOR_EACH_OWN_OP TF_FUSED_FOR_EACH_PRODUCT_OP
#define TF_FUSED_FOR_EACH_OLDER_ROUTE(X) \
  X(MultiplyByStreaming)                 \
  X(MultiplyByDots) X(MultiplyByRowUpdates) X(MultiplyByDotTiles) X(MultiplyAlongBatch)
#else
// Additive scores and row updates round so many results that doing it in one instruction pays.
#define TF_FUSED_FOR_EACH_OWN_OP(X) TF_FUSED_FOR_EACH_PRODUCT_OP(X) X(AdditiveScores)
#define TF_FUSED_FOR_EACH_OLDER_ROUTE(X) X(MultiplyByStreaming) X(MultiplyByDots)
#endif

namespace tf_fused::cpu::TF_FUSED_EXTENDS {
#define TF_FUSED_DECLARE_ROUTE(name) void name(const Product&, DType, Context&);
TF_FUSED_FOR_EACH_OLDER_ROUTE(TF_FUSED_DECLARE_ROUTE)
}  // namespace tf_fused::cpu::TF_FUSED_EXTENDS

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// Returns this build's kernel for `op`, or null if it has none.
Kernel OwnKernelFor(const Op& op) {
#define TF_FUSED_FIND_KERNEL(name)       \
  if (&op == &k##name) return Run##name; \
  if (&op == &k##name##Grad) return Run##name##Grad;
  TF_FUSED_FOR_EACH_OWN_OP(TF_FUSED_FIND_KERNEL)
  return nullptr;
}

bool IsInBFloat16(const Op& op, const Call& call) {
  for (int i = 0; i < op.inputs.size(); ++i) {
    if (op.inputs[i].type == TypeRule::kShared && !call.inputs[i].empty()) {
      return call.input(i).dtype == DType::kBFloat16;
    }
  }
  return false;
}

}  // namespace

Status RunOrHandOver(const Op& op, const Call& call, Context& context) {
  const Kernel own = OwnKernelFor(op);
  if (!own || !IsInBFloat16(op, call)) return kOlder.KernelFor(op)(call, context);
#if defined(TF_FUSED_AMX)
  context.task_wrapper = [](TaskFunction::Erased run, const void* body, int64_t task, int worker) {
    const amx::WholeTiles tiles;
    run(body, task, worker);
  };
#endif
  return own(call, context);
}

#define TF_FUSED_HAND_OVER_ROUTE(name)                               \
  void name(const Product& product, DType dtype, Context& context) { \
    TF_FUSED_EXTENDS::name(product, dtype, context);                 \
  }
TF_FUSED_FOR_EACH_OLDER_ROUTE(TF_FUSED_HAND_OVER_ROUTE)

}  // namespace tf_fused::cpu::TF_FUSED_ISA
