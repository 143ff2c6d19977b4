// When results in some type count as right.
#pragma once

#include <algorithm>
#include <cmath>

#include "cc/tests/harness.h"

namespace tf_fused::testing {

inline double LargestOf(const std::vector<double>& values) {
  double largest = 0;
  for (double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

// The position of the first tensor that is wrong, or -1. Each is measured against its own largest
// value. But a sum that cancels keeps the noise of its terms, which are as large as the op's other
// tensors. That is so for a tensor that is zero throughout, and may be for a single number.
inline int FirstDisagreement(const Results& actual, const Results& exact, DType dtype) {
  // Two roundings in the half types, and some dozens in the others.
  constexpr double kTolerances[] = {0x1p-9, 0x1p-6, 1e-5, 1e-13};
  double largest_of_all = 0;
  for (const auto& tensor : exact) largest_of_all = std::max(largest_of_all, LargestOf(tensor));
  for (size_t i = 0; i < exact.size(); ++i) {
    const double own = LargestOf(exact[i]);
    const bool cancels = own <= 1e-12 * largest_of_all || exact[i].size() == 1;
    const double bound = (cancels ? largest_of_all : own) * kTolerances[static_cast<int>(dtype)];
    if (!std::equal(actual[i].begin(), actual[i].end(), exact[i].begin(), exact[i].end(),
                    [bound](double a, double b) { return std::abs(a - b) <= bound; })) {
      return static_cast<int>(i);
    }
  }
  return -1;
}

}  // namespace tf_fused::testing
