// The allocator of scratch memory, on the host or on a device.
#pragma once

#include <cstdint>

#include "cc/core/base/arithmetic.h"

namespace tf_fused {

// Hands out uninitialised, cache-aligned arrays from the buffer at `base`. With a null `base` it
// returns null pointers and only counts bytes, which tells the caller how large a buffer to give.
class Arena {
 public:
  static constexpr int kAlignment = 64;

  explicit Arena(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  // Returns room for `count * times` elements.
  template <class T>
  T* Take(int64_t count, int64_t times = 1) {
    const int64_t start = used_;
    const int64_t bytes = SaturatingMul(SaturatingMul(count, times), sizeof(T));
    used_ = SaturatingAdd(SaturatingAdd(used_, bytes), -bytes & (kAlignment - 1));
    peak_ = Max(peak_, used_);
    return base_ ? reinterpret_cast<T*>(base_ + start) : nullptr;
  }

  // The most bytes that were in use at once.
  int64_t peak() const { return peak_; }

  // Frees, when it ends, all that was taken from the arena during its lifetime.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), used_(arena.used_) {}
    Scope(const Scope&) = delete;
    ~Scope() { arena_.used_ = used_; }

   private:
    Arena& arena_;
    int64_t used_;
  };

 private:
  char* base_;
  int64_t used_ = 0;
  int64_t peak_ = 0;
};

}  // namespace tf_fused
