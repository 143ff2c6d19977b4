// The matrix engine: strided products, cache-blocked and threaded.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/context.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// By the route that suits it. Every tensor has type `dtype`, and there are no column sums.
void Multiply(const Product& product, DType dtype, Context& context);

// Together on the packed route, unless another suits each of them.
void MultiplyJoined(const Products& products, DType dtype, Context& context);

void MultiplyByPacking(const Products& products, DType dtype, Context& context);
// The other routes. They take no empty loop.
void MultiplyAlongBatch(const Product& product, DType dtype, Context& context);
void MultiplyByDotTiles(const Product& product, DType dtype, Context& context);
void MultiplyByStreaming(const Product& product, DType dtype, Context& context);
void MultiplyByDots(const Product& product, DType dtype, Context& context);
void MultiplyByRowUpdates(const Product& product, DType dtype, Context& context);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
