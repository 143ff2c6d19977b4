// Runs core ops on made-up tensors, in memory that exposes any access out of bounds.
#pragma once

#include <functional>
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

// The tensors that the forward op makes, and then those of the backward op.
using Results = std::vector<std::vector<double>>;
using Observer = std::function<void(const host::Node&, const Call&)>;

// The inputs are the same numbers in every type. `observe` sees each call before it runs. Ends the
// program if a call is refused.
Results Evaluate(const Example& example, DType dtype, const cpu::InstructionSet& isa, int threads,
                 const Observer& observe = {});

// Why validation refuses the forward call; empty if it does not.
std::string Refusal(const Example& example);

// Ends the program unless the condition holds.
void Check(bool condition, std::string_view message);

}  // namespace tf_fused::testing
