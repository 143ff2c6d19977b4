// Chooses which of the matrix engine's kernels, its routes, computes a product.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/routes.h"

namespace tf_fused::cpu {

// The most rows that the streaming route takes.
inline constexpr int kMostStreamedRows = 16;

// Returns one of these routes:
//
//   kPacked      Packs both operands in blocks. Vectors run along the columns.
//   kBatchLanes  Packs both, and vectors run along the batch. It is for a batch dimension that is
//                innermost in memory, and for tiny matrices.
//   kDotTiles    Packs a narrow operand, and reads the other in place. Vectors run along the sum.
//   kStreaming   Packs a few rows of a, and reads b once, in place. Vectors run along the result.
//   kDots        Packs nothing, because no element is used often. Vectors run along the sum.
//   kRowUpdates  Like kDots, but vectors run along the result. It is for elementwise, outer and
//                vector-matrix products.
Route ChooseRoute(const Contraction& loops);

// Returns all the loops over the result. Those of the smaller operand come last, so that the larger
// operand is read only once. If `innermost` is given, it receives the loop that is contiguous in
// the result, which is then left out.
Axes ResultLoops(const Contraction& loops, Axis* innermost = nullptr);

}  // namespace tf_fused::cpu
