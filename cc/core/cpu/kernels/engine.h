// The matrix engine: strided products, cache-blocked and threaded.
#pragma once

#include "cc/core/contraction.h"
#include "cc/core/cpu/context.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// Every tensor of `products` has type `dtype`.
void Multiply(const Products& products, DType dtype, Context& context);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
