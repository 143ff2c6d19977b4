// The rules that depend on the positions of a query and a key: the window and the relative bias.
// Query i stands at position i + query_offset, and key j at position j. The rules are constexpr so
// that the CPU and CUDA kernels can share them.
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

// Which keys the window lets each query see, in one entry of the leading dimensions.
class Visibility {
 public:
  // The bounds are clamped so that no sum overflows. That does not change which keys a query sees.
  constexpr Visibility(Window window, int64_t query_offset, int64_t queries, int64_t keys)
      : first_(window.left == kUnbounded || query_offset < window.left - queries
                   ? -queries
                   : Min(query_offset - window.left, keys)),
        last_(window.right == kUnbounded || query_offset > keys - window.right
                  ? keys
                  : Max(query_offset + window.right, -queries)) {}

  // The keys that at least one of `queries` sees. `keys` is the number of keys.
  constexpr Range KeysOf(Range queries, int64_t keys) const {
    return {Max(queries.begin + first_, 0), Min(queries.end + last_, keys)};
  }
  // The queries that see at least one of `keys`. `queries` is the number of queries.
  constexpr Range QueriesOf(Range keys, int64_t queries) const {
    return {Max(keys.begin - last_, 0), Min(keys.end - first_, queries)};
  }

 private:
  // Query i sees the keys from i + first_ to i + last_.
  int64_t first_, last_;
};

// Finds the entry of a relative bias, a table of `size` entries, that a query and a key use.
class Distances {
 public:
  constexpr Distances(int64_t size, int64_t query_offset)
      : size_(size), shift_(size / 2 - Clamp(query_offset, -kFarOff, kFarOff)) {}

  // The entry that they would use if the table had no ends.
  constexpr int64_t Unclipped(int64_t query, int64_t key) const { return key - query + shift_; }
  constexpr int64_t Entry(int64_t query, int64_t key) const {
    return Clamp(Unclipped(query, key), 0, size_ - 1);
  }

 private:
  // Offsets are clamped to this against overflow. It is beyond any length and any table.
  static constexpr int64_t kFarOff = kMaxSize / 4;
  int64_t size_, shift_;
};

}  // namespace tf_fused::attention
