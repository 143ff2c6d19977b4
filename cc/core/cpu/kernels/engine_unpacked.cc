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

// A small result has too few tasks, so its sum is cut. Each piece fills a copy of the result.
template <class T>
class SplitSum {
 public:
  SplitSum(const Contraction& loops, const Tensor& c, int64_t depth, int64_t work, int64_t tasks,
           Arena& arena)
      : c_(c) {
    const int64_t size = c.shape.elements();
    const bool dense = ResultLoops(loops).extent() == size;
    const int64_t wanted = Min(Min(32 / tasks, (1 << 20) / size), work / kTaskSize);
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
void Dots(const Product& product, const Tensor& c, Context& context) {
  using T = ComputeType<S>;
  const Axes results = ResultLoops(product.loops);
  // The innermost loop of the sum goes in stretches that stay in L1 for the next result.
  Axes outer_depth = product.loops.depth;
  const Axis inner = outer_depth.back();
  outer_depth.pop_back();
  const Partition stretches = Partition::AtMost(inner.size, 2048, kCacheLine);
  const int64_t depth = product.loops.depth.extent();
  const int64_t work = SaturatingMul(results.extent(), depth);
  const Partition tasks = {results.extent(), Clamp(kTaskSize / depth, 12, 16 * kGroup)};
  const Arena::Scope scope(context.arena);
  const SplitSum<T> split(product.loops, c, outer_depth.extent() * stretches.count(), work,
                          tasks.count(), context.arena);
  // Long sums take few results at a time, so that each operand is read in a few streams.
  const int64_t group_size = depth > stretches.step ? 6 : kGroup;

  const auto run = [&](int64_t task) {
    const Range own = tasks[task % tasks.count()];
    const Range steps = split.pieces[task / tasks.count()];
    for (int64_t first = own.begin; first < own.end; first += group_size) {
      const int64_t count = Min(group_size, own.end - first);
      const Offsets offsets(results, {first, first + count});
      T sums[kGroup + kLanes<T>] = {};
      for (int64_t step = steps.begin; step < steps.end; ++step) {
        const Range stretch = stretches[step % stretches.count()];
        const auto start = [&](const void* data, Operand operand) {
          return static_cast<const S*>(data) + stretch.begin * inner.stride[operand] +
                 outer_depth.OffsetAt(operand, step / stretches.count());
        };
        const S *a_start = start(product.a, kA), *b_start = start(product.b, kB);
        for (int64_t i = 0; i < count; ++i) {
          Stretch<S> a, b;
          a.Aim(a_start + offsets.of[kA][i], inner.stride[kA] == 0);
          b.Aim(b_start + offsets.of[kB][i], inner.stride[kB] == 0);
          sums[i] += SumOfLanes(DotOfLanes(a, b, stretch.size()));
        }
      }
      split.template WithTarget<S>(task / tasks.count(), [&](auto* target) {
        std::remove_pointer_t<decltype(target)> rounded[kGroup];
        for (int64_t i = 0; i < count; i += kLanes<T>) Store(rounded + i, Load(sums + i));
        for (int64_t i = 0; i < count; ++i) target[offsets.of[kC][i]] = rounded[i];
      });
    }
  };
  context.ParallelFor(tasks.count() * split.pieces.count(), WorkersToWrite(context, work, c.dtype),
                      run);
  split.Finish(context);
}

template <class S>
class RowUpdates {
 public:
  using T = ComputeType<S>;

  RowUpdates(const Product& product, const Tensor& c, Context& context)
      : product_(product),
        c_(c),
        rows_(ResultLoops(product.loops, &inner_)),
        depth_(product.loops.depth.extent()),
        transposes_(inner_.stride[kA] > 1 || inner_.stride[kB] > 1),
        stream_(WorthStreaming(c)),
        stretches_(Partition::AtMost(inner_.size, transposes_ ? kTileWidth : kStretch, kCacheLine)),
        work_(SaturatingMul(rows_.extent() * inner_.size, depth_)),
        together_(RowsTogether()),
        tasks_{rows_.extent(), RoundUp(Max(1, kTaskSize / stretches_.step / depth_),
                                       transposes_ ? kGroup : together_)},
        split_(product.loops, c, depth_, work_, tasks_.count() * stretches_.count(),
               context.arena) {
    if (transposes_) rows_.Order(inner_.stride[kA] > 1 ? kA : kB, kB);
  }

  void Run(Context& context) const {
    const int64_t blocks = tasks_.count() * stretches_.count();
    context.ParallelForWithScratch(blocks * split_.pieces.count(),
                                   WorkersToWrite(context, work_, c_.dtype),
                                   [&](Arena& arena) { return Worker(*this, arena); });
    split_.Finish(context);
  }

 private:
  static constexpr int64_t kStretch = 2048;
  static constexpr int64_t kTileWidth = 128;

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
          tiles_{
              TakeMatrix<T>(arena, job.transposes_ ? kGroup : job.together_, job.stretches_.step),
              TakeMatrix<T>(arena, job.transposes_ ? kGroup : 0, job.stretches_.step)},
          row_table_(arena, kGroup),
          column_table_(arena, kTileWidth) {}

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
      const Axes columns = {job_.inner_};
      Stretch<T> factors[2];
      for (Operand x : {kA, kB}) {
        const int64_t width = job_.inner_.stride[x] == 0 ? 1 : columns_.size();
        const Along along =
            job_.inner_.stride[x] == 1 ? Along::kDepth : ChooseDirection(job_.rows_, columns, x);
        PackRows<PlainMath<T>>(
            {x == kA ? job_.product_.a : job_.product_.b, job_.c_.dtype,
             row_table_.Fill(job_.rows_, x, rows),
             column_table_.Fill(columns, x, {columns_.begin, columns_.begin + width}), along},
            tiles_[x]);
      }
      for (int64_t i = 0; i < rows.size(); ++i) {
        for (Operand x : {kA, kB}) factors[x].Aim(tiles_[x].row(i), job_.inner_.stride[x] == 0);
        WriteRow(Result(offsets, i), columns_.size(), job_.stream_,
                 [&](int64_t j, int64_t n)
                     TF_FUSED_LAMBDA { return factors[kA].At(j, n) * factors[kB].At(j, n); });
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
      const Matrix<T> sums = tiles_[0];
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
    Matrix<T> tiles_[2];
    PositionTable row_table_, column_table_;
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
  int64_t work_;
  int64_t together_;
  Partition tasks_;
  SplitSum<T> split_;
};

}  // namespace

void MultiplyByDots(const Product& product, const Tensor& c, Context& context) {
  WithStorageType(c.dtype, [&](auto tag) { Dots<TF_FUSED_TYPE_OF(tag)>(product, c, context); });
}

void MultiplyByRowUpdates(const Product& product, const Tensor& c, Context& context) {
  const Arena::Scope scope(context.arena);
  WithStorageType(c.dtype, [&](auto tag) {
    RowUpdates<TF_FUSED_TYPE_OF(tag)>(product, c, context).Run(context);
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
