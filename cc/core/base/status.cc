// Formats the pieces of an error message.
#include "cc/core/base/status.h"

#include <cinttypes>
#include <cstdio>

namespace tf_fused {

void Status::Append(std::string_view text) {
  for (char letter : text) {
    if (!message_.TryPushBack(letter)) return;
  }
}

void Status::Append(int64_t number) {
  char text[24];
  std::snprintf(text, sizeof text, "%" PRId64, number);
  Append(text);
}

void Status::Append(double number) {
  char text[32];
  std::snprintf(text, sizeof text, "%g", number);
  Append(text);
}

void Status::Append(const Shape& shape) {
  Append('[');
  for (int i = 0; i < shape.rank(); ++i) {
    if (i > 0) Append(", ");
    shape[i] == kUnknown ? Append("None") : Append(shape[i]);
  }
  Append(']');
}

void Status::Append(Entry entry) {
  Append(entry.name);
  Append('[');
  Append(entry.position);
  Append(']');
}

}  // namespace tf_fused
