// Fetches what a kernel will need next into L2, a little at a time while it computes. A head's
// rows are short and far apart, which the hardware prefetchers do not follow.
#pragma once

#include "cc/core/base/arithmetic.h"
#include "cc/core/cpu/context.h"
#include "cc/core/cpu/simd/storage.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

class Lookahead {
 public:
  void Clear() { streams_.clear(); }

  // `count` stretches of `width` rows of `tensor`, from row `first` on and `stride` rows apart. A
  // row is the tensor's last dimension.
  void Add(const Tensor& tensor, int64_t first, int64_t stride, int64_t width, int64_t count) {
    const int64_t bytes = tensor.shape.dim(-1) * SizeOf(tensor.dtype);
    const uintptr_t start = reinterpret_cast<uintptr_t>(tensor.data) + first * bytes;
    streams_.push_back({start, start + count * stride * bytes,
                        static_cast<uintptr_t>(stride * bytes),
                        static_cast<uintptr_t>(Min(width * bytes, kMaxStretch))});
  }

  // One more stretch of each tensor.
  TF_FUSED_INLINE void Step() {
    for (Stream& stream : streams_) {
      if (stream.next == stream.end) continue;
      for (uintptr_t line = stream.next & -kCacheLine; line < stream.next + stream.bytes;
           line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
      stream.next += stream.stride;
    }
  }

 private:
  // The hardware takes over within a longer one.
  static constexpr int64_t kMaxStretch = 8 * kCacheLine;

  struct Stream {
    uintptr_t next, end, stride, bytes;
  };
  InlineVector<Stream, 8> streams_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
