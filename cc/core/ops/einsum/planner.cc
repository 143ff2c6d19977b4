// Sorts an einsum's labels into the loops of a product, and caches the resulting plans.
#include "cc/core/ops/einsum/planner.h"

#include <utility>

namespace tf_fused {
namespace {

// A cache of a thread's latest plans. An op is planned twice for each call, once to count its
// scratch, and a model repeats its calls.
class PlanCache {
 public:
  const EinsumPlan* Find(std::string_view text, const Shape (&shapes)[2], EinsumTensor target) {
    for (const Entry& entry : entries_) {
      if (entry.target == target && Equal(entry.text, text) && Equal(entry.first, shapes[0]) &&
          Equal(entry.second, shapes[1])) {
        return &entry.plan;
      }
    }
    return nullptr;
  }

  void Add(std::string_view text, const Shape (&shapes)[2], EinsumTensor target,
           const EinsumPlan& plan) {
    if (text.size() > kMaxText) return;
    if (entries_.size() < kEntries) entries_.push_back({});
    Entry& entry = entries_[added_++ % kEntries];
    entry = {{}, shapes[0], shapes[1], target, plan};
    for (char letter : text) entry.text.push_back(letter);
  }

 private:
  static constexpr int kEntries = 16;
  static constexpr size_t kMaxText = 128;

  struct Entry {
    InlineVector<char, kMaxText> text;
    Shape first, second;
    EinsumTensor target;
    EinsumPlan plan;
  };

  template <class A, class B>
  static bool Equal(const A& a, const B& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

  InlineVector<Entry, kEntries> entries_;
  unsigned added_ = 0;
};

EinsumPlan MakePlan(const Equation& equation, const Shape& first, const Shape& second,
                    EinsumTensor target) {
  const LabelStrides tensors[] = {{equation.operands[0], first},
                                  {equation.operands[1], second},
                                  {equation.output, equation.OutputShape()}};
  EinsumPlan plan;
  plan.a = target == kFirst ? kResult : kFirst;
  plan.b = target == kSecond ? kResult : kSecond;
  const LabelStrides& a = tensors[plan.a];
  const LabelStrides& b = tensors[plan.b];
  const LabelStrides& c = tensors[target];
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
  // Kernels run their vectors along the columns, so the result's innermost label must be a column.
  if (loops.rows.HasUnitStride(kC)) {
    loops = loops.Transposed();
    std::swap(plan.a, plan.b);
  }
  const bool a_is_larger = loops.rows.extent() >= loops.columns.extent();
  loops.batch.Order(kC, a_is_larger ? kA : kB);
  loops.rows.Order(kC, kA);
  loops.columns.Order(kC, kB);
  loops.depth.Order(a_is_larger ? kA : kB, a_is_larger ? kB : kA);
  loops.Simplify();
  return plan;
}

}  // namespace

LabelStrides::LabelStrides(const Labels& labels, const Shape& shape) {
  const Shape strides = shape.Strides();
  for (int i = 0; i < labels.size(); ++i) {
    if (shape[i] == 1) continue;
    has_diagonal |= present[labels[i]];
    present[labels[i]] = true;
    stride[labels[i]] += strides[i];
  }
}

Status PlanEinsum(std::string_view text, const Shape (&shapes)[2], EinsumTensor target,
                  EinsumPlan& plan) {
  thread_local PlanCache cache;
  if (const EinsumPlan* known = cache.Find(text, shapes, target)) {
    plan = *known;
    return {};
  }
  Equation equation;
  TF_FUSED_TRY(ParseEquation(text, shapes, equation));
  plan = MakePlan(equation, shapes[0], shapes[1], target);
  cache.Add(text, shapes, target, plan);
  return {};
}

}  // namespace tf_fused
