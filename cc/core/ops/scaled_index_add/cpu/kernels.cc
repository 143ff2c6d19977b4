// scaled_index_add and index_select_cat. Every direction is one pass over its output, so a row
// that several indices name is summed by its one owner, in index order and in the compute type.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/index_select_cat/index_select_cat.h"
#include "cc/core/ops/scaled_index_add/scaled_index_add.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// The longest stretch of a row that is worked on at a time. Its factors and sums stay in L1.
constexpr int64_t kStretch = 2048;

int64_t RowSize(const Tensor& tensor) { return tensor.shape.DropFirst(1).elements(); }

template <class Name>
Status CheckIndex(Name name, const Tensor& index, int64_t rows, Context& context) {
  Status status;
  context.Once([&] {
    for (int64_t i = 0; i < index.shape[0] && status.ok(); ++i) {
      const int64_t row = index.IntegerAt(i);
      if (row < 0 || row >= rows) {
        status = Status::Invalid(name, "[", i, "] = ", row, " is not in [0, ", rows, ")");
      }
    }
  });
  return status;
}

// Calls visit(row, columns) for the parts of the flat `piece` that lie in each row.
template <class Visit>
TF_FUSED_INLINE void ForEachRowIn(Range piece, int64_t row_size, const Visit& visit) {
  for (int64_t row = piece.begin / row_size; row * row_size < piece.end; ++row) {
    const int64_t start = row * row_size;
    visit(row, Range{Max(piece.begin - start, 0), Min(piece.end - start, row_size)});
  }
}

// alpha * scaling along a row. Short scalings are repeated, so that they too fill whole vectors.
template <class S>
class Factors {
 public:
  using T = ComputeType<S>;

  // Without `alpha` and `scaling`, every factor is 1.
  Factors(const Tensor* alpha, const Tensor* scaling, Context& context)
      : scaling_(scaling && scaling->shape[0] > 0 ? scaling : nullptr),
        distinct_(scaling_ ? scaling_->shape[0] : 1),
        period_(distinct_ * Max(1, kStretch / distinct_)),
        values_(context.arena.Take<T>(period_)) {
    context.Once([&] {
      if (alpha) {
        WithStorageType(alpha->dtype, [&](auto tag) {
          alpha_ = LoadScalar<T>(alpha->as<TF_FUSED_TYPE_OF(tag)>());
        });
      }
      WriteRow(values_, distinct_, false, [&](int64_t i, int64_t count) {
        return scaling_ ? Load(scaling_->as<S>() + i, count) * alpha_ : Splat(alpha_);
      });
      for (int64_t filled = distinct_; filled < period_; filled *= 2) {
        CopyBytes(values_ + filled, values_, Min(filled, period_ - filled) * sizeof(T), false);
      }
    });
  }

  T alpha() const { return alpha_; }
  int64_t distinct() const { return distinct_; }
  int64_t period() const { return period_; }
  const T* values() const { return values_; }

 private:
  const Tensor* scaling_;
  int64_t distinct_;
  int64_t period_;
  T* values_;
  T alpha_ = 1;
};

// output = base + the rows of source, times their factors, scattered by index.
template <class S>
class Scatter {
 public:
  using T = ComputeType<S>;

  // A null `base` stands for zeros. It may be the output's own buffer.
  Scatter(const S* base, const Tensor& index, const S* source, const Factors<S>& factors,
          const Tensor& output)
      : base_(base),
        index_(index),
        source_(source),
        factors_(factors),
        output_(output),
        row_size_(RowSize(output)),
        stream_(WorthStreaming(output) && base != output.data) {}

  void Run(Context& context) {
    const Partition pieces = {output_.shape.elements(), kElementsPerTask};
    if (pieces.total == 0) return;
    const Arena::Scope scope(context.arena);
    first_ = context.arena.Take<int64_t>(output_.shape[0]);
    next_ = context.arena.Take<int64_t>(index_.shape[0]);
    context.Once([&] { LinkSources(); });
    const int64_t moved = Max(pieces.total, SaturatingMul(index_.shape[0], row_size_));
    context.ParallelFor(
        pieces.count(), WorkersToWrite(context, moved, output_.dtype), [&](int64_t task) {
          ForEachRowIn(pieces[task], row_size_,
                       [&](int64_t row, Range columns) { WriteColumns(row, columns); });
          FinishStreaming();
        });
  }

 private:
  static constexpr int64_t kNone = -1;

  // Gives each output row the list of its source rows, in ascending order.
  void LinkSources() {
    std::fill_n(first_, output_.shape[0], kNone);
    for (int64_t i = index_.shape[0] - 1; i >= 0; --i) {
      next_[i] = std::exchange(first_[index_.IntegerAt(i)], i);
    }
  }

  void WriteColumns(int64_t row, Range columns) const {
    const int64_t start = row * row_size_;
    S* output = output_.as<S>() + start;
    if (first_[row] == kNone) {
      if (base_ == output_.data) return;
      CopyBytes(output + columns.begin, base_ ? base_ + start + columns.begin : nullptr,
                columns.size() * sizeof(S), stream_);
      return;
    }
    for (int64_t column = columns.begin, size; column < columns.end; column += size) {
      const int64_t phase = column < factors_.period() ? column : column % factors_.period();
      size = Min(Min(columns.end - column, factors_.period() - phase), kStretch);
      AddSources(first_[row], column, factors_.values() + phase,
                 base_ ? base_ + start + column : nullptr, output + column, size);
    }
  }

  void AddSources(int64_t entry, int64_t column, const T* factors, const S* base, S* output,
                  int64_t size) const {
    const auto add = [&](auto* to, bool stream, const auto* from) TF_FUSED_LAMBDA {
      const S* source = source_ + entry * row_size_ + column;
      WriteRow(to, size, stream, [=](int64_t i, int64_t count) TF_FUSED_LAMBDA {
        return Fma(Load(factors + i, count), Load(source + i, count),
                   from ? Load(from + i, count) : Vec<T>{});
      });
      entry = next_[entry];
    };
    if (next_[entry] == kNone) return add(output, stream_, base);
    alignas(kCacheLine) T sums[kStretch];
    add(sums, false, base);
    while (next_[entry] != kNone) add(sums, false, +sums);
    add(output, stream_, +sums);
  }

  const S* base_;
  const Tensor& index_;
  const S* source_;
  const Factors<S>& factors_;
  const Tensor& output_;
  int64_t row_size_;
  bool stream_;
  int64_t* first_ = nullptr;
  int64_t* next_ = nullptr;
};

// dsource[i] = factors * upstream[index[i]] and dscaling = alpha * sum(upstream[index] * source).
// Rows are cut into lines of one period of the factors. A task takes a stretch of many lines.
template <class S>
void GatherScaled(const Call& call, Context& context) {
  using namespace scaled_index_add;
  using T = ComputeType<S>;
  const Tensor& index = call.input(kIndex);
  const Tensor* dsource = call.wanted_output(kDSource);
  const Tensor* dscaling = call.wanted_output(kDScaling);
  if (!dsource && !dscaling) return;
  const Factors<S> factors(&call.input(kAlpha), call.optional_input(kScaling), context);
  const int64_t row_size = RowSize(call.input(kSource));
  const int64_t period = factors.period();
  const Partition lines = {row_size, period};
  const Partition stretches = Partition::AtMost(period, 4 * kStretch, kCacheLine);
  constexpr int64_t kTasks = 64;
  const int64_t elements = call.input(kSource).shape.elements();
  const Partition chunks =
      Partition::Into(index.shape[0] * lines.count(),
                      Min(kTasks / stretches.count(), CeilDiv(elements, 8 * kStretch)));
  T* const sums = context.arena.Take<T>(dscaling ? chunks.count() : 0, period);
  const bool stream = dsource && WorthStreaming(*dsource);
  const int workers = WorkersToWrite(context, elements, call.input(kSource).dtype);

  context.ParallelFor(chunks.count() * stretches.count(), workers, [&](int64_t task) {
    const int64_t chunk = task / stretches.count();
    const Range stretch = stretches[task % stretches.count()];
    const T* factor = factors.values() + stretch.begin;
    T* sum = dscaling ? sums + chunk * period + stretch.begin : nullptr;
    if (sum) CopyBytes(sum, nullptr, stretch.size() * sizeof(T), false);
    for (int64_t line = chunks[chunk].begin; line < chunks[chunk].end; ++line) {
      const int64_t entry = line / lines.count();
      const Range columns = lines[line % lines.count()];
      const int64_t size = Min(stretch.end, columns.size()) - stretch.begin;
      const int64_t column = columns.begin + stretch.begin;
      const S* upstream =
          call.input(kUpstream).as<S>() + index.IntegerAt(entry) * row_size + column;
      const S* source = call.input(kSource).as<S>() + entry * row_size + column;
      const auto step = [=](int64_t i, int64_t count) TF_FUSED_LAMBDA {
        const Vec<T> gradient = Load(upstream + i, count);
        if (sum)
          Store(sum + i, Fma(gradient, Load(source + i, count), Load(sum + i, count)), count);
        return gradient * Load(factor + i, count);
      };
      if (dsource) {
        WriteRow(dsource->as<S>() + entry * row_size + column, size, stream, step);
      } else {
        for (int64_t i = 0; i < size; i += kLanes<T>) step(i, size - i);
      }
    }
    if (sum) {
      WriteRow(sum, stretch.size(), false,
               [&](int64_t i, int64_t count) { return Load(sum + i, count) * factors.alpha(); });
    }
    FinishStreaming();
  });
  if (!dscaling) return;
  // Chunks first and repeats after them: one long chain of additions would lose accuracy.
  const Tensor total = {AccumulatorOf(dscaling->dtype), {period}, sums};
  const bool repeats = chunks.count() > 0 && period > factors.distinct();
  if (repeats) SumCopies(sums, chunks.count(), period, total, context);
  SumCopies(sums, repeats ? period / factors.distinct() : chunks.count(), factors.distinct(),
            *dscaling, context);
}

Status CheckIndices(const Call& call, Span<Tensor> sources, Context& context) {
  for (int i = 0; i < sources.size(); ++i) {
    TF_FUSED_TRY(CheckIndex(Entry{"indices", i}, call.inputs[index_select_cat::kIndices][i],
                            sources[i].shape[0], context));
  }
  return {};
}

}  // namespace

Status RunScaledIndexAdd(const Call& call, Context& context) {
  using namespace scaled_index_add;
  const Tensor& input = call.input(kInput);
  TF_FUSED_TRY(CheckIndex("index", call.input(kIndex), input.shape[0], context));
  WithStorageType(input.dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const Factors<S> factors(&call.input(kAlpha), call.optional_input(kScaling), context);
    Scatter<S>(input.as<S>(), call.input(kIndex), call.input(kSource).as<S>(), factors,
               call.output(kOutput))
        .Run(context);
  });
  return {};
}

Status RunScaledIndexAddGrad(const Call& call, Context& context) {
  using namespace scaled_index_add;
  const Tensor& upstream = call.input(kUpstream);
  TF_FUSED_TRY(CheckIndex("index", call.input(kIndex), upstream.shape[0], context));
  WithStorageType(upstream.dtype,
                  [&](auto tag) { GatherScaled<TF_FUSED_TYPE_OF(tag)>(call, context); });
  return {};
}

Status RunIndexSelectCat(const Call& call, Context& context) {
  using namespace index_select_cat;
  const Span<Tensor> sources = call.inputs[kSources];
  TF_FUSED_TRY(CheckIndices(call, sources, context));
  const Tensor& output = call.output(kOutput);
  const DType dtype = output.dtype;
  const bool stream = WorthStreaming(output);
  const Partition pieces = {output.shape[0], kElementsPerTask};
  context.ParallelFor(
      pieces.count(), WorkersToWrite(context, pieces.total, dtype), [&](int64_t task) {
        int64_t start = 0;
        for (int i = 0; i < sources.size() && start < pieces[task].end; ++i) {
          const Tensor& index = call.inputs[kIndices][i];
          const int64_t row_size = RowSize(sources[i]);
          const int64_t selected = index.shape[0] * row_size;
          const Range own = {Max(pieces[task].begin - start, 0),
                             Min(pieces[task].end - start, selected)};
          const auto copy = [&](int64_t entry, Range columns) {
            const int64_t from = index.IntegerAt(entry) * row_size + columns.begin;
            CopyBytes(ElementAt(output.data, dtype, start + entry * row_size + columns.begin),
                      ElementAt(sources[i].data, dtype, from), columns.size() * SizeOf(dtype),
                      stream);
          };
          if (own.size() > 0) ForEachRowIn(own, row_size, copy);
          start += selected;
        }
        FinishStreaming();
      });
  return {};
}

Status RunIndexSelectCatGrad(const Call& call, Context& context) {
  using namespace index_select_cat;
  const Span<Tensor> gradients = call.outputs[kDSources];
  TF_FUSED_TRY(CheckIndices(call, gradients, context));
  WithStorageType(call.input(kUpstream).dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const Factors<S> ones(nullptr, nullptr, context);
    const S* upstream = call.input(kUpstream).as<S>();
    for (int i = 0; i < gradients.size(); ++i) {
      const Tensor& index = call.inputs[kIndices][i];
      if (gradients[i].wanted)
        Scatter<S>(nullptr, index, upstream, ones, gradients[i]).Run(context);
      if (upstream) upstream += index.shape[0] * RowSize(gradients[i]);
    }
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
