#include "cc/core/cpu/extensions/amx/permission.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Weak and visible, so that the tests' emulator can answer in the processor's place.
extern "C" [[gnu::weak, gnu::visibility("default")]] bool TfFusedProcessorHasAmx() {
  constexpr unsigned kBFloat16 = 1 << 22, kTiles = 1 << 24;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBFloat16) && (d & kTiles);
}

namespace tf_fused::cpu::amx {

bool Acquire() {
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack. A kernel that does not
  // save the tiles refuses too.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted =
      TfFusedProcessorHasAmx() && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}

}  // namespace tf_fused::cpu::amx
#else
bool tf_fused::cpu::amx::Acquire() { return false; }
#endif
