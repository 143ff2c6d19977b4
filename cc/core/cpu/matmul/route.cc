#include "cc/core/cpu/matmul/route.h"

namespace tf_fused {
namespace {

// With at most this many uses of each element, a product is bound by memory.
constexpr int64_t kFewUses = 3;
// Shorter loops leave most lanes idle.
constexpr int64_t kMinVector = 8;

bool CanStream(const Axis& axis) { return axis.stride[kA] <= 1 && axis.stride[kB] <= 1; }

bool SuitsDotTiles(const Contraction& loops) {
  const int64_t rows = loops.rows.extent(), columns = loops.columns.extent();
  const Operand large = rows >= columns ? kA : kB;
  const int64_t narrow = Min(rows, columns), depth = loops.depth.extent();
  if (loops.depth.size() != 1 || loops.depth.InnerStride(large) != 1) return false;
  // The narrow operand is packed whole, and must stay in L2.
  if (narrow < 2 || Max(rows, columns) < 4 * narrow || depth > (1 << 16) / narrow) return false;
  // Each result ends with a sum across lanes, which only a long sum repays. The packed route wastes
  // lanes on a narrow b, and has to transpose a large one.
  return depth >= Max(64, 8 * narrow) && narrow <= (large == kA ? 12 : 64);
}

}  // namespace

const char* NameOf(Route route) {
  constexpr const char* kNames[] = {"packed", "batch lanes", "dot tiles", "dots", "row updates"};
  return kNames[static_cast<int>(route)];
}

Axes ResultLoops(const Contraction& loops, Axis* innermost) {
  const bool few_rows = loops.rows.extent() <= loops.columns.extent();
  if (innermost) *innermost = {1, {}};
  Axes result;
  for (const Axes* group : {&loops.batch, few_rows ? &loops.columns : &loops.rows,
                            few_rows ? &loops.rows : &loops.columns}) {
    for (const Axis& axis : *group) {
      if (innermost && innermost->size == 1 && axis.stride[kC] == 1) {
        *innermost = axis;
      } else {
        result.push_back(axis);
      }
    }
  }
  return result;
}

Route ChooseRoute(const Contraction& loops) {
  const int64_t batch = loops.batch.extent(), depth = loops.depth.extent();
  const int64_t rows = loops.rows.extent(), columns = loops.columns.extent();
  if (batch == 0 || rows == 0 || columns == 0 || depth == 0) return Route::kPacked;

  if (SuitsDotTiles(loops)) return Route::kDotTiles;

  const bool skinny = Min(rows, columns) <= kFewUses;
  Axis innermost;
  ResultLoops(loops, &innermost);
  const int64_t dot_length =
      skinny && depth > 1 && CanStream(loops.depth.back()) ? loops.depth.back().size : 0;
  // Without a sum, an operand that lies the other way is transposed tile by tile.
  const int64_t row_length = depth == 1 || (skinny && CanStream(innermost)) ? innermost.size : 0;
  if (Max(dot_length, row_length) >= kMinVector) {
    return dot_length > row_length ? Route::kDots : Route::kRowUpdates;
  }

  if (batch >= kMinVector) {
    const Axis& inner = loops.batch.back();
    const bool is_innermost = std::count(inner.stride, inner.stride + 3, 1) > 0;
    const bool tiny = SaturatingMul(rows * columns, depth) <= 512;
    if (tiny || (is_innermost && inner.size >= kMinVector)) return Route::kBatchLanes;
  }
  // With next to no reuse, even short or transposed vectors beat a tile of one row and column.
  if (rows * columns <= kFewUses && depth > 1)
    return row_length > 1 ? Route::kRowUpdates : Route::kDots;
  return Route::kPacked;
}

}  // namespace tf_fused
