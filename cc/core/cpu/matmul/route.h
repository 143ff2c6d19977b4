// Which kernel suits a product.
#pragma once

#include "cc/core/base/contraction.h"

namespace tf_fused {

enum class Route {
  // Packed and cache-blocked, with the columns along the vectors.
  kPacked,
  // Packed, with the batch along the vectors: for an innermost batch label or tiny matrices.
  kBatchLanes,
  // One operand is narrow, and the other is read in place, with vectors along the sum.
  kDotTiles,
  // Nothing is reused enough to repay packing, and vectors run along the sum.
  kDots,
  // The same, with vectors along the result: elementwise, outer and vector-matrix products.
  kRowUpdates,
};

const char* NameOf(Route route);

Route ChooseRoute(const Contraction& loops);

// All loops over the result. Those of the smaller operand come last, so that the larger one is read
// once, but the result's own innermost loop, if `innermost` is given, is taken out.
Axes ResultLoops(const Contraction& loops, Axis* innermost = nullptr);

}  // namespace tf_fused
