// The matrix engine: strided products, cache-blocked and threaded.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/context.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// Every tensor of `products` has type `dtype`.
void Multiply(const Products& products, DType dtype, Context& context);

// The other routes of cc/core/cpu/matmul/route.h. They take no bias, addend or column sums, and no
// empty loop. `c` is the whole tensor that product.c points to.
void MultiplyAlongBatch(const Product& product, DType dtype, Context& context);
void MultiplyByDotTiles(const Product& product, DType dtype, Context& context);
void MultiplyByDots(const Product& product, const Tensor& c, Context& context);
void MultiplyByRowUpdates(const Product& product, const Tensor& c, Context& context);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
