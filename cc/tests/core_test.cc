// Runs every op, forward and backward, at drawn sizes, in every type and instruction set. Each must
// agree with the baseline float64 kernel, which the Python tests hold against NumPy.
//
// Its purpose is what Python cannot see: accesses out of bounds, undefined behaviour, outputs left
// unwritten, and results that depend on old scratch. Usage: core_test [rounds]
#include <cstdlib>
#include <iostream>

#include "cc/tests/agreement.h"
#include "cc/tests/capacities.h"
#include "cc/tests/epilogues.h"
#include "cc/tests/examples.h"

namespace tf_fused::testing {
namespace {

constexpr DType kFloatTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                 DType::kFloat64};

// Zeros in the place of a small gradient must not pass, however large the op's other tensors are.
void CheckThatAgreementCanFail() {
  const Results exact = {{100, -3}, {1e-3, 2e-3}}, zeroed = {exact[0], {0, 0}};
  for (DType dtype : kFloatTypes) {
    Check(FirstDisagreement(exact, exact, dtype) == -1, "equal results disagree");
    Check(FirstDisagreement(zeroed, exact, dtype) == 1, "a zeroed gradient agrees");
    Check(FirstDisagreement({{100, NAN}, exact[1]}, exact, dtype) == 0, "NaN agrees");
  }
}

bool Passes(const Example& example, int round) {
  const auto instruction_sets = cpu::AvailableInstructionSets();
  const Results exact = Evaluate(example, DType::kFloat64, *instruction_sets[0], 1);
  for (const cpu::InstructionSet* isa : instruction_sets) {
    for (DType dtype : kFloatTypes) {
      const int wrong =
          FirstDisagreement(Evaluate(example, dtype, *isa, 1 + round % 3), exact, dtype);
      if (wrong < 0) continue;
      std::cerr << example.forward->name << ", round " << round << ": tensor " << wrong
                << " is wrong in " << NameOf(dtype) << " on " << isa->name << "\n";
      return false;
    }
  }
  return true;
}

}  // namespace
}  // namespace tf_fused::testing

int main(int count, char** arguments) {
  using namespace tf_fused;
  using namespace tf_fused::testing;
  CheckThatAgreementCanFail();
  const int rounds = count > 1 ? std::atoi(arguments[1]) : 40;
  int passed = 0, failed = 0;
  for (const Example& example : ExamplesAtCapacity()) ++(Passes(example, 0) ? passed : failed);
  CheckCapacities();
  CheckEpilogues();
  for (int round = 0; round < rounds; ++round) {
    for (const Example& example : DrawExamples()) ++(Passes(example, round) ? passed : failed);
  }
  for (size_t i = cpu::AvailableInstructionSets().size(); i < cpu::kInstructionSetNames.size();
       ++i) {
    std::cout << "core: SKIPPED " << cpu::kInstructionSetNames[i] << ", which cannot run here\n";
  }
  std::cout << "core: " << passed << " passed, " << failed << " failed\n";
  return failed > 0;
}
