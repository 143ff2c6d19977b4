// What can go wrong with AMX in particular, and then every op's values on it. It runs on the
// emulator or, where there is one, on the real unit.
//
// It is compiled with the kernels' own flags, so the optimiser treats it as it does them.
// Usage: amx_test [rounds]
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "cc/core/cpu/extensions/amx/instructions.h"
#include "cc/core/cpu/extensions/amx/permission.h"
#include "cc/core/cpu/matmul/microkernel.h"
#include "cc/core/ops/registry.h"
#include "cc/tests/agreement.h"
#include "cc/tests/examples.h"

namespace tf_fused::cpu::amx_bf16 {
extern const InstructionSet kInstructionSet;
}

namespace tf_fused::testing {
namespace {

namespace amx = cpu::amx;
namespace kernels = cpu::amx_bf16;

// Runs `body` in a new process, since a permission is for good. Returns its status as wait does.
template <class Body>
int StatusOf(const Body& body) {
  if (fork() == 0) body(), _exit(0);
  int status = 0;
  wait(&status);
  return status;
}

template <class Body>
bool Faults(const Body& body) {
  const int status = StatusOf([&] {
    const rlimit no_core_dump = {};
    setrlimit(RLIMIT_CORE, &no_core_dump);
    close(STDERR_FILENO);
    body();
  });
  return WIFSIGNALED(status);
}

std::string_view ChosenUnder(const char* cap) {
  setenv("TF_FUSED_MAX_ISA", cap, 1);
  const cpu::InstructionSet* chosen = nullptr;
  Check(cpu::ActiveInstructionSet(chosen).ok(), "no instruction set was chosen");
  return chosen->name;
}

void ClearATile() {
  amx::Configure(amx::kWholeTiles);
  amx::Clear<0>();
}

void CheckTheChoice() {
  const bool has_the_rest = __builtin_cpu_supports("avx512bf16");
  Check(!has_the_rest || StatusOf([] { _exit(ChosenUnder("amx_bf16") != "amx_bf16"); }) == 0,
        "AMX was not chosen on request");
  Check(StatusOf([] { _exit(ChosenUnder("") == "amx_bf16"); }) == 0, "AMX was chosen unasked");
  Check(Faults([] { ChosenUnder(""), ClearATile(); }), "the permission was taken without need");
  Check(Faults([] { cpu::InstructionSetsOfProcessor(), ClearATile(); }),
        "listing the instruction sets took the permission");
  const auto after_a_small_signal_stack = [&] {
    static char memory[8 << 10];
    const stack_t stack = {memory, 0, sizeof memory};
    Check(sigaltstack(&stack, nullptr) == 0, "no signal stack");
    Check(!amx::Acquire(), "a refusal went unnoticed");
    Check(ChosenUnder("amx_bf16") == "avx512_bf16" || !has_the_rest, "AMX ran without permission");
  };
  Check(StatusOf(after_a_small_signal_stack) == 0, "a refusal was not handled");
}

// Otherwise the emulator would let through what the processor does not.
void CheckThatMisuseFaults() {
  Check(!Faults(ClearATile), "a configured tile faults");
  Check(Faults([] { amx::Clear<0>(); }), "a tile needs no configuration");
  Check(Faults([] { ClearATile(), amx::Release(), amx::Clear<0>(); }), "a released tile works");
  const auto multiplies_with = [](int tile, int rows, int bytes) {
    amx::Configuration configuration = amx::kWholeTiles;
    configuration.rows[tile] = rows, configuration.bytes_per_row[tile] = bytes;
    return !Faults([&] { amx::Configure(configuration), amx::AddProduct<0, 1, 2>(); });
  };
  Check(multiplies_with(3, 0, 0), "a product faults");
  for (int tile : {0, 1, 2}) {
    Check(!multiplies_with(tile, 15, 64) && !multiplies_with(tile, 16, 60), "any shapes multiply");
  }
  Check(!multiplies_with(3, 17, 64) && !multiplies_with(8, 16, 64), "any palette loads");
}

// Only the tile load reads the first values, so without a barrier they would never be stored.
[[gnu::noinline]] void CheckThatLoadsSeeEarlierStores(uint32_t value) {
  const amx::WholeTiles tiles;
  for (bool streams : {false, true}) {
    uint32_t square[amx::kSide * amx::kSide] = {}, copy[amx::kSide * amx::kSide] = {};
    const auto overwrite_around = [&](const auto& load) {
      square[0] = value;
      load();
      square[0] = 0;
    };
    streams ? overwrite_around([&] { amx::StreamTile<0>(square, amx::kSide); })
            : overwrite_around([&] { amx::LoadTile<0>(square, amx::kSide); });
    amx::SaveTile<0>(copy, amx::kSide);
    Check(copy[0] == value, "a store was moved past a tile load");
  }
}

constexpr uint32_t kTwoNaNs = ~0u;

// Leaves NaNs where the next call will have its copies of the operands' edges.
[[gnu::noinline]] void PoisonTheStack() {
  uint32_t words[16 << 10];
  std::fill(std::begin(words), std::end(words), kTwoNaNs);
  asm volatile("" : : "r"(words) : "memory");
}

// A product of small integers, which is exact. All memory around the operands holds NaNs.
void CheckProduct(int64_t rows, int64_t columns, int64_t words, int64_t segments, bool transposed) {
  constexpr int64_t kPanel = kernels::kPanelWidth<kernels::PairMath>;
  const int64_t span = words + amx::kSide, depth = segments * span, height = rows + amx::kSide;
  const int64_t width = RoundUp(columns, kPanel);
  std::vector<uint32_t> a(height * depth, kTwoNaNs), b(depth * width, kTwoNaNs);
  const kernels::Left<uint32_t> left = {a.data(), transposed ? 1 : depth, transposed ? height : 1};
  std::vector<kernels::Segments::Start> starts;
  std::vector<float> c(height * width, 1), expected = c;
  const auto term = [](int64_t line, int64_t k) {
    return static_cast<float>((line * 5 + k * k) % 7 - 3);
  };
  const auto pair = [&](int64_t line, int64_t k) {
    return kernels::BitCast<uint32_t>(term(line, 2 * k)) >> 16 |
           kernels::BitCast<uint32_t>(term(line, 2 * k + 1));
  };
  for (int64_t first = 0; first < depth; first += span) {
    starts.push_back({first * left.depth_stride, first * kPanel});
    for (int64_t k = first; k < first + words; ++k) {
      for (int64_t i = 0; i < rows; ++i)
        a[i * left.row_stride + k * left.depth_stride] = pair(i, k);
      for (int64_t j = 0; j < RoundUp(columns, amx::kSide); ++j) {
        b[(j / kPanel * depth + k) * kPanel + j % kPanel] = pair(j + 2, k);
        for (int64_t i = 0; i < rows; ++i) {
          expected[i * width + j] +=
              term(i, 2 * k) * term(j + 2, 2 * k) + term(i, 2 * k + 1) * term(j + 2, 2 * k + 1);
        }
      }
    }
  }
  PoisonTheStack();
  kernels::MultiplySegments<kernels::PairMath>(left, {b.data(), depth * kPanel, kPanel},
                                               {starts.data(), segments}, {c.data(), width}, rows,
                                               columns, words, kernels::Into::kAdd);
  Check(c == expected, "a product is wrong at an edge");
}

void CheckEdges() {
  const amx::WholeTiles tiles;
  for (bool transposed : {false, true}) {
    for (int64_t rows : {1, 15, 16, 17, 32, 33, 49}) {
      for (int64_t words : {0, 1, 16, 31}) CheckProduct(rows, 35, words, 1, transposed);
      // More edges than there is room to keep copies of.
      CheckProduct(rows, 64, 3, 9, transposed);
    }
    CheckProduct(5, 33, 150, 1, transposed);
  }
}

// A task must neither use the shapes that another library left on its thread, nor leave its own.
void CheckConfigurations() {
  Example product = {&kEinsum, &kEinsumGrad, {{"a", {{{40, 50}}}}, {"b", {{{50, 60}}}}}};
  product.attributes["equation"].text = "ab,bc->ac";
  const Results exact = Evaluate(product, DType::kFloat64, *cpu::AvailableInstructionSets()[0], 1);
  const amx::Configuration none = {}, theirs = {1, 0, {}, {8, 12, 8}, {5, 5, 3}};
  for (const amx::Configuration& before : {theirs, none}) {
    amx::Configure(before);
    const Results results = Evaluate(product, DType::kBFloat16, kernels::kInstructionSet, 1);
    Check(FirstDisagreement(results, exact, DType::kBFloat16) < 0, "their configuration was used");
    const amx::Configuration after = amx::PresentConfiguration();
    Check(std::memcmp(&after, &before, sizeof after) == 0, "their configuration was not put back");
  }
}

void CheckValues(const Example& example) {
  const std::string name = example.forward->name;
  const Results exact = Evaluate(example, DType::kFloat64, *cpu::AvailableInstructionSets()[0], 1);
  const Results alone = Evaluate(example, DType::kBFloat16, kernels::kInstructionSet, 1);
  Check(FirstDisagreement(alone, exact, DType::kBFloat16) < 0, name + " is wrong");
  Check(Evaluate(example, DType::kBFloat16, kernels::kInstructionSet, 3) == alone,
        name + " depends on the thread count");
}

}  // namespace
}  // namespace tf_fused::testing

int main(int count, char** arguments) {
  using namespace tf_fused::testing;
  CheckTheChoice();
  Check(amx::Acquire(), "Linux refuses AMX");
  CheckThatMisuseFaults();
  CheckThatLoadsSeeEarlierStores(count);
  CheckEdges();
  CheckConfigurations();
  int passed = 0;
  for (int round = count > 1 ? std::atoi(arguments[1]) : 10; round > 0; --round) {
    for (const Example& example : DrawExamples()) CheckValues(example), ++passed;
  }
  std::cout << "amx: the traps and " << passed << " calls passed\n";
}
