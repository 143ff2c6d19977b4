// Owns what a Call only points to.
#pragma once

#include <string>
#include <vector>

#include "cc/core/base/op.h"

namespace tf_fused::host {

struct OwnedAttribute {
  int64_t integer = 0;
  std::vector<int64_t> integers;
  std::string text;
};

// What is fixed about an op once it is placed in a graph.
struct Node {
  const Op* op = nullptr;
  // How many tensors each input of the signature has.
  std::vector<int> input_counts;
  std::vector<OwnedAttribute> attributes;
  // How many tensors the op's aliasing output has, if there is one.
  int alias_count = 0;

  int OutputCount(const Output& output) const {
    if (output.mirrors != kNoInput) return input_counts[output.mirrors];
    return output.aliases != kNoInput ? alias_count : 1;
  }
};

// `size_at(i)` gives dimension i.
template <class SizeAt>
Status ReadShape(int rank, const SizeAt& size_at, Shape& shape) {
  TF_FUSED_REQUIRE(rank <= kMaxRank, "an input has rank ", rank, ", but the limit is ", kMaxRank);
  for (int i = 0; i < rank; ++i) shape.push_back(size_at(i));
  return {};
}

// The tensors of one call, as flat lists in the order of the signature. `node` must outlive it.
class CallStorage {
 public:
  explicit CallStorage(const Node& node) {
    int total = 0;
    for (int count : node.input_counts) total += count;
    const int input_total = total;
    for (const Output& output : node.op->outputs) total += node.OutputCount(output);
    tensors_.resize(total);
    inputs = {tensors_.data(), input_total};
    outputs = {inputs.end(), total - input_total};

    Tensor* next = tensors_.data();
    const auto take = [&next](int count) { return Span<Tensor>((next += count) - count, count); };
    for (int count : node.input_counts) call.inputs.push_back(take(count));
    for (const Output& output : node.op->outputs) {
      call.outputs.push_back(take(node.OutputCount(output)));
    }
    for (const OwnedAttribute& value : node.attributes) {
      const int size = static_cast<int>(value.integers.size());
      call.attributes.push_back({value.integer, {value.integers.data(), size}, value.text});
    }
  }
  CallStorage(const CallStorage&) = delete;

  // The position of an argument among all input tensors, or -1 if it is absent.
  int PositionOf(int input) const {
    if (input == kNoInput || call.inputs[input].empty()) return -1;
    return static_cast<int>(call.inputs[input].begin() - inputs.begin());
  }

  Call call;
  Span<Tensor> inputs;
  Span<Tensor> outputs;

 private:
  std::vector<Tensor> tensors_;
};

}  // namespace tf_fused::host
