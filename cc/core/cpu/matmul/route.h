// Which of the engine's kernels suits a product.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/routes.h"

namespace tf_fused::cpu {

inline constexpr int kMostStreamedRows = 16;

// kPacked      Packed and cache-blocked, with the columns along the vectors.
// kBatchLanes  Packed, with the batch along the vectors: for an innermost batch label or tiny
//              matrices.
// kDotTiles    One operand is narrow, and the other is read in place, with vectors along the sum.
// kStreaming   A few rows. The other operand is read once and in place, with vectors along the
// result. kDots        Nothing is reused enough to repay packing, and vectors run along the sum.
// kRowUpdates  The same, with vectors along the result: elementwise, outer and vector-matrix
//              products.
Route ChooseRoute(const Contraction& loops);

// All loops over the result. Those of the smaller operand come last, so that the larger one is read
// once, but the result's own innermost loop, if `innermost` is given, is taken out.
Axes ResultLoops(const Contraction& loops, Axis* innermost = nullptr);

}  // namespace tf_fused::cpu
