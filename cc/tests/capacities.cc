#include "cc/tests/capacities.h"

#include "cc/core/ops/attention/attention.h"
#include "cc/core/ops/einsum/planner.h"
#include "cc/core/ops/registry.h"

namespace tf_fused::testing {
namespace {

const std::string kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

Shape Repeated(int rank, int64_t size) {
  Shape shape;
  while (shape.rank() < rank) shape.push_back(size);
  return shape;
}

Example AttentionWith(int rank, int biases) {
  const Operand heads = {Repeated(rank - 3, 1).Append({5, 2, 3})};
  return {&kAttention,
          &kAttentionGrad,
          {{"query", {heads}},
           {"key", {heads}},
           {"value", {heads}},
           {"relative_bias", {{Repeated(rank - 3, 1).Append({2, 3})}}},
           {"sinks", {{{2}}}},
           {"biases", std::vector<Operand>(biases, {Repeated(rank - 2, 1).Append({5, 5})})}}};
}

// All three products are joined, and the results have one dimension more than x.
Example QkvOfRank(int rank) {
  return {&kQkvProjection,
          &kQkvProjectionGrad,
          {{"x", {{Repeated(rank - 2, 1).Append({3, 4})}}},
           {"kernels", std::vector<Operand>(3, {{4, 2, 3}})}}};
}

Example EinsumOf(const std::string& equation, const Shape& a, const Shape& b) {
  return {&kEinsum, &kEinsumGrad, {{"a", {{a}}}, {"b", {{b}}}}, {{"equation", {0, {}, equation}}}};
}

bool Says(const std::string& message, const char* part) {
  return message.find(part) != std::string::npos;
}

std::string ParseError(const std::string& text, const std::vector<Shape>& shapes) {
  Equation equation;
  const Span<const Shape> span = {shapes.data(), static_cast<int>(shapes.size())};
  return std::string(ParseEquation(text, span, equation).message());
}

void CheckTheContainer() {
  struct {
    InlineVector<int, 2> items;
    int after = 7;
  } guarded;
  Check(guarded.items.TryPushBack(1) && guarded.items.TryPushBack(2), "no room within capacity");
  Check(!guarded.items.TryPushBack(3), "room past the capacity");
  Check(guarded.items.size() == 2 && guarded.items.back() == 2 && guarded.after == 7,
        "a full vector changed");
}

void CheckMessages() {
  for (size_t length : {1023, 1024, 1025, 5000}) {
    const Status status = Status::Invalid(std::string_view(std::string(length - 1, 'x')), 'y');
    Check(status.message().size() == std::min<size_t>(length, 1024), "a message's length");
  }
}

void CheckSignatures() {
  for (const Op* op : kAllOps) {
    Check(std::max({op->inputs.size(), op->outputs.size(), op->attributes.size()}) <= kMaxArguments,
          "an op has more arguments than a Call holds");
  }
}

void CheckEquations() {
  for (int extra : {0, 1}) {
    const int operands = kMaxOperands + extra, rank = kMaxRank + extra;
    const std::string output = kLetters.substr(0, rank), rest = kLetters.substr(20, rank - 20);
    const std::vector<Shape> halves = {Repeated(20, 1), Repeated(rank - 20, 1)};
    for (const std::string& error :
         {ParseError(std::string(operands - 1, ','), std::vector<Shape>(operands)),
          ParseError(output + "->", {Repeated(rank, 1)}),
          ParseError("...->...", {Repeated(rank, 1)}),
          ParseError(kLetters.substr(0, 20) + "," + rest, halves),
          ParseError(kLetters.substr(0, 20) + "," + rest + "->" + output, halves),
          ParseError("...," + rest, halves)}) {
      Check(error.empty() == !extra, "an equation at a limit: " + error);
    }
  }
}

// More plans than are remembered, twice over, with texts on both sides of the longest that is.
void CheckPlans() {
  for (int step = 0; step < 80; ++step) {
    const int64_t size = 2 + step % 40;
    const std::string text = "i,i" + std::string(105 + size, ' ');
    EinsumPlan plan;
    Check(PlanEinsum(text, {Shape{size}, Shape{size}}, kResult, plan).ok() &&
              plan.loops.depth.extent() == size,
          "a remembered plan is wrong");
  }
}

}  // namespace

std::vector<Example> ExamplesAtCapacity() {
  // Loops of size 0 are neither dropped nor merged, so these are the most that a product can have.
  const std::string first = kLetters.substr(0, kMaxRank), second = kLetters.substr(20);
  return {AttentionWith(kMaxRank, attention::kMaxBiases), QkvOfRank(kMaxRank - 1),
          EinsumOf(first + "," + second + "->", Repeated(kMaxRank, 0), Repeated(kMaxRank, 0)),
          EinsumOf("...,...", Repeated(kMaxRank - 1, 1).Append({9}), Repeated(kMaxRank, 1))};
}

void CheckCapacities() {
  CheckTheContainer();
  CheckMessages();
  CheckSignatures();
  CheckEquations();
  CheckPlans();
  Check(Says(Refusal(AttentionWith(3, attention::kMaxBiases + 1)), "the limit is 32"), "biases");
  Check(Says(Refusal(AttentionWith(kMaxRank + 1, 0)), "query has rank 33"), "an input's rank");
  Check(Says(Refusal(QkvOfRank(kMaxRank)), "query has rank 33"), "an output's rank");
}

}  // namespace tf_fused::testing
