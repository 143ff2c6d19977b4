// Each row of the result as a sum of scaled rows, with vectors along the result.
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/unpacked.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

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

    // The common case: one operand gives a row, and the other a factor that stays in a register.
    template <int kTerms>
    TF_FUSED_INLINE void AddScaledRows(const Offsets& rows, int64_t i, const Offsets& terms,
                                       int64_t k, T* sums) const {
      const Operand along = job_.inner_.stride[kA] == 1 ? kA : kB, across = along == kA ? kB : kA;
      const auto start = [&](Operand x, int t) TF_FUSED_LAMBDA {
        const void* data = x == kA ? job_.product_.a : job_.product_.b;
        return static_cast<const S*>(data) + rows.of[x][i] + terms.of[x][k + t];
      };
      const S* from[kTerms];
      Vec<T> factors[kTerms];
      TF_FUSED_UNROLL
      for (int t = 0; t < kTerms; ++t) {
        from[t] = start(along, t) + columns_.begin;
        factors[t] = Splat(LoadScalar<T>(start(across, t)));
      }
      const int64_t ahead = kTerms * job_.product_.loops.depth.InnerStride(along);
      ForEachVector<T>(columns_.size(), [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        Vec<T> sum = {};
        TF_FUSED_UNROLL
        for (int t = 0; t < kTerms; ++t) {
          __builtin_prefetch(from[t] + j + ahead, 0, 2);
          sum = Fma(factors[t], Load(from[t] + j, n), sum);
        }
        Store(sums + j, Load(sums + j) + sum);
      });
    }

    template <int kTerms>
    TF_FUSED_INLINE void AddTerms(const Offsets& rows, int64_t i, const Offsets& terms, int64_t k,
                                  T* sums) const {
      if (job_.inner_.stride[kA] != job_.inner_.stride[kB]) {
        return AddScaledRows<kTerms>(rows, i, terms, k, sums);
      }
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

void MultiplyByRowUpdates(const Product& product, const Tensor& c, Context& context) {
  const Arena::Scope scope(context.arena);
  WithStorageType(c.dtype, [&](auto tag) {
    RowUpdates<TF_FUSED_TYPE_OF(tag)>(product, c, context).Run(context);
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
