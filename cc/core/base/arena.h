// Scratch memory, on the host or on a device.
#pragma once

#include <cstdint>

#include "cc/core/base/arithmetic.h"

namespace tf_fused {

// Hands out uninitialised, cache-aligned arrays. Without a base it only counts.
class Arena {
 public:
  static constexpr int kAlignment = 64;

  explicit Arena(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* Take(int64_t count, int64_t times = 1) {
    const int64_t start = used_;
    const int64_t bytes = SaturatingMul(SaturatingMul(count, times), sizeof(T));
    used_ = SaturatingAdd(SaturatingAdd(used_, bytes), -bytes & (kAlignment - 1));
    peak_ = Max(peak_, used_);
    return base_ ? reinterpret_cast<T*>(base_ + start) : nullptr;
  }

  int64_t peak() const { return peak_; }

  // Gives back what was taken during its lifetime, for the next phase to use.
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
