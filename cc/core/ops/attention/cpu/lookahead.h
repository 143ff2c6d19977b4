// Prefetches what a task will need next into L2, a little at a time while it multiplies. One head's
// tokens are short and far apart in memory, so the hardware prefetchers do not follow them.
#pragma once

#include "cc/core/ops/attention/cpu/rows.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Returns base + offset. Unlike pointer arithmetic, this is defined even outside any array.
template <class S>
TF_FUSED_INLINE const void* AddressOf(const S* base, int64_t offset) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset * sizeof(S));
}
template <class S>
TF_FUSED_INLINE void PrefetchIntoL1(const S* base, int64_t offset = 0) {
  __builtin_prefetch(AddressOf(base, offset), 0, 3);
}
template <class S>
TF_FUSED_INLINE void PrefetchIntoL2(const S* base, int64_t offset = 0) {
  __builtin_prefetch(AddressOf(base, offset), 0, 2);
}

// A queue of memory to prefetch. Call Clear, add to it, and call SpreadOver. The products then call
// Step as they work.
class Lookahead {
 public:
  explicit Lookahead(const Problem& problem) : problem_(problem) {}

  void Clear() {
    streams_.clear();
    current_ = {};
    next_stream_ = pieces_ = 0;
    credit_ = -kMaxSize;
  }

  // AddKeys queues some keys of a tensor shaped like the key, and AddRows a band's rows of a tensor
  // shaped like the query. A null tensor is ignored.
  void AddKeys(const Tensor* tensor, const Band& band, Range keys) {
    Add(tensor, band.KeyToken(problem_, keys.begin), problem_.key_heads, 1, keys.size());
  }
  void AddRows(const Tensor* tensor, const Band& band) {
    const Problem& p = problem_;
    const int64_t query = band.batch * p.queries + band.rows.begin / p.group;
    Add(tensor, query * p.heads + band.key_heads.begin * p.group, p.heads, p.group,
        CeilDiv(band.rows.size(), p.group));
  }

  // Paces the prefetches so that all are issued within `work` vector multiply-adds.
  void SpreadOver(int64_t work) {
    work_per_piece_ = work / (pieces_ + pieces_ / 4 + 1);
    credit_ = -work_per_piece_;
  }

  // Records that `work` vector multiply-adds are done, and issues the prefetches that are due.
  TF_FUSED_INLINE void Step(int64_t work) {
    if ((credit_ += work) >= 0) Issue();
  }

 private:
  // The most bytes that are prefetched of one piece. The hardware prefetcher fetches the rest.
  static constexpr int64_t kMaxPiece = 16 * kCacheLine;

  // `count` pieces of `bytes` each, which start at `next` and lie `stride` bytes apart.
  struct Stream {
    uintptr_t next;
    int64_t stride, bytes, count;
  };

  [[gnu::noinline]] void Issue() {
    Stream stream = current_;
    int64_t credit = credit_;
    for (; credit >= 0; credit -= work_per_piece_, --stream.count, stream.next += stream.stride) {
      if (stream.count == 0) {
        if (next_stream_ == streams_.size()) return Clear();
        stream = streams_[next_stream_++];
      }
      const uintptr_t end = stream.next + stream.bytes;
      for (uintptr_t line = stream.next & -kCacheLine; line < end; line += kCacheLine) {
        PrefetchIntoL2(reinterpret_cast<const char*>(line));
      }
    }
    current_ = stream, credit_ = credit;
  }

  // Queues `count` pieces of `width` tokens, which start at token `first` and lie `stride` tokens
  // apart.
  void Add(const Tensor* tensor, int64_t first, int64_t stride, int64_t width, int64_t count) {
    if (!tensor || count <= 0) return;
    const int64_t bytes = tensor->shape.dim(-1) * SizeOf(tensor->dtype);
    const Stream stream = {reinterpret_cast<uintptr_t>(tensor->data) + first * bytes,
                           stride * bytes, Min(width * bytes, kMaxPiece), count};
    if (streams_.TryPushBack(stream)) pieces_ += count;
  }

  const Problem& problem_;
  InlineVector<Stream, 9> streams_;
  Stream current_ = {};
  int next_stream_ = 0;
  int64_t pieces_ = 0, credit_ = -kMaxSize, work_per_piece_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
