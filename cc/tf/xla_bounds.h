// Shape inference for a call in which XLA knows only a bound for some sizes.
#pragma once

#include <vector>

#include "cc/host/call_storage.h"

namespace tf_fused::tf {

struct BoundedShape {
  // kUnknown where there is only a bound.
  Shape sizes;
  Shape bounds;
};

// Checks what can be checked before the call runs, and gives a shape for every output tensor.
// `storage` holds the types of the inputs, and gets those of the outputs.
Status InferBounds(const Op& op, const std::vector<BoundedShape>& inputs,
                   host::CallStorage& storage, std::vector<BoundedShape>& outputs);

}  // namespace tf_fused::tf
