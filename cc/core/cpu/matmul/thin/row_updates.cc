// The row-update route, in which vectors run along the result. A row is a contiguous run of the
// result, and is computed in one of four ways:
//
//   products              row = a's row * b's row, where a row may be one element repeated
//   transposed products   the same, from tiles into which the operands are first transposed
//   scaled rows           row = sum over k of (a number of one operand) * (a row of the other)
//   products of rows      row = sum over k of a's row * b's row
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/thin/unpacked.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// How a product is computed and cut into tasks. A task owns one stretch (see unpacked.h) of some
// rows, and one piece of their sum.
template <class T>
struct Plan {
  Plan(const Product& product, DType dtype, Arena& arena)
      : product(product),
        dtype(dtype),
        rows(ResultLoops(product.loops, &along)),
        depth(product.loops.depth.extent()),
        way(ChooseWay()),
        stream(WorthStreaming(product.loops.Reach(kC) * SizeOf(dtype))),
        stretches(Stretches(along)),
        together(RowsTogether()),
        row_tasks{rows.extent(), RoundUp(Max(1, kTaskSize / stretches.step / depth),
                                         transposes() ? kGroup : together)},
        split(product, dtype, depth, row_tasks.count() * stretches.count(), arena) {
    if (transposes()) rows.Order(along.stride[kA] > 1 ? kA : kB, kB);
  }

  Route ChooseWay() const {
    if (NeedsTransposing(along)) return Route::kTransposedRowProducts;
    if (depth == 1) return Route::kRowProducts;
    return along.stride[kA] != along.stride[kB] ? Route::kScaledRowSums : Route::kRowProductSums;
  }
  bool transposes() const { return way == Route::kTransposedRowProducts; }

  // How many rows are summed together. It is more than one if neighbouring rows read the same data
  // of the large operand, or lie closer together in it than the terms of a sum do.
  int64_t RowsTogether() const {
    const Operand large = along.stride[kB] == 1 ? kB : kA;
    const bool close = rows.InnerStride(large) < product.loops.depth.InnerStride(large);
    if (rows.empty() || !close || depth == 1) return 1;
    return Min(rows.back().size, Clamp(2 * kStretch / stretches.step, 3, kGroup));
  }

  const Product& product;
  DType dtype;
  Axis along;  // The loop within a row.
  Axes rows;
  int64_t depth;
  Route way;
  bool stream;
  Partition stretches;
  int64_t together;
  Partition row_tasks;
  SplitSum<T> split;
};

// One thread's buffers, and the code that runs a task in them.
template <class S>
class Worker {
 public:
  using T = ComputeType<S>;

  Worker(const Plan<T>& plan, Arena& arena)
      : plan_(plan),
        sums_(TakeMatrix<T>(arena, plan.together, plan.stretches.step)),
        tiles_(arena, plan.transposes()) {}

  void Run(int64_t task) {
    columns_ = plan_.stretches[task % plan_.stretches.count()];
    task /= plan_.stretches.count();
    const Range own = plan_.row_tasks[task % plan_.row_tasks.count()];
    const int64_t piece = task / plan_.row_tasks.count();
    const int64_t group = kGroup / plan_.together * plan_.together;
    for (int64_t first = own.begin; first < own.end; first += group) {
      const Range rows = {first, Min(first + group, own.end)};
      if (plan_.way == Route::kRowProducts) {
        WriteProducts(rows);
      } else if (plan_.transposes()) {
        WriteTransposedProducts(rows);
      } else {
        WriteSums(rows, piece);
      }
    }
    FinishStreaming();
  }

 private:
  // How many terms are added between one load and one store of a sum.
  static constexpr int kUnrolled = 4;

  // Where one term of one row starts in a and in b.
  struct Term {
    int64_t at[2];
  };

  void WriteProducts(Range rows) const {
    const Offsets offsets(plan_.rows, rows);
    for (int64_t i = 0; i < rows.size(); ++i) {
      Stretch<S> a, b;
      Aim(a, kA, offsets.of[kA][i]);
      Aim(b, kB, offsets.of[kB][i]);
      WriteProduct(offsets.of[kC][i], a, b);
    }
  }

  void WriteTransposedProducts(Range rows) {
    const Offsets offsets(plan_.rows, rows);
    tiles_.Fill(plan_.product.a, plan_.product.b, plan_.dtype, plan_.rows, rows, plan_.along,
                columns_);
    for (int64_t i = 0; i < rows.size(); ++i) {
      Stretch<T> a, b;
      tiles_.Aim(i, a, b);
      WriteProduct(offsets.of[kC][i], a, b);
    }
  }

  template <class Row>
  TF_FUSED_INLINE void WriteProduct(int64_t offset, const Row& a, const Row& b) const {
    const auto product = [&](int64_t j, int64_t n)
                             TF_FUSED_LAMBDA { return a.At(j, n) * b.At(j, n); };
    if (!plan_.product.has_epilogue()) return WritePlainly(offset, product);
    WriteRow(sums_.data, columns_.size(), false, product);
    WriteRun(sums_.data, plan_.product, plan_.dtype, offset + columns_.begin, columns_.size());
  }

  template <class Produce>
  TF_FUSED_INLINE void WritePlainly(int64_t offset, const Produce& produce) const {
    WriteRow(static_cast<S*>(plan_.product.c) + offset + columns_.begin, columns_.size(),
             plan_.stream, produce);
  }

  void WriteSums(Range rows, int64_t piece) const {
    const Offsets offsets(plan_.rows, rows);
    for (int64_t first = 0; first < rows.size(); first += plan_.together) {
      const Range together = {first, Min(first + plan_.together, rows.size())};
      Sum(offsets, together, plan_.split.pieces[piece]);
      for (int64_t i = together.begin; i < together.end; ++i) {
        T* const sums = sums_.row(i - first);
        const int64_t offset = offsets.of[kC][i], start = offset + columns_.begin;
        if (T* const copy = plan_.split.CopyFor(piece)) {
          std::copy_n(sums, columns_.size(), copy + start);
        } else if (plan_.product.has_epilogue()) {
          WriteRun(sums, plan_.product, plan_.dtype, start, columns_.size());
        } else {
          WritePlainly(offset, [&](int64_t j, int64_t n) { return Load(sums + j, n); });
        }
      }
    }
  }

  void Sum(const Offsets& offsets, Range rows, Range depth) const {
    Zero(sums_, rows.size());
    for (int64_t first = depth.begin; first < depth.end; first += kGroup) {
      const int64_t count = Min(kGroup, depth.end - first);
      const Offsets terms(plan_.product.loops.depth, {first, first + count});
      int64_t k = 0;
      for (; k + kUnrolled <= count; k += kUnrolled) AddTerms<kUnrolled>(offsets, rows, terms, k);
      for (; k < count; ++k) AddTerms<1>(offsets, rows, terms, k);
    }
  }

  // Adds kCount terms, from term k on, to each of the rows.
  template <int kCount>
  TF_FUSED_INLINE void AddTerms(const Offsets& offsets, Range rows, const Offsets& all_terms,
                                int64_t k) const {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      Term terms[kCount];
      TF_FUSED_UNROLL
      for (int t = 0; t < kCount; ++t) {
        terms[t] = {{offsets.of[kA][i] + all_terms.of[kA][k + t],
                     offsets.of[kB][i] + all_terms.of[kB][k + t]}};
      }
      T* sums = sums_.row(i - rows.begin);
      plan_.way == Route::kScaledRowSums ? AddScaledRows(terms, sums) : AddRowProducts(terms, sums);
    }
  }

  template <int kCount>
  TF_FUSED_INLINE void AddScaledRows(const Term (&terms)[kCount], T* sums) const {
    const Operand of_rows = plan_.along.stride[kA] == 1 ? kA : kB;
    const Operand of_factors = of_rows == kA ? kB : kA;
    const S* rows[kCount];
    Vec<T> factors[kCount];
    TF_FUSED_UNROLL
    for (int t = 0; t < kCount; ++t) {
      rows[t] = Data(of_rows) + terms[t].at[of_rows] + columns_.begin;
      factors[t] = Splat(LoadScalar<T>(Data(of_factors) + terms[t].at[of_factors]));
    }
    const int64_t ahead = kCount * TermStride(of_rows);
    AddToRow<kCount>(sums, [&](int t, int64_t j, int64_t n, Vec<T> sum) TF_FUSED_LAMBDA {
      __builtin_prefetch(rows[t] + j + ahead, 0, 2);
      return Fma(factors[t], Load(rows[t] + j, n), sum);
    });
  }

  template <int kCount>
  TF_FUSED_INLINE void AddRowProducts(const Term (&terms)[kCount], T* sums) const {
    Stretch<S> a[kCount], b[kCount];
    TF_FUSED_UNROLL
    for (int t = 0; t < kCount; ++t) {
      Aim(a[t], kA, terms[t].at[kA]);
      Aim(b[t], kB, terms[t].at[kB]);
    }
    const int64_t a_ahead = kCount * TermStride(kA), b_ahead = kCount * TermStride(kB);
    AddToRow<kCount>(sums, [&](int t, int64_t j, int64_t n, Vec<T> sum) TF_FUSED_LAMBDA {
      a[t].Prefetch(j + a_ahead);
      b[t].Prefetch(j + b_ahead);
      return Fma(a[t].At(j, n), b[t].At(j, n), sum);
    });
  }

  // Adds kCount terms to a row of sums. add(t, column, lanes, sum) must return `sum` plus term t.
  template <int kCount, class Add>
  TF_FUSED_INLINE void AddToRow(T* sums, const Add& add) const {
    ForEachVector<T>(columns_.size(), [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
      Vec<T> sum = {};
      TF_FUSED_UNROLL
      for (int t = 0; t < kCount; ++t) sum = add(t, j, n, sum);
      Store(sums + j, Load(sums + j) + sum);
    });
  }

  const S* Data(Operand operand) const {
    return static_cast<const S*>(operand == kA ? plan_.product.a : plan_.product.b);
  }
  int64_t TermStride(Operand operand) const {
    return plan_.product.loops.depth.InnerStride(operand);
  }
  TF_FUSED_INLINE void Aim(Stretch<S>& stretch, Operand operand, int64_t offset) const {
    const int64_t stride = plan_.along.stride[operand];
    stretch.Aim(Data(operand) + offset + columns_.begin * stride, stride == 0);
  }

  const Plan<T>& plan_;
  const Matrix<T> sums_;
  Tiles<T> tiles_;
  Range columns_ = {};
};

}  // namespace

void MultiplyByRowUpdates(const Product& product, DType dtype, Context& context) {
  const Arena::Scope scope(context.arena);
  WithTypeOfCall(dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const Plan<ComputeType<S>> plan(product, dtype, context.arena);
    Report(plan.way);
    context.ParallelForWithScratch(
        plan.stretches.count() * plan.row_tasks.count() * plan.split.pieces.count(),
        WorkersToWrite(context, WorkOf(product.loops), dtype),
        [&](Arena& arena) { return Worker<S>(plan, arena); });
    plan.split.Finish(context);
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
