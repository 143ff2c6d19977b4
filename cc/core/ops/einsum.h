// Einsum of two operands, and its gradients.
#pragma once

#include "cc/core/op.h"
#include "cc/core/planner.h"

namespace tf_fused::einsum {

// Inputs and gradients are numbered like EinsumTensor.
enum Inputs { kFirstOperand, kSecondOperand, kUpstream };
enum Outputs { kOutput };
enum Attributes { kEquation };

}  // namespace tf_fused::einsum
