// Scatters rows, for scaled_index_add and for the gradient of index_select_cat. It makes one pass
// over the output. If several indices name a row, one thread adds up their terms for each element,
// in the order of the index and in the compute type.
#pragma once

#include "cc/core/cpu/routes.h"
#include "cc/core/cpu/simd/streaming.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// The longest stretch of a row that is worked on at a time. Its factors and sums stay in L1.
inline constexpr int64_t kRowStretch = 2048;

inline int64_t RowSize(const Tensor& tensor) { return tensor.shape.DropFirst(1).elements(); }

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

// Calls visit(row, columns) for each row that overlaps `piece`, a range of flat offsets.
template <class Visit>
TF_FUSED_INLINE void ForEachRowIn(Range piece, int64_t row_size, const Visit& visit) {
  for (int64_t row = piece.begin / row_size; row * row_size < piece.end; ++row) {
    const int64_t start = row * row_size;
    visit(row, Range{Max(piece.begin - start, 0), Min(piece.end - start, row_size)});
  }
}

// The values of alpha * scaling along a row. A short scaling is repeated, so that it too fills
// whole vectors. `distinct` is the length of the scaling, and `period` that of the repeated array.
template <class S>
class Factors {
 public:
  using T = ComputeType<S>;

  // Without `alpha` and `scaling`, every factor is 1.
  Factors(const Tensor* alpha, const Tensor* scaling, Context& context)
      : scaling_(scaling && scaling->shape[0] > 0 ? scaling : nullptr),
        distinct_(scaling_ ? scaling_->shape[0] : 1),
        period_(distinct_ * Max(1, kRowStretch / distinct_)),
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

  // `base` may be the output's own buffer. A null `base` stands for zeros.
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

  // Links the source rows of each output row into a list, in ascending order. The list starts at
  // first_[row] and goes on through next_.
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
      size = Min(Min(columns.end - column, factors_.period() - phase), kRowStretch);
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
    Report(Route::kRepeatedRows);
    alignas(kCacheLine) T sums[kRowStretch];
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

}  // namespace tf_fused::cpu::TF_FUSED_ISA
