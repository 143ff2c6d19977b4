// Lists the cache lines of the block that is packed next, for the microkernel to prefetch while it
// multiplies the current one. A block's rows are short and far apart, which the hardware
// prefetchers do not follow, so packing would otherwise spend most of its time waiting for memory.
#pragma once

#include "cc/core/cpu/matmul/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

class WantedLines {
 public:
  // Makes an empty list with room for a block of about `words` words. The end of a larger block is
  // not prefetched.
  template <class Word>
  static WantedLines ForWords(Arena& arena, int64_t words) {
    // The capacity has 50% to spare, for rows that begin or end inside a line.
    const int64_t capacity = 3 * CeilDiv(words * sizeof(Word), 2 * kCacheLine) + kStripRows;
    return {arena.Take<uintptr_t>(capacity + kLanes<uintptr_t>), capacity};
  }

  // Replaces the list with the lines of `block`, in the order in which packing reads them.
  void List(const Block& block) {
    Clear();
    const Positions inner = block.along == Along::kDepth ? block.depth : block.lines;
    const Positions outer = block.along == Along::kDepth ? block.lines : block.depth;
    const int64_t size = SizeOf(block.dtype);
    // Very short runs would take longer to list than to wait for.
    if (outer.count == 0 || inner.count == 0 || RunAt(inner, 0) * size < kCacheLine / 2) return;
    const int64_t first = outer.offset(0);
    const char* const data = static_cast<const char*>(block.data) + first * size;
    if (RunAt(inner, 0) == inner.count &&
        outer.offset(outer.count - 1) - first == (outer.count - 1) * inner.count) {
      // The rows follow each other in memory, so the block is one run.
      return Append(data + inner.offset(0) * size, outer.count * inner.count * size);
    }
    const bool rows_align = outer.count == 1 || (outer.offset(1) - first) * size % kCacheLine == 0;
    for (int64_t i = 0; i < inner.count; i += RunAt(inner, i)) {
      // If rows start at different places in a line, any of them may reach into one line more.
      Append(data + inner.offset(i) * size,
             RunAt(inner, i) * size + (rows_align ? 0 : kCacheLine / 2));
    }
    // The lines of each later row are those of the first row, shifted.
    uintptr_t* const lines = lines_;
    const int64_t per_row = wanted.end - lines, rows = Min(outer.count, capacity_ / per_row);
    const Addresses start = LoadBits<Addresses>(lines);
    for (int64_t row = 1; row < rows; ++row) {
      const uintptr_t shift = (outer.offset(row) - first) * size;
      StoreBits(lines + row * per_row, start + shift);
      for (int64_t i = kLanesOf<Addresses>; i < per_row; i += kLanesOf<Addresses>) {
        StoreBits(lines + row * per_row + i, LoadBits<Addresses>(lines + i) + shift);
      }
    }
    wanted.end = lines + rows * per_row;
  }

  // Appends the cache lines that hold the `bytes` bytes at `data`.
  void Append(const void* data, int64_t bytes) {
    uintptr_t* to = lines_ + (wanted.end - lines_);
    const uintptr_t start = reinterpret_cast<uintptr_t>(data);
    const int64_t count =
        Min(CeilDiv(start % kCacheLine + bytes, kCacheLine), lines_ + capacity_ - to);
    Addresses addresses = start + LaneIndices<Addresses>() * kCacheLine;
    for (int64_t i = 0; i < count; i += kLanesOf<Addresses>) {
      StoreBits(to + i, addresses);
      addresses += kLanesOf<Addresses> * kCacheLine;
    }
    // The last entry is the run's last byte, so that it stays in the right line when List shifts it
    // to another row.
    if (count > 0) to[count - 1] = start + bytes - 1;
    wanted.end = to + count;
  }

  void Clear() { wanted = {lines_, lines_}; }
  bool empty() const { return wanted.next == wanted.end; }

  // The lines that the microkernel has not reached yet.
  Wanted wanted;

 private:
  using Addresses = Vec<uintptr_t>;

  WantedLines(uintptr_t* lines, int64_t capacity)
      : wanted{lines, lines}, lines_(lines), capacity_(capacity) {}

  static int64_t RunAt(const Positions& positions, int64_t i) {
    return positions.offsets ? Min(positions.runs[i], positions.count - i) : positions.count;
  }

  uintptr_t* lines_;
  int64_t capacity_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
