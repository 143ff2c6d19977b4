// The matrix engine: strided products, cache-blocked and threaded.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/context.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// By the route that suits it. The product has no bias, addend or column sums, and `c` is the whole
// tensor that product.c points to.
void Multiply(const Product& product, const Tensor& c, Context& context);

// By the packed route. Every tensor of `products` has type `dtype`.
void MultiplyJoined(const Products& products, DType dtype, Context& context);

// The other routes. They take no empty loop.
void MultiplyAlongBatch(const Product& product, DType dtype, Context& context);
void MultiplyByDotTiles(const Product& product, DType dtype, Context& context);
void MultiplyByDots(const Product& product, const Tensor& c, Context& context);
void MultiplyByRowUpdates(const Product& product, const Tensor& c, Context& context);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
