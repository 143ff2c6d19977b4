// Sends each product to its route.
#include "cc/core/cpu/matmul/engine.h"

#include "cc/core/cpu/matmul/route.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

void Multiply(const Product& product, DType dtype, Context& context) {
  const Route route = ChooseRoute(product.loops);
  Report(route);
  switch (route) {
    case Route::kBatchLanes:
      return MultiplyAlongBatch(product, dtype, context);
    case Route::kDotTiles:
      return MultiplyByDotTiles(product, dtype, context);
    case Route::kStreaming:
      return MultiplyByStreaming(product, dtype, context);
    case Route::kDots:
      return MultiplyByDots(product, dtype, context);
    case Route::kRowUpdates:
      return MultiplyByRowUpdates(product, dtype, context);
    default:
      return MultiplyByPacking({Join::kColumns, false, {product}}, dtype, context);
  }
}

void MultiplyJoined(const Products& products, DType dtype, Context& context) {
  const auto packs = [](const Product& x) { return ChooseRoute(x.loops) == Route::kPacked; };
  // Products that add into one result must run together, or each one's share would be rounded.
  if (products.join == Join::kDepth || products.sums_columns ||
      std::any_of(products.parts.begin(), products.parts.end(), packs)) {
    return MultiplyByPacking(products, dtype, context);
  }
  for (const Product& product : products.parts) Multiply(product, dtype, context);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
