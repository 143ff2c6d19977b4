#include "cc/core/planner.h"

#include <utility>

namespace tf_fused {
namespace {

// How one tensor holds each label. One that it lacks or broadcasts has stride 0 and is absent.
struct Layout {
  Layout(const Labels& labels, const Shape& shape) {
    const Shape strides = shape.Strides();
    for (int i = 0; i < labels.size(); ++i) {
      if (shape[i] == 1) continue;
      has_diagonal |= present[labels[i]];
      present[labels[i]] = true;
      stride[labels[i]] += strides[i];
    }
  }

  int64_t stride[kLabelCount] = {};
  bool present[kLabelCount] = {};
  bool has_diagonal = false;
};

bool HasUnitStride(const Axes& axes, Operand operand) {
  return std::any_of(axes.begin(), axes.end(),
                     [&](const Axis& axis) { return axis.stride[operand] == 1; });
}

// Orders loops as they lie in memory, for the first of the two tensors that is contiguous along
// them: only that one can use whole vectors there.
void Order(Axes& axes, Operand preferred, Operand other) {
  const bool switches = !HasUnitStride(axes, preferred) && HasUnitStride(axes, other);
  const Operand key = switches ? other : preferred;
  for (int i = 1; i < axes.size(); ++i) {
    for (int j = i; j > 0 && axes[j - 1].stride[key] < axes[j].stride[key]; --j) {
      std::swap(axes[j - 1], axes[j]);
    }
  }
}

}  // namespace

EinsumPlan PlanEinsum(const Equation& equation, const Shape& first, const Shape& second,
                      EinsumTensor target) {
  const Layout layouts[] = {{equation.operands[0], first},
                            {equation.operands[1], second},
                            {equation.output, equation.OutputShape()}};
  EinsumPlan plan;
  plan.a = target == kFirst ? kResult : kFirst;
  plan.b = target == kSecond ? kResult : kSecond;
  const Layout& a = layouts[plan.a];
  const Layout& b = layouts[plan.b];
  const Layout& c = layouts[target];
  plan.writes_diagonal = c.has_diagonal;

  Contraction& loops = plan.loops;
  for (int label = 0; label < kLabelCount; ++label) {
    if (equation.sizes[label] == 1) continue;
    Axes& group = !c.present[label]   ? loops.depth
                  : !b.present[label] ? loops.rows
                  : !a.present[label] ? loops.columns
                                      : loops.batch;
    group.push_back({equation.sizes[label], {a.stride[label], b.stride[label], c.stride[label]}});
  }
  // Vectors run along columns, so the result's innermost label belongs there.
  if (HasUnitStride(loops.rows, kC)) {
    loops = loops.Transposed();
    std::swap(plan.a, plan.b);
  }
  const bool a_is_larger = loops.rows.extent() >= loops.columns.extent();
  Order(loops.batch, kC, a_is_larger ? kA : kB);
  Order(loops.rows, kC, kA);
  Order(loops.columns, kC, kB);
  Order(loops.depth, a_is_larger ? kA : kB, a_is_larger ? kB : kA);
  loops.Simplify();
  return plan;
}

}  // namespace tf_fused
