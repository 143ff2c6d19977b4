// Any text and shapes must be refused with a message, or give labels that describe those shapes.
#include <cstdlib>
#include <utility>

#include "cc/core/ops/einsum/equation.h"
#include "cc/fuzz/draw.h"

namespace tf_fused::fuzz {
namespace {

bool Describes(const Equation& equation, const std::vector<Shape>& shapes) {
  if (equation.operands.size() != static_cast<int>(shapes.size())) return false;
  bool seen[kLabelCount] = {};
  for (int i = 0; i < equation.operands.size(); ++i) {
    if (equation.operands[i].size() != shapes[i].rank()) return false;
    for (int axis = 0; axis < shapes[i].rank(); ++axis) {
      const int64_t size = shapes[i][axis], label = equation.operands[i][axis];
      if (size != kUnknown && size != 1 && size != equation.sizes[label]) return false;
      seen[label] = true;
    }
  }
  // Each label of the output comes from an operand, and comes once.
  return std::all_of(equation.output.begin(), equation.output.end(),
                     [&](uint8_t label) { return std::exchange(seen[label], false); });
}

bool ParsesSoundly(Draw draw) {
  const std::string text = draw.Text();
  std::vector<Shape> shapes(draw.Below(8) < 7 ? draw.Below(4) : draw.Below(kMaxOperands + 4));
  for (Shape& shape : shapes) shape = draw.NextShape(/*may_be_unknown=*/true);
  Equation equation;
  const Status status =
      ParseEquation(text, {shapes.data(), static_cast<int>(shapes.size())}, equation);
  return status.ok() ? Describes(equation, shapes) : !status.message().empty();
}

}  // namespace
}  // namespace tf_fused::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (!tf_fused::fuzz::ParsesSoundly({data, size})) std::abort();
  return 0;
}
