#include "cc/core/cpu/matmul/engine.h"

#include "cc/core/cpu/matmul/route.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

void Multiply(const Product& product, const Tensor& c, Context& context) {
  const Route route = ChooseRoute(product.loops);
  Report(route);
  switch (route) {
    case Route::kBatchLanes:
      return MultiplyAlongBatch(product, c.dtype, context);
    case Route::kDotTiles:
      return MultiplyByDotTiles(product, c.dtype, context);
    case Route::kDots:
      return MultiplyByDots(product, c, context);
    case Route::kRowUpdates:
      return MultiplyByRowUpdates(product, c, context);
    default:
      return MultiplyJoined({Join::kColumns, false, {product}}, c.dtype, context);
  }
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
