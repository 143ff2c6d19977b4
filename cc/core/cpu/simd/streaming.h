// Writes long rows of an output that may be larger than the cache. To stream is to use stores that
// bypass the cache, which saves reading each line before it is overwritten.
#pragma once

#include "cc/core/base/arithmetic.h"
#include "cc/core/base/op.h"
#include "cc/core/cpu/caches.h"
#include "cc/core/cpu/context.h"
#include "cc/core/cpu/simd/storage.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// Stores a vector and bypasses the cache. `to` must be aligned to the size of the vector.
template <class V>
TF_FUSED_INLINE void StreamBits(void* to, V x) {
#if defined(__x86_64__)
  if constexpr (sizeof(V) == 64) {
    _mm512_stream_si512(static_cast<__m512i*>(to), BitCast<__m512i>(x));
  } else if constexpr (sizeof(V) == 32) {
    _mm256_stream_si256(static_cast<__m256i*>(to), BitCast<__m256i>(x));
  } else if constexpr (sizeof(V) == 16) {
    _mm_stream_si128(static_cast<__m128i*>(to), BitCast<__m128i>(x));
  } else {
    _mm_stream_si64(static_cast<long long*>(to), BitCast<long long>(x));
  }
#else
  StoreBits(to, x);
#endif
}

// Orders a thread's streamed stores before its later ones. A task that streamed must end with this.
TF_FUSED_INLINE void FinishStreaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Whether an output is so large that it, with the inputs, leaves the cache before the next op.
inline bool WorthStreaming(int64_t bytes) { return bytes >= MachineCaches().last_level / 2; }
inline bool WorthStreaming(const Tensor& output) {
  return WorthStreaming(output.shape.elements() * SizeOf(output.dtype));
}

// Fills row[0, size) with the vectors of type V that produce(position, count) returns.
template <class V, class S, class Produce>
TF_FUSED_INLINE void WriteBits(S* row, int64_t size, bool stream, const Produce& produce) {
  constexpr int kCount = kLanesOf<V>;
  constexpr int kPerLine = kCacheLine / sizeof(S);
  static_assert(sizeof(V) == kCount * sizeof(S));
  int64_t i = 0;
  const auto store_until = [&](int64_t end) TF_FUSED_LAMBDA {
    for (; i + kCount <= end; i += kCount) StoreBits(row + i, produce(i, kCount));
    if (i < end) StoreBits(row + i, produce(i, end - i), end - i);
    i = end;
  };
  // Only whole cache lines are streamed, because mixing both kinds of store in a line is slow.
  if (stream && size >= 8 * kPerLine) {
    store_until(-reinterpret_cast<uintptr_t>(row) % kCacheLine / sizeof(S));
    for (; i + kPerLine <= size; i += kPerLine) {
      TF_FUSED_UNROLL
      for (int j = 0; j < kPerLine; j += kCount) StreamBits(row + i + j, produce(i + j, kCount));
    }
  }
  store_until(size);
}

// Like WriteBits, but `produce` returns vectors of the compute type, which are rounded to S.
template <class S, class Produce>
TF_FUSED_INLINE void WriteRow(S* row, int64_t size, bool stream, const Produce& produce) {
  WriteBits<Stored<ComputeType<S>, S>>(
      row, size, stream,
      [&](int64_t i, int64_t count) TF_FUSED_LAMBDA { return Narrow<S>(produce(i, count)); });
}

// Copies `bytes` bytes, or writes zeros if `from` is null.
inline void CopyBytes(void* to, const void* from, int64_t bytes, bool stream) {
  using Bytes = Vec<uint8_t>;
  if (!from) {
    WriteBits<Bytes>(static_cast<char*>(to), bytes, stream,
                     [](int64_t, int64_t) TF_FUSED_LAMBDA { return Bytes{}; });
    return;
  }
  WriteBits<Bytes>(static_cast<char*>(to), bytes, stream,
                   [from](int64_t i, int64_t count) TF_FUSED_LAMBDA {
                     return LoadBits<Bytes>(static_cast<const char*>(from) + i, count);
                   });
}

// Adds up `count` arrays of partial sums: target[i] is the sum over c of copies[c * stride + i], in
// the order of c. This is how the sums of several tasks become one gradient without atomics.
template <class T>
void SumCopies(const T* copies, int64_t count, int64_t stride, const Tensor& target,
               Context& context) {
  const Partition pieces = {target.shape.elements(), kElementsPerTask / 16};
  const int workers = WorkersToWrite(context, pieces.total * count, target.dtype);
  context.ParallelFor(pieces.count(), workers, [&](int64_t task) {
    const Range piece = pieces[task];
    WithStorageTypeOf<T>(target.dtype, [&](auto tag) {
      using S = TF_FUSED_TYPE_OF(tag);
      for (int64_t i = piece.begin; i < piece.end; i += kLanes<T>) {
        Vec<T> sum = {};
        for (int64_t c = 0; c < count; ++c) sum += Load(copies + c * stride + i, piece.end - i);
        Store(target.as<S>() + i, sum, piece.end - i);
      }
    });
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
