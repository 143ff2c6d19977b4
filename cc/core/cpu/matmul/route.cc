// The rules that choose a route. They look only at sizes and strides.
#include "cc/core/cpu/matmul/route.h"

namespace tf_fused::cpu {
namespace {

// A product that uses each element of its larger operand at most this often is bound by memory.
constexpr int64_t kFewUses = 3;
// The shortest loop that is worth running vectors along. Shorter ones leave most lanes idle.
constexpr int64_t kMinVector = 8;

// Whether both operands are contiguous or constant along a loop.
bool CanStream(const Axis& axis) { return axis.stride[kA] <= 1 && axis.stride[kB] <= 1; }

bool SuitsDotTiles(const Contraction& loops) {
  const int64_t rows = loops.rows.extent(), columns = loops.columns.extent();
  const Operand large = rows >= columns ? kA : kB;
  const int64_t narrow = Min(rows, columns), depth = loops.depth.extent();
  if (loops.depth.size() != 1 || loops.depth.InnerStride(large) != 1) return false;
  // If the narrow operand is a single vector, packing it pays only against many long rows.
  if (narrow == 1 && (depth < 512 || Max(rows, columns) < 64)) return false;
  // The narrow operand is packed whole, and must stay in L2.
  if (Max(rows, columns) < 4 * narrow || depth > (1 << 16) / narrow) return false;
  // Each result ends with a sum across lanes, which only a long sum repays. The limit on the narrow
  // side is higher if b is the large operand, because the packed route would have to transpose it.
  return depth >= Max(64, 8 * narrow) && narrow <= (large == kA ? 12 : 64);
}

// Whether a few rows multiply a large b that is contiguous along the result, as in a decoder's
// layers.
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

// The length of the loop that the dots route would run vectors along, or 0 if it does not suit.
int64_t DotLength(const Contraction& loops) {
  const bool suits =
      IsBoundByMemory(loops) && loops.depth.extent() > 1 && CanStream(loops.depth.back());
  return suits ? loops.depth.back().size : 0;
}

// Like DotLength, for the row updates. If there is no sum, they can also transpose an operand that
// is not contiguous along the result.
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

// Whether the product is only a few dot products for each batch entry. Even short or transposed
// vectors are then faster than a tile with a single row and column.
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
