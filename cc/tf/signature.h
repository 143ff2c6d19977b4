// How a core description is spelled as a TensorFlow op, and read back from a node.
//
// These names are stored in SavedModels: add to them, with defaults, and change none.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cc/host/call_storage.h"

namespace tf_fused::tf {

std::string OpName(const Op& op);
// The op that has this name in TensorFlow, or null.
const Op* FindOp(std::string_view name);

// In the syntax of REGISTER_OP.
struct Signature {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> attributes;
};

Signature SignatureOf(const Op& op);

struct Node : host::Node {
  // Positions, among all output tensors, of gradients that the caller does not need.
  std::vector<int64_t> skipped;
};

bool IsSkipped(const Node& node, int output);

// Looks up an attribute of a node. A list of types gives its length as `integer`.
using AttributeReader = std::function<host::OwnedAttribute(const std::string& name)>;

Node ReadNode(const Op& op, const AttributeReader& read);

}  // namespace tf_fused::tf
