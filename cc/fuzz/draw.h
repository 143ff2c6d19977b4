// Turns a fuzzer's bytes into sizes, shapes and equations, favouring those that might fit together.
// write_seeds.cc does the reverse.
#pragma once

#include <string>
#include <vector>

#include "cc/core/base/arithmetic.h"
#include "cc/core/base/tensor.h"

namespace tf_fused::fuzz {

// Calls on larger tensors are only planned for.
inline constexpr int64_t kMaxElements = 1 << 12;

class Draw {
 public:
  Draw(const uint8_t* data, size_t size) : next_(data), end_(data + size) {}

  // For a limit up to 256. Past the last byte, every draw is 0.
  int Below(int limit) { return next_ < end_ ? *next_++ % limit : 0; }

  // Codes from here on spell out a size, in the next byte or as a power of two.
  static constexpr int kLiteralSize = 160;

  int64_t Size() {
    const int code = Below(256);
    if (code < kLiteralSize) return (code + 1) % 5;
    if (code < 224) return Below(256);
    return (int64_t{1} << Below(63)) - code % 2;
  }

  int64_t Integer() {
    if (Below(8) < 7) return Size();
    uint64_t bits = 0;
    for (int i = 0; i < 8; ++i) bits = bits << 8 | Below(256);
    return static_cast<int64_t>(bits);
  }

  // Often the start or the end of an earlier shape, with other sizes around it.
  Shape NextShape(bool may_be_unknown) {
    Shape shape;
    const auto add = [&](int64_t size) {
      if (shape.rank() < kMaxRank) shape.push_back(size);
    };
    const auto add_new = [&](int count) {
      while (count-- > 0) add(may_be_unknown && Below(4) == 3 ? kUnknown : Size());
    };
    if (earlier_.empty() || Below(4) == 3) {
      add_new(Below(16) < 15 ? Below(6) : Below(kMaxRank + 1));
    } else {
      const Shape& model = earlier_[Below(static_cast<int>(earlier_.size()))];
      const int first = Below(model.rank() + 1),
                end = model.rank() - Below(model.rank() - first + 1);
      add_new(Below(2));
      for (int i = first; i < end; ++i) add(model[i]);
      add_new(Below(3));
    }
    earlier_.push_back(shape);
    return shape;
  }

  std::string Text() {
    constexpr const char* kPieces[] = {"i",  "j",   "k", "b",   "Z",  ",",
                                       "->", "...", " ", "0.5", "1e9"};
    std::string text;
    for (int code; (code = Below(16)) > 0;) {
      text += code < 15 ? kPieces[(code - 1) % std::size(kPieces)] : std::string(1, Below(256));
    }
    return text;
  }

 private:
  const uint8_t *next_, *end_;
  std::vector<Shape> earlier_;
};

}  // namespace tf_fused::fuzz
