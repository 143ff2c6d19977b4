// Asks the C library for the sizes of the caches.
#include "cc/core/cpu/caches.h"

#include <unistd.h>

#include "cc/core/base/arithmetic.h"

namespace tf_fused::cpu {
namespace {

// Returns sysconf(name), or `fallback` where the C library cannot tell, as on most Arm systems.
int64_t SizeOr(int name, int64_t fallback) {
  const int64_t size = sysconf(name);
  return size > 0 ? size : fallback;
}

}  // namespace

const Caches& MachineCaches() {
  // The last level counts as at most 32 MB. A larger figure is a sum over chiplets, or is shared
  // with many other cores.
  static const Caches caches = {Clamp(SizeOr(_SC_LEVEL2_CACHE_SIZE, 512 << 10), 256 << 10, 2 << 20),
                                Min(SizeOr(_SC_LEVEL3_CACHE_SIZE, 16 << 20), 32 << 20)};
  return caches;
}

}  // namespace tf_fused::cpu
