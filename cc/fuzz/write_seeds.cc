// Writes small valid calls of every op in the bytes of call_fuzzer.cc, which could hardly find some
// of them by chance. Each step here mirrors a draw there. Usage: write_seeds FOLDER COUNT MAX_BYTES
#include <cstdlib>
#include <fstream>
#include <utility>

#include "cc/core/ops/registry.h"
#include "cc/fuzz/draw.h"
#include "cc/tests/examples.h"

namespace tf_fused::fuzz {
namespace {

class Seed {
 public:
  Seed(const host::Node& node, const Call& call) {
    const Op& op = *node.op;
    PutNode(node);
    Put({static_cast<int>(call.input(0).dtype), /*tracing=*/0});
    for (int i = 0; i < op.inputs.size(); ++i) {
      for (const Tensor& tensor : call.inputs[i]) PutTypeAndShape(op.inputs[i], tensor);
    }
    for (const Span<Tensor>& outputs : call.outputs) {
      for (const Tensor& tensor : outputs) {
        fits &= tensor.shape.elements() <= kMaxElements;
        if (op.is_gradient()) Put({/*wanted=*/0});
      }
    }
    Put({/*instruction set=*/0, /*more workers=*/2});
    for (const Span<Tensor>& inputs : call.inputs) {
      for (const Tensor& tensor : inputs) PutValues(tensor);
    }
  }

  std::string bytes;
  // Whether the fuzzer will run the call.
  bool fits = true;

 private:
  void Put(std::initializer_list<int64_t> choices) {
    for (int64_t choice : choices) {
      fits &= 0 <= choice && choice < 256;
      bytes += static_cast<char>(choice);
    }
  }
  void PutSize(int64_t size) { Put({Draw::kLiteralSize, size}); }
  void PutInteger(int64_t value) {
    Put({0});
    PutSize(value % 256);
  }

  void PutNode(const host::Node& node) {
    Put({std::find(std::begin(kAllOps), std::end(kAllOps), node.op) - kAllOps, node.alias_count});
    for (int count : node.input_counts) Put({0, count});
    for (int i = 0; i < node.op->attributes.size(); ++i) {
      const AttributeKind kind = node.op->attributes[i].kind;
      const host::OwnedAttribute& value = node.attributes[i];
      if (kind == AttributeKind::kBool) {
        Put({value.integer});
      } else if (kind == AttributeKind::kInteger) {
        PutInteger(value.integer);
      } else if (kind == AttributeKind::kIntegers) {
        Put({static_cast<int64_t>(value.integers.size())});
        for (int64_t integer : value.integers) PutInteger(integer);
      } else {
        for (char letter : value.text) Put({/*a letter follows=*/15, letter});
        Put({0});
      }
    }
  }

  void PutTypeAndShape(const Input& input, const Tensor& tensor) {
    fits &= tensor.shape.elements() <= kMaxElements;
    Put({/*the usual type=*/0});
    if (input.type == TypeRule::kIndex) Put({tensor.dtype == DType::kInt32});
    if (std::exchange(has_shapes_, true)) Put({/*unlike earlier shapes=*/3});
    Put({0, tensor.shape.rank()});
    for (int64_t size : tensor.shape) PutSize(size);
  }

  void PutValues(const Tensor& tensor) {
    Put({/*an ordinary number in every float type=*/0x3C});
    for (int64_t i = 0; tensor.dtype > DType::kFloat64 && i < tensor.shape.elements(); ++i) {
      tensor.dtype == DType::kBool ? Put({!tensor.as<bool>()[i]}) : PutInteger(tensor.IntegerAt(i));
    }
  }

  bool has_shapes_ = false;
};

bool IsSmall(const testing::Example& example) {
  for (const auto& [name, operands] : example.inputs) {
    for (const testing::Operand& operand : operands) {
      if (operand.shape.elements() > kMaxElements) return false;
    }
  }
  return true;
}

void WriteSeeds(const std::string& folder, int per_op, size_t max_bytes) {
  std::map<const Op*, int> written;
  const auto write = [&](const host::Node& node, const Call& call) {
    const Seed seed(node, call);
    if (!seed.fits || seed.bytes.size() > max_bytes || written[node.op] == per_op) return;
    std::ofstream(folder + "/" + node.op->name + std::to_string(written[node.op]++)) << seed.bytes;
  };
  for (int round = 0; round < 100 * per_op; ++round) {
    const auto dtype = static_cast<DType>(round % 4);
    for (const testing::Example& example : testing::DrawExamples()) {
      if (!IsSmall(example) || Min(written[example.forward], written[example.backward]) == per_op) {
        continue;
      }
      testing::Evaluate(example, dtype, *cpu::AvailableInstructionSets()[0], 1, write);
    }
  }
}

}  // namespace
}  // namespace tf_fused::fuzz

int main(int count, char** arguments) {
  tf_fused::testing::Check(count == 4, "usage: write_seeds FOLDER COUNT MAX_BYTES");
  tf_fused::fuzz::WriteSeeds(arguments[1], std::atoi(arguments[2]), std::atoi(arguments[3]));
}
