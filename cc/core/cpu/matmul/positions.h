// Addresses one dimension of a tensor through a table of offsets, so that the same code serves any
// strides.
#pragma once

#include "cc/core/base/contraction.h"
#include "cc/core/cpu/context.h"
#include "cc/core/cpu/simd/storage.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// An offset whose elements read as zeros. It may not appear in the direction that vectors run
// along.
inline constexpr int64_t kAbsent = -1;

// Where the `count` indices of a dimension lie in memory.
struct Positions {
  int64_t count;
  // The offset of each index, in elements. Null stands for 0, 1, 2, ...
  const int64_t* offsets = nullptr;
  // For each index, how many from it on are adjacent in memory. Only the direction that vectors run
  // along needs this.
  const int32_t* runs = nullptr;

  int64_t offset(int64_t i) const { return offsets ? offsets[i] : i; }
  // Whether the next `width` positions from i on, or as many as there are, are adjacent.
  bool Adjacent(int64_t i, int width) const { return !offsets || runs[i] >= Min(width, count - i); }
  Positions Slice(Range range) const {
    return {range.size(), offsets + range.begin, runs ? runs + range.begin : nullptr};
  }
};

// The storage behind a Positions of up to `capacity` indices.
class PositionTable {
 public:
  PositionTable(Arena& arena, int64_t capacity)
      : offsets_(arena.Take<int64_t>(capacity)), runs_(arena.Take<int32_t>(capacity)) {}

  // Returns the positions in `operand` of a range of flat indices. They last until the next fill.
  Positions Fill(const Axes& axes, Operand operand, Range range) {
    const int64_t count = range.size();
    axes.FillOffsets(operand, range, offsets_);
    int32_t run = 0;
    for (int64_t i = count - 1; i >= 0; --i) {
      runs_[i] = run = run > 0 && offsets_[i + 1] == offsets_[i] + 1 ? run + 1 : 1;
    }
    filled_from_ = nullptr;
    return {count, offsets_, runs_};
  }

  // Like Fill, but does no work if `axes` and `range` are those of the last Refill. So `axes` must
  // not change or move while the table lives, and `operand` must always be the same.
  Positions Refill(const Axes& axes, Operand operand, Range range) {
    if (&axes != filled_from_ || range.begin != range_.begin || range.end != range_.end) {
      Fill(axes, operand, range);
      filled_from_ = &axes, range_ = range;
    }
    return {range.size(), offsets_, runs_};
  }

 private:
  int64_t* offsets_;
  int32_t* runs_;
  const Axes* filled_from_ = nullptr;
  Range range_ = {};
};

// Gathers the vector at positions i, i + 1, ..., which need not be adjacent. Lanes past the last
// position are zero.
template <class V, class S>
inline V GatherBits(const S* base, const Positions& positions, int64_t i) {
  const int64_t count = Min(kLanesOf<V>, positions.count - i);
#if defined(__AVX512F__)
  // If the runs of adjacent elements are long enough, each takes one masked load.
  if (Max(positions.runs[i], positions.runs[i + count / 2]) >= 4) {
    V x = {};
    for (int64_t lane = 0, run; lane < count; lane += run) {
      run = Min(positions.runs[i + lane], count - lane);
      const uint64_t mask = LowBits(run * sizeof(S)) << lane * sizeof(S);
      const S* from = base + positions.offsets[i + lane] - lane;
      if constexpr (sizeof(V) == 64) {
        x = BitCast<V>(_mm512_mask_loadu_epi8(BitCast<__m512i>(x), mask, from));
      } else {
        x = BitCast<V>(_mm256_mask_loadu_epi8(BitCast<__m256i>(x), mask, from));
      }
    }
    return x;
  }
#endif
  S lanes[kLanesOf<V>] = {};
  const int64_t* offsets = positions.offsets + i;
#pragma GCC unroll 4
  for (int64_t lane = 0; lane < count; ++lane) lanes[lane] = base[offsets[lane]];
  return LoadBits<V>(lanes);
}

template <class V, class S>
TF_FUSED_INLINE V LoadBitsAt(const S* base, const Positions& positions, int64_t i) {
  if (!positions.Adjacent(i, kLanesOf<V>)) return GatherBits<V>(base, positions, i);
  return LoadBits<V>(base + positions.offset(i), positions.count - i);
}

template <class V, class S>
inline void ScatterBits(S* base, const Positions& positions, int64_t i, V x) {
  S lanes[kLanesOf<V>];
  StoreBits(lanes, x);
  const int64_t count = Min(kLanesOf<V>, positions.count - i);
  for (int64_t lane = 0; lane < count; ++lane) base[positions.offsets[i + lane]] = lanes[lane];
}

template <class V, class S>
TF_FUSED_INLINE void StoreBitsAt(S* base, const Positions& positions, int64_t i, V x) {
  if (!positions.Adjacent(i, kLanesOf<V>)) return ScatterBits(base, positions, i, x);
  StoreBits(base + positions.offset(i), x, positions.count - i);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
