// The 16-bit floats, as storage only: all arithmetic is on float.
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
