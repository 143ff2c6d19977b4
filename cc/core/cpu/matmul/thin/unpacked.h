// What the dots, row-update and streaming routes share. Their products use each element too few
// times to repay packing, so they read their operands in place, and are bound by memory.
#pragma once

#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/cpu/matmul/route.h"
#include "cc/core/cpu/simd/streaming.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// How many elements a task reads: enough for the hardware prefetchers, but few beside a thread's
// share.
inline constexpr int64_t kTaskSize = 1 << 16;
// How many indices have their offsets looked up at a time.
inline constexpr int kGroup = 64;

// Reads a stretch of an operand, which is a piece of the loop that vectors run along. It is either
// adjacent elements or, if the operand is broadcast along that loop, one element repeated.
template <class S>
class Stretch {
 public:
  TF_FUSED_INLINE void Aim(const S* start, bool broadcasts) {
    data_ = broadcasts ? repeated_ : start;
    mask_ = broadcasts ? 0 : -1;
    if (broadcasts) Store(repeated_, Splat(LoadScalar<ComputeType<S>>(start)));
  }
  TF_FUSED_INLINE void Prefetch(int64_t i) const { __builtin_prefetch(data_ + (i & mask_)); }
  TF_FUSED_INLINE Vec<ComputeType<S>> At(int64_t i, int64_t count) const {
    return Load(data_ + (i & mask_), count);
  }

 private:
  const S* data_;
  int64_t mask_;
  S repeated_[kLanes<ComputeType<S>>];
};

// The offsets in a, b and c of up to kGroup flat indices.
struct Offsets {
  Offsets(const Axes& axes, Range range) {
    for (Operand operand : {kA, kB, kC}) axes.FillOffsets(operand, range, of[operand]);
  }
  int64_t of[3][kGroup];
};

// The number of multiply-adds in a product.
inline int64_t WorkOf(const Contraction& loops) {
  return SaturatingMul(ResultLoops(loops).extent(), loops.depth.extent());
}

// The longest stretch, which is short enough to stay in L1 for its next use. If an operand must be
// transposed first, the limit is kTileWidth.
inline constexpr int64_t kStretch = 2048;
inline constexpr int64_t kTileWidth = 128;
inline bool NeedsTransposing(const Axis& inner) {
  return inner.stride[kA] > 1 || inner.stride[kB] > 1;
}
inline Partition Stretches(const Axis& inner) {
  return Partition::AtMost(inner.size, NeedsTransposing(inner) ? kTileWidth : kStretch, kCacheLine);
}

// Holds a transposed copy of a tile of each operand, for when one of them is not contiguous along
// the vectors.
template <class T>
class Tiles {
 public:
  Tiles(Arena& arena, bool needed)
      : tiles_{TakeMatrix<T>(arena, needed ? kGroup : 0, kTileWidth),
               TakeMatrix<T>(arena, needed ? kGroup : 0, kTileWidth)},
        rows_(arena, kGroup),
        columns_(arena, kTileWidth) {}

  void Fill(const void* a, const void* b, DType dtype, const Axes& outer, Range rows,
            const Axis& inner, Range columns) {
    const Axes across = {inner};
    for (Operand x : {kA, kB}) {
      broadcasts_[x] = inner.stride[x] == 0;
      const Range own = {columns.begin, broadcasts_[x] ? columns.begin + 1 : columns.end};
      const bool adjacent_rows = inner.stride[x] != 1 && outer.InnerStride(x) == 1;
      PackRows<PlainMath<T>>(
          {x == kA ? a : b, dtype, rows_.Fill(outer, x, rows), columns_.Fill(across, x, own),
           adjacent_rows ? Along::kLines : Along::kDepth},
          tiles_[x]);
    }
  }

  TF_FUSED_INLINE void Aim(int64_t row, Stretch<T>& a, Stretch<T>& b) const {
    a.Aim(tiles_[kA].row(row), broadcasts_[kA]);
    b.Aim(tiles_[kB].row(row), broadcasts_[kB]);
  }

 private:
  Matrix<T> tiles_[2];
  PositionTable rows_, columns_;
  bool broadcasts_[2] = {};
};

// Cuts the sum into `pieces` if the result is too small to give enough tasks. Each piece fills its
// own copy of the result, and Finish adds the copies in order.
template <class T>
class SplitSum {
 public:
  SplitSum(const Product& product, DType dtype, int64_t depth, int64_t tasks, Arena& arena)
      : product_(product), dtype_(dtype), size_(product.loops.Reach(kC)) {
    const Contraction& loops = product.loops;
    const bool dense = ResultLoops(loops).extent() == size_;
    const int64_t wanted = Min(Min(32 / tasks, (1 << 20) / size_), WorkOf(loops) / kTaskSize);
    pieces = Partition::Into(depth, dense ? Min(wanted, loops.depth.extent() / 64) : 1);
    copies_ = arena.Take<T>(pieces.count() > 1 ? pieces.count() : 0, size_);
  }

  // Where the sums of `piece` go, at their offsets in the result. Null if the sum is not cut.
  T* CopyFor(int64_t piece) const { return pieces.count() > 1 ? copies_ + piece * size_ : nullptr; }

  void Finish(Context& context) const {
    if (pieces.count() <= 1) return;
    Report(Route::kUnpackedSplitSum);
    if (!product_.has_epilogue()) {
      return SumCopies(copies_, pieces.count(), size_, {dtype_, {size_}, product_.c}, context);
    }
    SumCopies(copies_, pieces.count(), size_, {AccumulatorOf(dtype_), {size_}, copies_}, context);
    Axis run;
    ResultLoops(product_.loops, &run);
    context.Once([&] {
      for (int64_t i = 0; i < size_; i += run.size) {
        WriteRun(copies_ + i, product_, dtype_, i, run.size);
      }
    });
  }

  Partition pieces;

 private:
  const Product& product_;
  DType dtype_;
  int64_t size_;
  T* copies_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
