// Integer arithmetic on sizes and ranges.
#pragma once

#include <cstdint>
#include <limits>

namespace tf_fused {

inline constexpr int64_t kMaxSize = std::numeric_limits<int64_t>::max();

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t Clamp(int64_t x, int64_t low, int64_t high) { return Max(low, Min(x, high)); }
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return a / b + (a % b != 0); }
constexpr int64_t RoundUp(int64_t a, int64_t step) { return CeilDiv(a, step) * step; }

// A product and a sum that stop at kMaxSize instead of wrapping around. No allocation can be that
// large, so an overflow ends in an error.
constexpr int64_t SaturatingMul(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? kMaxSize : product;
}
constexpr int64_t SaturatingAdd(int64_t a, int64_t b) {
  int64_t sum = 0;
  return __builtin_add_overflow(a, b, &sum) ? kMaxSize : sum;
}

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin;
  int64_t end;
  constexpr int64_t size() const { return end - begin; }
};

// The intersection of two ranges, and the smallest range that holds both. A range of size 0 or less
// counts as empty.
constexpr Range Overlap(Range a, Range b) { return {Max(a.begin, b.begin), Min(a.end, b.end)}; }
constexpr Range Hull(Range a, Range b) {
  return a.size() <= 0 ? b : b.size() <= 0 ? a : Range{Min(a.begin, b.begin), Max(a.end, b.end)};
}

// Cuts [0, total) into consecutive pieces of size `step`. Only the last piece may be shorter.
struct Partition {
  int64_t total = 0;
  int64_t step = 1;

  // Cuts into at most `pieces` even pieces, whose size is a multiple of `multiple`.
  static constexpr Partition Into(int64_t total, int64_t pieces, int64_t multiple = 1) {
    return {total, RoundUp(Max(1, CeilDiv(total, Max(1, pieces))), multiple)};
  }
  // Cuts into the fewest even pieces that are no longer than `limit`, rounded up to `multiple`.
  static constexpr Partition AtMost(int64_t total, int64_t limit, int64_t multiple = 1) {
    return Into(total, CeilDiv(total, Max(1, limit)), multiple);
  }

  constexpr int64_t count() const { return CeilDiv(total, step); }
  constexpr Range operator[](int64_t i) const { return {i * step, Min(total, (i + 1) * step)}; }
};

}  // namespace tf_fused
