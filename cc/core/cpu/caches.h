// The cache sizes of this machine, from which kernels derive their block sizes.
#pragma once

#include <cstdint>

namespace tf_fused::cpu {

// The sizes of the level 2 cache and of the last level, in bytes.
struct Caches {
  int64_t level2;
  int64_t last_level;
};

const Caches& MachineCaches();

}  // namespace tf_fused::cpu
