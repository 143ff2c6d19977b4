// Python's arguments in the core's terms.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "cc/core/ops/registry.h"
#include "cc/host/call_storage.h"

namespace tf_fused::python {

namespace py = pybind11;

inline void Check(const Status& status) {
  if (!status.ok()) throw py::value_error(std::string(status.message()));
}

inline const Op& FindOp(const std::string& name) {
  for (const Op* op : kAllOps) {
    if (name == op->name) return *op;
  }
  throw py::value_error("there is no op '" + name + "'");
}

inline DType FindType(const std::string& name) {
  for (int i = 0; i <= static_cast<int>(DType::kBool); ++i) {
    if (name == NameOf(static_cast<DType>(i))) return static_cast<DType>(i);
  }
  throw py::type_error("no op takes the type " + name);
}

inline host::OwnedAttribute ReadAttribute(const Attribute& attribute, const py::dict& arguments) {
  host::OwnedAttribute owned;
  if (!arguments.contains(attribute.name)) return owned;
  const py::object value = arguments[attribute.name];
  if (attribute.kind == AttributeKind::kIntegers) {
    owned.integers = value.cast<std::vector<int64_t>>();
  } else if (attribute.kind == AttributeKind::kText || attribute.kind == AttributeKind::kReal) {
    const bool is_bytes = py::isinstance<py::bytes>(value);
    owned.text = is_bytes ? value.cast<std::string>() : std::string(py::str(value));
  } else {
    owned.integer = value.cast<int64_t>();
  }
  return owned;
}

// An op with its inputs and attributes, which are given by name. An input is absent, one item, or
// a list of items.
struct Arguments {
  Arguments(const std::string& name, const py::dict& arguments) {
    node.op = &FindOp(name);
    for (const Input& input : node.op->inputs) {
      const py::object value = arguments.attr("get")(input.name, py::list());
      const py::list given(py::isinstance<py::list>(value) ? value : py::make_tuple(value));
      for (const py::handle item : given) items.append(item);
      node.input_counts.push_back(static_cast<int>(given.size()));
    }
    for (const Attribute& attribute : node.op->attributes) {
      node.attributes.push_back(ReadAttribute(attribute, arguments));
    }
  }

  host::Node node;
  py::list items;
};

// From a sequence of sizes, with None for an unknown one.
inline Shape ReadShape(py::handle sizes) {
  Shape shape;
  for (const py::handle size : sizes) {
    if (shape.rank() == kMaxRank) Check(Status::Invalid("an input's rank is over ", kMaxRank));
    shape.push_back(size.is_none() ? kUnknown : size.cast<int64_t>());
    if (shape.back() < kUnknown) Check(Status::Invalid("the shape ", shape, " is negative"));
  }
  return shape;
}

inline void RequireKnown(const Shape& shape) {
  if (std::count(shape.begin(), shape.end(), kUnknown)) {
    Check(Status::Invalid("the shape ", shape, " must be known in full"));
  }
}

// From an array or a tensor.
inline void Describe(py::handle item, Tensor& tensor) {
  tensor.dtype = FindType(py::str(item.attr("dtype").attr("name")));
  tensor.shape = ReadShape(item.attr("shape"));
}

// Infers from types and shapes alone.
inline void InferCall(const Arguments& arguments, host::CallStorage& storage) {
  for (int i = 0; i < storage.inputs.size(); ++i) Describe(arguments.items[i], storage.inputs[i]);
  Check(Infer(*arguments.node.op, storage.call));
}

}  // namespace tf_fused::python
