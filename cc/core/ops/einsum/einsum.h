// Einsum of two operands, and its gradients.
#pragma once

#include "cc/core/base/op.h"
#include "cc/core/ops/einsum/planner.h"

namespace tf_fused::einsum {

// Inputs and gradients are numbered like EinsumTensor.
enum Inputs { kFirstOperand, kSecondOperand, kUpstream };
enum Outputs { kOutput };
enum Attributes { kEquation };

}  // namespace tf_fused::einsum
