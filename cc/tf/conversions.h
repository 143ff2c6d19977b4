// TensorFlow's types, statuses and attributes in the core's terms.
#pragma once

#include <algorithm>
#include <string>

#include "absl/status/status.h"
#include "cc/tf/signature.h"
#include "tensorflow/core/framework/attr_value.pb.h"
#include "tensorflow/core/framework/types.pb.h"

namespace tf_fused::tf {

inline absl::Status ToTensorFlow(const Status& status) {
  if (status.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(std::string(status.message()));
}

// The signature admits no other types than these.
inline DType ToCore(tensorflow::DataType type) {
  constexpr tensorflow::DataType kTypes[] = {
      tensorflow::DT_HALF,  tensorflow::DT_BFLOAT16, tensorflow::DT_FLOAT, tensorflow::DT_DOUBLE,
      tensorflow::DT_INT32, tensorflow::DT_INT64,    tensorflow::DT_BOOL};
  return static_cast<DType>(std::find(kTypes, std::end(kTypes) - 1, type) - kTypes);
}

inline host::OwnedAttribute ToCore(const tensorflow::AttrValue* value) {
  if (!value) return {};
  const auto& list = value->list();
  return {value->i() + value->b() + list.type_size(),
          {list.i().begin(), list.i().end()},
          std::string(value->s())};
}

}  // namespace tf_fused::tf
