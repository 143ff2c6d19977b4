#include "cc/tf/xla_call.h"

#include "cc/core/base/arithmetic.h"

namespace tf_fused::tf {
namespace {

// The one list of fields, for both directions. A sequence goes as its length and its elements.
template <class Codec, class Name, class AnyCall>
void VisitFields(Codec& codec, Name& op_name, AnyCall& call) {
  codec.Sequence(op_name);
  codec.Number(call.workers);
  codec.Number(call.node.alias_count);
  codec.Sequence(call.node.input_counts);
  codec.Sequence(call.node.skipped);
  codec.Length(call.node.attributes);
  for (auto& attribute : call.node.attributes) {
    codec.Number(attribute.integer);
    codec.Sequence(attribute.integers);
    codec.Sequence(attribute.text);
  }
}

struct Writer {
  void Number(int64_t value) { numbers.push_back(value); }
  template <class Container>
  void Length(const Container& values) {
    Number(values.size());
  }
  template <class Container>
  void Sequence(const Container& values) {
    Length(values);
    numbers.insert(numbers.end(), values.begin(), values.end());
  }

  std::vector<int64_t> numbers;
};

struct Reader {
  template <class Integer>
  void Number(Integer& value) {
    value = next < numbers.size() ? static_cast<Integer>(numbers[next]) : 0;
    ++next;
  }
  template <class Container>
  void Length(Container& values) {
    int64_t length;
    Number(length);
    values.resize(Clamp(length, 0, numbers.size()));
  }
  template <class Container>
  void Sequence(Container& values) {
    Length(values);
    for (auto& value : values) Number(value);
  }

  Span<const int64_t> numbers;
  int next = 0;
};

}  // namespace

std::vector<int64_t> Encode(const XlaCall& call) {
  Writer writer;
  const std::string name = OpName(*call.node.op);
  VisitFields(writer, name, call);
  return writer.numbers;
}

Status Decode(Span<const int64_t> numbers, XlaCall& call) {
  Reader reader = {numbers};
  std::string name;
  VisitFields(reader, name, call);
  const Op* op = call.node.op = FindOp(name);
  TF_FUSED_REQUIRE(op && reader.next == numbers.size() &&
                       static_cast<int>(call.node.input_counts.size()) == op->inputs.size() &&
                       static_cast<int>(call.node.attributes.size()) == op->attributes.size(),
                   "this XLA program was compiled for another version of tf_fused");
  return {};
}

void MarkResults(const Node& node, const Call& call) {
  int index = 0;
  for (int i = 0; i < node.op->outputs.size(); ++i) {
    for (Tensor& tensor : call.outputs[i]) {
      tensor.wanted = node.op->outputs[i].aliases == kNoInput && !IsSkipped(node, index);
      ++index;
    }
  }
}

}  // namespace tf_fused::tf
