// The matrix engine, which computes a Product (base/contraction.h) with any strides on several
// threads. It has six kernels, called routes, and route.h chooses among them.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/context.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// Computes a product by the route that suits it. Every tensor has type `dtype`, and the product
// must not ask for column sums.
void Multiply(const Product& product, DType dtype, Context& context);

// Computes products that share a tensor. They run together on the packed route, unless they are
// independent and another route suits each of them.
void MultiplyJoined(const Products& products, DType dtype, Context& context);

// The packed route, which takes any product.
void MultiplyByPacking(const Products& products, DType dtype, Context& context);
// The other routes. None of the product's loops may have size 0.
void MultiplyAlongBatch(const Product& product, DType dtype, Context& context);
void MultiplyByDotTiles(const Product& product, DType dtype, Context& context);
void MultiplyByStreaming(const Product& product, DType dtype, Context& context);
void MultiplyByDots(const Product& product, DType dtype, Context& context);
void MultiplyByRowUpdates(const Product& product, DType dtype, Context& context);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
