#include "cc/tf/xla_bounds.h"

#include <algorithm>
#include <set>

namespace tf_fused::tf {
namespace {

// How far above its bound a size may be rounded, as to a multiple of the number of heads.
constexpr int kMostRounding = 256;

struct Unknown {
  int64_t bound;
  int64_t* size;
};

bool IsKnown(const Shape& shape) { return std::count(shape.begin(), shape.end(), kUnknown) == 0; }

// The sizes that decide those of the outputs, with the highest bound first.
std::vector<Unknown> UnknownsOf(const Op& op, const std::vector<BoundedShape>& inputs,
                                host::CallStorage& storage) {
  std::vector<Unknown> unknowns;
  for (int i = 0; i < op.inputs.size(); ++i) {
    const auto mirrors = [i](const Output& output) { return output.mirrors == i; };
    if (op.is_gradient() && std::none_of(op.outputs.begin(), op.outputs.end(), mirrors)) continue;
    int position = storage.PositionOf(i);
    for (Tensor& tensor : storage.call.inputs[i]) {
      const Shape& bounds = inputs[position++].bounds;
      for (int axis = 0; axis < bounds.rank(); ++axis) {
        if (tensor.shape[axis] == kUnknown) unknowns.push_back({bounds[axis], &tensor.shape[axis]});
      }
    }
  }
  std::stable_sort(unknowns.begin(), unknowns.end(),
                   [](const Unknown& a, const Unknown& b) { return a.bound > b.bound; });
  return unknowns;
}

// Gives the unknown sizes values that the op accepts, and so infers outputs that have room for any
// call. The bounds themselves may not do: sizes that must agree can have different ones.
Status InferLargest(const Op& op, const std::vector<BoundedShape>& inputs,
                    host::CallStorage& storage) {
  const std::vector<Unknown> unknowns = UnknownsOf(op, inputs, storage);
  for (const Unknown& unknown : unknowns) *unknown.size = unknown.bound;
  const Status at_bounds = Infer(op, storage.call);
  if (at_bounds.ok()) return {};

  std::set<int64_t> others = {1};
  for (const BoundedShape& input : inputs) others.insert(input.bounds.begin(), input.bounds.end());
  for (const Unknown& unknown : unknowns) *unknown.size = kUnknown;
  for (const Unknown& unknown : unknowns) {
    // A size goes below its bound only where a known one holds it there.
    std::vector<int64_t> candidates;
    for (int step = 0; step <= kMostRounding; ++step) candidates.push_back(unknown.bound + step);
    const auto split = others.lower_bound(unknown.bound);
    candidates.insert(candidates.end(), split, others.end());
    candidates.insert(candidates.end(), std::make_reverse_iterator(split), others.rend());
    const auto fits = [&](int64_t size) {
      *unknown.size = size;
      return Infer(op, storage.call).ok();
    };
    if (std::none_of(candidates.begin(), candidates.end(), fits)) *unknown.size = kUnknown;
  }
  TF_FUSED_TRY(Infer(op, storage.call));
  const auto is_known = [](const Tensor& output) { return IsKnown(output.shape); };
  TF_FUSED_REQUIRE(std::all_of(storage.outputs.begin(), storage.outputs.end(), is_known),
                   at_bounds.message(),
                   " (under XLA, a size that depends on values is shown as its bound)");
  return {};
}

}  // namespace

Status InferBounds(const Op& op, const std::vector<BoundedShape>& inputs,
                   host::CallStorage& storage, std::vector<BoundedShape>& outputs) {
  for (int i = 0; i < storage.inputs.size(); ++i) storage.inputs[i].shape = inputs[i].sizes;
  TF_FUSED_TRY(Infer(op, storage.call));

  std::vector<int> unsettled;
  for (int i = 0; i < op.outputs.size(); ++i) {
    int model = storage.PositionOf(op.outputs[i].mirrors);
    for (const Tensor& tensor : storage.call.outputs[i]) {
      // Stock ops expect a gradient to have the very bounds of its input.
      const bool is_alike = model >= 0 && Compatible(tensor.shape, inputs[model].sizes);
      if (!is_alike && !IsKnown(tensor.shape)) unsettled.push_back(outputs.size());
      outputs.push_back(is_alike ? inputs[model] : BoundedShape{tensor.shape, tensor.shape});
      model += model >= 0;
    }
  }
  if (!unsettled.empty()) TF_FUSED_TRY(InferLargest(op, inputs, storage));
  for (int i : unsettled) outputs[i].bounds = storage.outputs[i].shape;
  return {};
}

}  // namespace tf_fused::tf
