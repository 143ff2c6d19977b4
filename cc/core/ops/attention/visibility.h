// Which keys a query sees by its position. Being constexpr, this serves the CPU and CUDA alike.
#pragma once

#include "cc/core/base/arithmetic.h"

namespace tf_fused::attention {

// The rule for one entry of the leading dimensions.
class Visibility {
 public:
  constexpr Visibility(bool causal, int64_t query_offset, int64_t queries, int64_t keys)
      // Clamping changes nothing that a query sees, and keeps later sums from overflowing.
      : ahead_(causal ? Clamp(query_offset, -queries, keys) : keys) {}

  // Of `keys` in all, `query` sees none from this one on.
  constexpr int64_t EndOfKeys(int64_t query, int64_t keys) const {
    return Clamp(query + ahead_ + 1, 0, keys);
  }
  // No query before this one sees `key`.
  constexpr int64_t FirstQuery(int64_t key) const { return Max(key - ahead_, 0); }

 private:
  // Query i sees no key past i + ahead_.
  int64_t ahead_;
};

}  // namespace tf_fused::attention
