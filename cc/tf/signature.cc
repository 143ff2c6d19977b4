#include "cc/tf/signature.h"

#include <algorithm>

#include "cc/core/ops/registry.h"

namespace tf_fused::tf {
namespace {

constexpr char kFloats[] = "{half, bfloat16, float, double}";
constexpr std::string_view kPrefix = "TfFused";
constexpr char kSkip[] = "skip";

bool HasOwnType(TypeRule rule) { return rule == TypeRule::kAnyFloat || rule == TypeRule::kIndex; }

// The attribute that holds the length of an optional or list argument, or its own types.
std::string AttributeOf(const Input& input) {
  return (HasOwnType(input.type) ? "T" : "num_") + std::string(input.name);
}

Input AsInput(const Output& output) {
  return {output.name, output.type, output.aliases != kNoInput ? Arity::kOptional : Arity::kOne};
}

// Returns the type of `input`, and declares the attributes that it mentions.
std::string Declare(const Input& input, std::vector<std::string>& attributes) {
  const auto declare = [&](const std::string& name, const std::string& kind) {
    const std::string text = name + ": " + kind;
    if (std::count(attributes.begin(), attributes.end(), text) == 0) attributes.push_back(text);
    return name;
  };
  if (HasOwnType(input.type)) {
    const std::string types = input.type == TypeRule::kIndex ? "{int32, int64}" : kFloats;
    return declare(AttributeOf(input),
                   input.arity == Arity::kOne ? types : "list(" + types + ") >= 0 = []");
  }
  const std::string type = input.type == TypeRule::kBool ? "bool"
                           : input.type == TypeRule::kShared
                               ? declare("T", kFloats)
                               : declare("Taccumulator", "{float, double} = DT_FLOAT");
  if (input.arity == Arity::kOne) return type;
  return declare(AttributeOf(input), "int >= 0 = 0") + " * " + type;
}

const char* Spell(AttributeKind kind) {
  return kind == AttributeKind::kBool       ? "bool = false"
         : kind == AttributeKind::kInteger  ? "int = 0"
         : kind == AttributeKind::kIntegers ? "list(int) = []"
                                            : "string = ''";
}

}  // namespace

std::string OpName(const Op& op) { return std::string(kPrefix) + op.name; }

const Op* FindOp(std::string_view name) {
  if (name.substr(0, kPrefix.size()) != kPrefix) return nullptr;
  for (const Op* op : kAllOps) {
    if (name.substr(kPrefix.size()) == op->name) return op;
  }
  return nullptr;
}

// Version by version, so that each one's signature starts with the one before.
Signature SignatureOf(const Op& op) {
  Signature signature;
  for (int version = 1; version <= kFormatVersion; ++version) {
    for (const Input& input : op.inputs) {
      if (input.since != version) continue;
      signature.inputs.push_back(input.name + (": " + Declare(input, signature.attributes)));
    }
    for (const Output& output : op.outputs) {
      const Input like = output.mirrors != kNoInput ? op.inputs[output.mirrors] : AsInput(output);
      if (like.since != version) continue;
      signature.outputs.push_back(output.name + (": " + Declare(like, signature.attributes)));
    }
    for (const Attribute& attribute : op.attributes) {
      if (attribute.since != version) continue;
      signature.attributes.push_back(std::string(attribute.name) + ": " + Spell(attribute.kind));
    }
    if (version == 1 && op.is_gradient()) {
      signature.attributes.push_back(std::string(kSkip) + ": " + Spell(AttributeKind::kIntegers));
    }
  }
  return signature;
}

bool IsSkipped(const Node& node, int output) {
  return std::count(node.skipped.begin(), node.skipped.end(), output) > 0;
}

Node ReadNode(const Op& op, const AttributeReader& read) {
  const auto count = [&](const Input& input) {
    return input.arity == Arity::kOne ? 1 : static_cast<int>(read(AttributeOf(input)).integer);
  };
  Node node;
  node.op = &op;
  for (const Input& input : op.inputs) node.input_counts.push_back(count(input));
  for (const Output& output : op.outputs) {
    if (output.aliases != kNoInput) node.alias_count = count(AsInput(output));
  }
  for (const Attribute& attribute : op.attributes) node.attributes.push_back(read(attribute.name));
  if (op.is_gradient()) node.skipped = read(kSkip).integers;
  return node;
}

}  // namespace tf_fused::tf
