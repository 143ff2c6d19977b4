// Finds which instruction sets the processor has, and applies TF_FUSED_MAX_ISA.
#include "cc/core/cpu/dispatch.h"

#include <cstdlib>

#include "cc/core/cpu/extensions/amx/permission.h"
#include "cc/core/ops/registry.h"

namespace tf_fused::cpu {

// How many instruction sets, from the oldest on, are linked in. A test build may define fewer.
#if !defined(TF_FUSED_ISA_COUNT)
#if defined(__x86_64__)
#define TF_FUSED_ISA_COUNT 5
#else
#define TF_FUSED_ISA_COUNT 1
#endif
#endif

// table.cc defines this once for each instruction set.
#define TF_FUSED_DECLARE_ISA(isa)              \
  namespace isa {                              \
  extern const InstructionSet kInstructionSet; \
  }
TF_FUSED_DECLARE_ISA(baseline)
TF_FUSED_DECLARE_ISA(avx2)
TF_FUSED_DECLARE_ISA(avx512)
TF_FUSED_DECLARE_ISA(avx512_bf16)
TF_FUSED_DECLARE_ISA(amx_bf16)

namespace {

constexpr const InstructionSet* kLinked[] = {
    &baseline::kInstructionSet,
#if TF_FUSED_ISA_COUNT > 1
    &avx2::kInstructionSet,
#endif
#if TF_FUSED_ISA_COUNT > 2
    &avx512::kInstructionSet,
#endif
#if TF_FUSED_ISA_COUNT > 3
    &avx512_bf16::kInstructionSet,
#endif
#if TF_FUSED_ISA_COUNT > 4
    &amx_bf16::kInstructionSet,
#endif
};

// How many instruction sets come before amx_bf16.
constexpr int kWithoutAmx = 4;

int CountRunnableWithoutAmx() {
#if defined(TF_FUSED_EMULATE_AVX512)
  return kWithoutAmx;
#elif defined(__x86_64__)
  // __builtin_cpu_supports also checks that the operating system saves the registers. F16C is not
  // checked, because some compilers cannot, and every processor with AVX2 and FMA has it.
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  return 1 + has_avx2 + has_avx512 + has_bf16;
#else
  return 1;
#endif
}

// Returns how many of the oldest `most` instruction sets can run here. `has_amx` is called only if
// the answer depends on it.
int CountRunnable(int most, bool (*has_amx)() = amx::Acquire) {
  most = std::min(most, TF_FUSED_ISA_COUNT);
  const int count = CountRunnableWithoutAmx();
  return std::min(most, count + (count == kWithoutAmx && most > count && has_amx()));
}

struct Choice {
  Status status;
  const InstructionSet* chosen = nullptr;
};

Choice Choose() {
  const char* cap = std::getenv("TF_FUSED_MAX_ISA");
  if (!cap || !*cap) return {{}, kLinked[CountRunnable(kWithoutAmx) - 1]};
  const auto* found = std::find(kInstructionSetNames.begin(), kInstructionSetNames.end(), cap);
  if (found == kInstructionSetNames.end()) {
    return {Status::Invalid("TF_FUSED_MAX_ISA is '", cap,
                            "', but must be baseline, avx2, avx512, avx512_bf16 or amx_bf16")};
  }
  const int allowed = static_cast<int>(found - kInstructionSetNames.begin()) + 1;
  return {{}, kLinked[CountRunnable(allowed) - 1]};
}

}  // namespace

Kernel InstructionSet::KernelFor(const Op& op) const {
  return kernels[std::find(std::begin(kAllOps), std::end(kAllOps), &op) - kAllOps];
}

Span<const std::string_view> InstructionSetsOfProcessor() {
  return {kInstructionSetNames.data(), CountRunnable(TF_FUSED_ISA_COUNT, amx::IsPresent)};
}

Span<const InstructionSet* const> AvailableInstructionSets() {
  return {kLinked, CountRunnable(TF_FUSED_ISA_COUNT)};
}

Status ActiveInstructionSet(const InstructionSet*& chosen) {
  static const Choice choice = Choose();
  chosen = choice.chosen;
  return choice.status;
}

int64_t ScratchBytes(Kernel kernel, const Call& call, int workers) {
  Context counting(workers);
  // A counting run reads no values, so it cannot fail.
  static_cast<void>(kernel(call, counting));
  return counting.arena.peak();
}

}  // namespace tf_fused::cpu
