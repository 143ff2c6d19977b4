// Asks the processor and Linux about AMX.
#include "cc/core/cpu/extensions/amx/permission.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// This function is weak and visible so that the tests' emulator can replace it.
extern "C" [[gnu::weak, gnu::visibility("default")]] bool TfFusedProcessorHasAmx() {
  constexpr unsigned kBFloat16 = 1 << 22, kTiles = 1 << 24;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBFloat16) && (d & kTiles);
}

namespace tf_fused::cpu::amx {

bool IsPresent() { return TfFusedProcessorHasAmx(); }

bool Acquire() {
  // These are ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack. A version of
  // Linux that does not support AMX refuses the request too.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted =
      IsPresent() && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}

}  // namespace tf_fused::cpu::amx
#else
bool tf_fused::cpu::amx::IsPresent() { return false; }
bool tf_fused::cpu::amx::Acquire() { return false; }
#endif
