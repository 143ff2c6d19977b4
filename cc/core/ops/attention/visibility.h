// What follows from the positions of a query and a key. Being constexpr, this serves the CPU and
// CUDA alike. Query i stands at position i + query_offset, and key j at j.
#pragma once

#include "cc/core/base/arithmetic.h"

namespace tf_fused::attention {

inline constexpr int64_t kUnbounded = -1;

// How far before and after its own position a query sees.
struct Window {
  int64_t left = kUnbounded;
  int64_t right = kUnbounded;

  constexpr bool bounded() const { return left != kUnbounded || right != kUnbounded; }
};

// Which keys a query sees, in one entry of the leading dimensions.
class Visibility {
 public:
  // Clamping changes nothing that a query sees, and keeps every sum from overflowing.
  constexpr Visibility(Window window, int64_t query_offset, int64_t queries, int64_t keys)
      : first_(window.left == kUnbounded || query_offset < window.left - queries
                   ? -queries
                   : Min(query_offset - window.left, keys)),
        last_(window.right == kUnbounded || query_offset > keys - window.right
                  ? keys
                  : Max(query_offset + window.right, -queries)) {}

  // Those of `keys` in all that any of `queries` sees.
  constexpr Range KeysOf(Range queries, int64_t keys) const {
    return {Max(queries.begin + first_, 0), Min(queries.end + last_, keys)};
  }
  // The reverse.
  constexpr Range QueriesOf(Range keys, int64_t queries) const {
    return {Max(keys.begin - last_, 0), Min(keys.end - first_, queries)};
  }

 private:
  // Query i sees the keys from i + first_ to i + last_.
  int64_t first_, last_;
};

// Which entry of a relative bias, a table of `size`, a key gets from a query.
class Distances {
 public:
  constexpr Distances(int64_t size, int64_t query_offset)
      : size_(size), shift_(size / 2 - Clamp(query_offset, -kFarOff, kFarOff)) {}

  // As if the table had no ends.
  constexpr int64_t Unclipped(int64_t query, int64_t key) const { return key - query + shift_; }
  constexpr int64_t Entry(int64_t query, int64_t key) const {
    return Clamp(Unclipped(query, key), 0, size_ - 1);
  }

 private:
  // Beyond any length and any table.
  static constexpr int64_t kFarOff = kMaxSize / 4;
  int64_t size_, shift_;
};

}  // namespace tf_fused::attention
