// The two 16-bit float types. They are for storage only, and all arithmetic is done in float.
#pragma once

#include <cstdint>

namespace tf_fused::cuda {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

}  // namespace tf_fused::cuda
