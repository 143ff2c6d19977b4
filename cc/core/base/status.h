// Errors in the core. An error is a message for the user, which is built without allocating.
#pragma once

#include <string_view>
#include <type_traits>

#include "cc/core/base/tensor.h"

namespace tf_fused {

// Names one tensor of a list argument in a message, as `name[position]`.
struct Entry {
  const char* name;
  int position;
};

// Success, or an error with its message.
class [[nodiscard]] Status {
 public:
  Status() {}

  // An error whose message is the pieces, one after another.
  template <class... Pieces>
  static Status Invalid(const Pieces&... pieces) {
    Status status;
    (status.Append(pieces), ...);
    return status;
  }

  bool ok() const { return message_.empty(); }
  std::string_view message() const {
    return {message_.begin(), static_cast<size_t>(message_.size())};
  }

 private:
  static constexpr int kMaxLength = 1024;

  void Append(std::string_view text);
  void Append(char letter) { Append(std::string_view(&letter, 1)); }
  void Append(int number) { Append(int64_t{number}); }
  void Append(int64_t number);
  void Append(double number);
  void Append(DType dtype) { Append(NameOf(dtype)); }
  void Append(const Shape& shape);
  void Append(Entry entry);

  InlineVector<char, kMaxLength> message_;
};

// Returns from the calling function if `expression` gives an error.
#define TF_FUSED_TRY(expression)                                               \
  do {                                                                         \
    if (::tf_fused::Status status = (expression); !status.ok()) return status; \
  } while (false)

// Returns an error from the calling function unless `condition` holds. The other arguments are the
// pieces of its message.
#define TF_FUSED_REQUIRE(condition, ...)                               \
  do {                                                                 \
    if (!(condition)) return ::tf_fused::Status::Invalid(__VA_ARGS__); \
  } while (false)

}  // namespace tf_fused
