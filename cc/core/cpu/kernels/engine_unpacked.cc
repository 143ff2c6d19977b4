// Products that use each element too few times to repay packing. They read their operands where
// they lie, and are bound by memory.
#include "cc/core/cpu/kernels/engine.h"
#include "cc/core/cpu/kernels/pack.h"
#include "cc/core/cpu/kernels/streaming.h"
#include "cc/core/route.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// In elements read: enough for the prefetchers, and small beside what a thread should get.
constexpr int64_t kTaskSize = 1 << 16;
// Result positions whose offsets are looked up at a time.
constexpr int kGroup = 64;

// A stretch of an operand: adjacent elements, or one element that stands for them all.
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

struct Offsets {
  Offsets(const Axes& axes, Range range) {
    for (Operand operand : {kA, kB, kC}) axes.FillOffsets(operand, range, of[operand]);
  }
  int64_t of[3][kGroup];
};

int64_t WorkOf(const Contraction& loops) {
  return SaturatingMul(ResultLoops(loops).extent(), loops.depth.extent());
}

// The loop along the vectors goes in stretches that stay in L1 for their next use.
constexpr int64_t kStretch = 2048;
constexpr int64_t kTileWidth = 128;
bool NeedsTransposing(const Axis& inner) { return inner.stride[kA] > 1 || inner.stride[kB] > 1; }
Partition Stretches(const Axis& inner) {
  return Partition::AtMost(inner.size, NeedsTransposing(inner) ? kTileWidth : kStretch, kCacheLine);
}

// A tile of each operand, for when one of them does not lie along the vectors.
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

// A small result has too few tasks, so its sum is cut. Each piece fills a copy of the result.
template <class T>
class SplitSum {
 public:
  SplitSum(const Contraction& loops, const Tensor& c, int64_t depth, int64_t tasks, Arena& arena)
      : c_(c) {
    const int64_t size = c.shape.elements();
    const bool dense = ResultLoops(loops).extent() == size;
    const int64_t wanted = Min(Min(32 / tasks, (1 << 20) / size), WorkOf(loops) / kTaskSize);
    pieces = Partition::Into(depth, dense ? Min(wanted, loops.depth.extent() / 64) : 1);
    copies_ = arena.Take<T>(pieces.count() > 1 ? pieces.count() : 0, size);
  }

  // Calls use(pointer to the result that `piece` is to fill).
  template <class S, class Use>
  TF_FUSED_INLINE void WithTarget(int64_t piece, const Use& use) const {
    pieces.count() > 1 ? use(copies_ + piece * c_.shape.elements()) : use(c_.as<S>());
  }

  void Finish(Context& context) const {
    if (pieces.count() > 1) SumCopies(copies_, pieces.count(), c_.shape.elements(), c_, context);
  }

  Partition pieces;

 private:
  const Tensor& c_;
  T* copies_;
};

template <class S>
TF_FUSED_INLINE Vec<ComputeType<S>> DotOfLanes(const Stretch<S>& a, const Stretch<S>& b,
                                               int64_t size) {
  constexpr int kCount = kLanes<ComputeType<S>>;
  constexpr int kAhead = 2048 / sizeof(S);
  Vec<ComputeType<S>> sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kCount <= size; i += 4 * kCount) {
    TF_FUSED_UNROLL
    for (int v = 0; v < 4; ++v) {
      a.Prefetch(i + v * kCount + kAhead);
      b.Prefetch(i + v * kCount + kAhead);
      sums[v] = Fma(a.At(i + v * kCount, kCount), b.At(i + v * kCount, kCount), sums[v]);
    }
  }
  for (; i < size; i += kCount) sums[0] = Fma(a.At(i, size - i), b.At(i, size - i), sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <class S>
class Dots {
 public:
  using T = ComputeType<S>;

  Dots(const Product& product, const Tensor& c, Context& context)
      : product_(product),
        c_(c),
        results_(ResultLoops(product.loops)),
        inner_(product.loops.depth.back()),
        outer_(WithoutLast(product.loops.depth)),
        transposes_(NeedsTransposing(inner_)),
        lines_{outer_.extent(), transposes_ ? kGroup : 1},
        stretches_(Stretches(inner_)),
        depth_(product.loops.depth.extent()),
        tasks_{results_.extent(), Clamp(kTaskSize / depth_, 12, 16 * kGroup)},
        split_(product.loops, c, lines_.count() * stretches_.count(), tasks_.count(),
               context.arena) {}

  void Run(Context& context) const {
    const int workers = WorkersToWrite(context, WorkOf(product_.loops), c_.dtype);
    context.ParallelForWithScratch(
        tasks_.count() * split_.pieces.count(), workers, [&](Arena& arena) {
          return Task{[&, tiles = Tiles<T>(arena, transposes_)](int64_t task) mutable {
            const Range own = tasks_[task % tasks_.count()];
            // Long sums take few results at a time, so that each operand is read in a few streams.
            const int64_t group = depth_ > stretches_.step ? 6 : kGroup;
            for (int64_t first = own.begin; first < own.end; first += group) {
              SumGroup({first, Min(first + group, own.end)}, task / tasks_.count(), tiles);
            }
          }};
        });
    split_.Finish(context);
  }

 private:
  static Axes WithoutLast(Axes axes) {
    axes.pop_back();
    return axes;
  }

  void SumGroup(Range group, int64_t piece, Tiles<T>& tiles) const {
    const Offsets offsets(results_, group);
    T sums[kGroup + kLanes<T>] = {};
    for (int64_t step = split_.pieces[piece].begin; step < split_.pieces[piece].end; ++step) {
      const Range stretch = stretches_[step % stretches_.count()];
      const Range lines = lines_[step / stretches_.count()];
      const auto start = [&](Operand x) {
        return stretch.begin * inner_.stride[x] + outer_.OffsetAt(x, lines.begin);
      };
      const int64_t a_start = start(kA), b_start = start(kB);
      for (int64_t i = 0; i < group.size(); ++i) {
        const S* a_data = static_cast<const S*>(product_.a) + offsets.of[kA][i];
        const S* b_data = static_cast<const S*>(product_.b) + offsets.of[kB][i];
        Vec<T> lanes = {};
        if (transposes_) {
          tiles.Fill(a_data, b_data, c_.dtype, outer_, lines, inner_, stretch);
          for (int64_t line = 0; line < lines.size(); ++line) {
            Stretch<T> a, b;
            tiles.Aim(line, a, b);
            lanes += DotOfLanes(a, b, stretch.size());
          }
        } else {
          Stretch<S> a, b;
          a.Aim(a_data + a_start, inner_.stride[kA] == 0);
          b.Aim(b_data + b_start, inner_.stride[kB] == 0);
          lanes = DotOfLanes(a, b, stretch.size());
        }
        sums[i] += SumOfLanes(lanes);
      }
    }
    split_.template WithTarget<S>(piece, [&](auto* target) {
      std::remove_pointer_t<decltype(target)> rounded[kGroup];
      for (int64_t i = 0; i < group.size(); i += kLanes<T>) Store(rounded + i, Load(sums + i));
      for (int64_t i = 0; i < group.size(); ++i) target[offsets.of[kC][i]] = rounded[i];
    });
  }

  const Product& product_;
  const Tensor& c_;
  Axes results_;
  Axis inner_;
  Axes outer_;
  bool transposes_;
  Partition lines_, stretches_;
  int64_t depth_;
  Partition tasks_;
  SplitSum<T> split_;
};

template <class S>
class RowUpdates {
 public:
  using T = ComputeType<S>;

  RowUpdates(const Product& product, const Tensor& c, Context& context)
      : product_(product),
        c_(c),
        rows_(ResultLoops(product.loops, &inner_)),
        depth_(product.loops.depth.extent()),
        transposes_(NeedsTransposing(inner_)),
        stream_(WorthStreaming(c)),
        stretches_(Stretches(inner_)),
        together_(RowsTogether()),
        tasks_{rows_.extent(), RoundUp(Max(1, kTaskSize / stretches_.step / depth_),
                                       transposes_ ? kGroup : together_)},
        split_(product.loops, c, depth_, tasks_.count() * stretches_.count(), context.arena) {
    if (transposes_) rows_.Order(inner_.stride[kA] > 1 ? kA : kB, kB);
  }

  void Run(Context& context) const {
    const int64_t blocks = tasks_.count() * stretches_.count();
    context.ParallelForWithScratch(blocks * split_.pieces.count(),
                                   WorkersToWrite(context, WorkOf(product_.loops), c_.dtype),
                                   [&](Arena& arena) { return Worker(*this, arena); });
    split_.Finish(context);
  }

 private:
  // Rows are summed together if they share an operand, or lie closer in it than the terms of a sum.
  int64_t RowsTogether() const {
    const Contraction& loops = product_.loops;
    const Operand large = inner_.stride[kB] == 1 ? kB : kA;
    const bool close = rows_.InnerStride(large) < loops.depth.InnerStride(large);
    if (rows_.empty() || !close || depth_ == 1) return 1;
    return Min(rows_.back().size, Clamp(2 * kStretch / stretches_.step, 3, kGroup));
  }

  class Worker {
   public:
    Worker(const RowUpdates& job, Arena& arena)
        : job_(job),
          sums_(TakeMatrix<T>(arena, job.together_, job.stretches_.step)),
          tiles_(arena, job.transposes_) {}

    void Run(int64_t task) {
      const int64_t stretches = job_.stretches_.count();
      columns_ = job_.stretches_[task % stretches];
      const Range own = job_.tasks_[task / stretches % job_.tasks_.count()];
      const int64_t piece = task / stretches / job_.tasks_.count();
      const int64_t group = kGroup / job_.together_ * job_.together_;
      for (int64_t first = own.begin; first < own.end; first += group) {
        const Range rows = {first, Min(first + group, own.end)};
        const Offsets offsets(job_.rows_, rows);
        if (job_.transposes_) {
          MultiplyTransposed(rows, offsets);
        } else if (job_.depth_ == 1) {
          for (int64_t i = 0; i < rows.size(); ++i) MultiplyRow(offsets, i);
        } else {
          const int64_t step = job_.together_;
          for (int64_t i = 0; i < rows.size(); i += step) {
            SumRows(offsets, {i, Min(i + step, rows.size())}, piece);
          }
        }
      }
      FinishStreaming();
    }

   private:
    TF_FUSED_INLINE void Aim(Stretch<S>& stretch, Operand operand, int64_t offset) const {
      const int64_t stride = job_.inner_.stride[operand];
      const void* data = operand == kA ? job_.product_.a : job_.product_.b;
      stretch.Aim(static_cast<const S*>(data) + offset + columns_.begin * stride, stride == 0);
    }

    S* Result(const Offsets& offsets, int64_t i) const {
      return job_.c_.template as<S>() + offsets.of[kC][i] + columns_.begin;
    }

    void MultiplyRow(const Offsets& offsets, int64_t i) const {
      Stretch<S> a, b;
      Aim(a, kA, offsets.of[kA][i]);
      Aim(b, kB, offsets.of[kB][i]);
      WriteRow(Result(offsets, i), columns_.size(), job_.stream_,
               [&](int64_t j, int64_t n) TF_FUSED_LAMBDA { return a.At(j, n) * b.At(j, n); });
    }

    void MultiplyTransposed(Range rows, const Offsets& offsets) {
      tiles_.Fill(job_.product_.a, job_.product_.b, job_.c_.dtype, job_.rows_, rows, job_.inner_,
                  columns_);
      for (int64_t i = 0; i < rows.size(); ++i) {
        Stretch<T> a, b;
        tiles_.Aim(i, a, b);
        WriteRow(Result(offsets, i), columns_.size(), job_.stream_,
                 [&](int64_t j, int64_t n) TF_FUSED_LAMBDA { return a.At(j, n) * b.At(j, n); });
      }
    }

    template <int kTerms>
    TF_FUSED_INLINE void AddTerms(const Offsets& rows, int64_t i, const Offsets& terms, int64_t k,
                                  T* sums) const {
      Stretch<S> a[kTerms], b[kTerms];
      TF_FUSED_UNROLL
      for (int t = 0; t < kTerms; ++t) {
        Aim(a[t], kA, rows.of[kA][i] + terms.of[kA][k + t]);
        Aim(b[t], kB, rows.of[kB][i] + terms.of[kB][k + t]);
      }
      const int64_t a_ahead = kTerms * job_.product_.loops.depth.InnerStride(kA);
      const int64_t b_ahead = kTerms * job_.product_.loops.depth.InnerStride(kB);
      const auto add = [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        Vec<T> sum = {};
        TF_FUSED_UNROLL
        for (int t = 0; t < kTerms; ++t) {
          a[t].Prefetch(j + a_ahead);
          b[t].Prefetch(j + b_ahead);
          sum = Fma(a[t].At(j, n), b[t].At(j, n), sum);
        }
        Store(sums + j, Load(sums + j) + sum);
      };
      ForEachVector<T>(columns_.size(), add);
    }

    void SumRows(const Offsets& offsets, Range rows, int64_t piece) const {
      constexpr int kTerms = 4;
      const Matrix<T> sums = sums_;
      const Range depth = job_.split_.pieces[piece];
      Zero(sums, rows.size());
      for (int64_t first = depth.begin; first < depth.end; first += kGroup) {
        const int64_t count = Min(kGroup, depth.end - first);
        const Offsets terms(job_.product_.loops.depth, {first, first + count});
        for (int64_t k = 0; k < count; k += k + kTerms <= count ? kTerms : 1) {
          for (int64_t i = rows.begin; i < rows.end; ++i) {
            k + kTerms <= count ? AddTerms<kTerms>(offsets, i, terms, k, sums.row(i - rows.begin))
                                : AddTerms<1>(offsets, i, terms, k, sums.row(i - rows.begin));
          }
        }
      }
      job_.split_.template WithTarget<S>(piece, [&](auto* target) {
        for (int64_t i = rows.begin; i < rows.end; ++i) {
          WriteRow(target + offsets.of[kC][i] + columns_.begin, columns_.size(), job_.stream_,
                   [&](int64_t j, int64_t n) { return Load(sums.row(i - rows.begin) + j, n); });
        }
      });
    }

    const RowUpdates& job_;
    Matrix<T> sums_;
    Tiles<T> tiles_;
    Range columns_ = {};
  };

  const Product& product_;
  const Tensor& c_;
  Axis inner_;
  Axes rows_;
  int64_t depth_;
  bool transposes_;
  bool stream_;
  Partition stretches_;
  int64_t together_;
  Partition tasks_;
  SplitSum<T> split_;
};

}  // namespace

void MultiplyByDots(const Product& product, const Tensor& c, Context& context) {
  const Arena::Scope scope(context.arena);
  WithStorageType(c.dtype,
                  [&](auto tag) { Dots<TF_FUSED_TYPE_OF(tag)>(product, c, context).Run(context); });
}

void MultiplyByRowUpdates(const Product& product, const Tensor& c, Context& context) {
  const Arena::Scope scope(context.arena);
  WithStorageType(c.dtype, [&](auto tag) {
    RowUpdates<TF_FUSED_TYPE_OF(tag)>(product, c, context).Run(context);
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
