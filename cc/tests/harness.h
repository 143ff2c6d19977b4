// Runs core ops on made-up tensors, in memory that exposes any access out of bounds.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cc/core/cpu/dispatch.h"
#include "cc/host/call_storage.h"

namespace tf_fused::testing {

// Floats are random. Integers are random in [0, limit), and every fourth bool is false.
struct Operand {
  Shape shape;
  int64_t limit = 1;
};

// A forward call, by the names in the op's signature.
struct Example {
  const Op* forward;
  const Op* backward;
  std::map<std::string, std::vector<Operand>> inputs;
  std::map<std::string, host::OwnedAttribute> attributes = {};
};

// The results of the forward op and then of the backward op. The inputs are the same numbers in
// every type. Ends the program if a call is refused.
std::vector<std::vector<double>> Evaluate(const Example& example, DType dtype,
                                          const cpu::InstructionSet& isa, int threads);

}  // namespace tf_fused::testing
