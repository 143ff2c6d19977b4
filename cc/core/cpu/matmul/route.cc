#include "cc/core/cpu/matmul/route.h"

namespace tf_fused::cpu {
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
  // A lone vector repays its packing only along rows of some kilobytes.
  if (narrow == 1 && (depth < 512 || Max(rows, columns) < 64)) return false;
  if (Max(rows, columns) < 4 * narrow || depth > (1 << 16) / narrow) return false;
  // Each result ends with a sum across lanes, which only a long sum repays. The packed route wastes
  // lanes on a narrow b, and has to transpose a large one.
  return depth >= Max(64, 8 * narrow) && narrow <= (large == kA ? 12 : 64);
}

// A few rows against a large operand that lies along the result, as in a decoder's layers.
bool SuitsStreaming(const Contraction& loops) {
  const int64_t rows = loops.rows.extent();
  if (rows > kMostStreamedRows || loops.columns.empty() || loops.depth.extent() < 8 * rows)
    return false;
  const Axis& inner = loops.columns.back();
  return inner.stride[kB] == 1 && inner.stride[kC] == 1 && inner.size >= 256;
}

bool IsEmpty(const Contraction& loops) {
  return loops.batch.extent() == 0 || loops.rows.extent() == 0 || loops.columns.extent() == 0 ||
         loops.depth.extent() == 0;
}

bool IsBoundByMemory(const Contraction& loops) {
  return Min(loops.rows.extent(), loops.columns.extent()) <= kFewUses;
}

// How long the vector loop of the dots would be; 0 if that route does not suit.
int64_t DotLength(const Contraction& loops) {
  const bool suits =
      IsBoundByMemory(loops) && loops.depth.extent() > 1 && CanStream(loops.depth.back());
  return suits ? loops.depth.back().size : 0;
}

// The same for the row updates. Without a sum, they transpose an operand that lies the other way.
int64_t RowLength(const Contraction& loops) {
  Axis innermost;
  ResultLoops(loops, &innermost);
  const bool suits = loops.depth.extent() == 1 || (IsBoundByMemory(loops) && CanStream(innermost));
  return suits ? innermost.size : 0;
}

bool SuitsBatchLanes(const Contraction& loops) {
  if (loops.batch.extent() < kMinVector) return false;
  const Axis& inner = loops.batch.back();
  const bool is_innermost = std::count(inner.stride, inner.stride + 3, 1) > 0;
  const bool is_tiny =
      SaturatingMul(loops.rows.extent() * loops.columns.extent(), loops.depth.extent()) <= 512;
  return is_tiny || (is_innermost && inner.size >= kMinVector);
}

// Then even short or transposed vectors beat a tile of one row and column.
bool HasNextToNoReuse(const Contraction& loops) {
  return loops.rows.extent() * loops.columns.extent() <= kFewUses && loops.depth.extent() > 1;
}

}  // namespace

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
  if (IsEmpty(loops)) return Route::kPacked;
  if (SuitsDotTiles(loops)) return Route::kDotTiles;
  if (SuitsStreaming(loops)) return Route::kStreaming;
  const int64_t dot = DotLength(loops), row = RowLength(loops);
  if (Max(dot, row) >= kMinVector) return dot > row ? Route::kDots : Route::kRowUpdates;
  if (SuitsBatchLanes(loops)) return Route::kBatchLanes;
  if (HasNextToNoReuse(loops)) return row > 1 ? Route::kRowUpdates : Route::kDots;
  return Route::kPacked;
}

}  // namespace tf_fused::cpu
