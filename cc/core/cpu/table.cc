// Defines the InstructionSet (dispatch.h) of the build that this file is compiled for.
#include "cc/core/cpu/dispatch.h"
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/microkernel.h"

#if defined(TF_FUSED_EXTENDS)
#include "cc/core/cpu/extensions/hand_over.h"
#endif
#if defined(TF_FUSED_AMX)
#include "cc/core/cpu/extensions/amx/instructions.h"
#endif

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

#if defined(TF_FUSED_EXTENDS)
#define TF_FUSED_KERNEL(name) \
  [](const Call& call, Context& context) { return RunOrHandOver(k##name, call, context); },
#else
#define TF_FUSED_KERNEL(name) Run##name,
#endif
constexpr Kernel kKernels[] = {TF_FUSED_FOR_EACH_OP(TF_FUSED_KERNEL)};

double MultiplyAddLoop(DType dtype, int64_t steps) {
#if defined(TF_FUSED_EXTENDS)
  if (dtype != DType::kBFloat16) return kOlder.multiply_add_loop(dtype, steps);
#endif
#if defined(TF_FUSED_AMX)
  const amx::WholeTiles tiles;
  for (int64_t step = 0; step < steps; ++step) {
    amx::AddProduct<0, 4, 6>(), amx::AddProduct<1, 4, 7>();
    amx::AddProduct<2, 5, 6>(), amx::AddProduct<3, 5, 7>();
  }
  return 2.0 * steps * 4 * amx::kSide * amx::kSide * amx::kSide * PairMath::kDepthPerWord;
#else
  return WithMath(dtype, [steps](auto math) {
    using Math = decltype(math);
    using T = typename Math::Sum;
    constexpr int kChains = kRegisters * 3 / 4;
    Vec<T> sums[kChains] = {};
    Vec<typename Math::Word> factor = {};
    for (int64_t step = 0; step < steps; ++step) {
      TF_FUSED_UNROLL
      for (Vec<T>& sum : sums) {
        // The optimiser would otherwise merge the chains.
        KeepInRegister(sum);
        KeepInRegister(factor);
        sum = Math::MultiplyAdd(factor, factor, sum);
      }
    }
    return 2.0 * steps * kChains * kLanes<T> * Math::kDepthPerWord;
  });
#endif
}

}  // namespace

#define TF_FUSED_QUOTE(name) #name
#define TF_FUSED_NAME_OF(isa) TF_FUSED_QUOTE(isa)
extern const InstructionSet kInstructionSet = {TF_FUSED_NAME_OF(TF_FUSED_ISA), kKernels,
                                               MultiplyAddLoop};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
