// The gradient of the relative bias: the dlogits, summed along their diagonals.
#pragma once

#include "cc/core/ops/attention/cpu/backward/backward_schedule.h"
#include "cc/core/ops/attention/cpu/backward/row_gradients.h"
#include "cc/core/ops/attention/cpu/logit_terms.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// The sums of the table's gradient, which all tasks add to. Each head of each batch entry has a
// copy for each span. A copy holds only as much of the table as the queries and keys can reach.
template <class T>
class TableSums {
 public:
  TableSums(const Call& call, const Problem& p, const BackwardSchedule& schedule, Context& context)
      : problem_(p),
        gradient_(call.wanted_output(kDRelativeBias)),
        spans_(schedule.spans.count()),
        size_(gradient_ ? Min(p.table_size, p.queries + p.keys - 1) : 0),
        data_(context.arena.Take<T>(p.batches * p.heads * spans_, size_)) {
    FillWithZeros(
        {AccumulatorOf(call.input(kQuery).dtype), {p.batches * p.heads * spans_, size_}, data_},
        context);
  }

  // The number of entries in a copy, or 0 if the gradient is not wanted.
  int64_t size() const { return size_; }
  // The entry of the table that a copy starts with.
  int64_t FirstEntry(int64_t batch) const {
    return Min(problem_.DistancesOf(batch).Entry(problem_.queries - 1, 0),
               problem_.table_size - size_);
  }
  T* CopyOf(int64_t batch, int64_t head, int64_t span) const {
    return data_ + ((batch * problem_.heads + head) * spans_ + span) * size_;
  }

  void Finish(Context& context) const {
    if (!gradient_) return;
    const Problem& p = problem_;
    SumInFloat64<T>(*gradient_, context, [&](double* sums) {
      for (int64_t copy = 0; copy < p.batches * p.heads * spans_; ++copy) {
        const int64_t batch = copy / spans_ / p.heads, head = copy / spans_ % p.heads;
        double* const to = sums + p.BatchOffset(p.relative_bias, batch) +
                           head * p.relative_bias.head_stride + FirstEntry(batch);
        std::transform(to, to + size_, data_ + copy * size_, to, std::plus<double>());
      }
    });
  }

 private:
  const Problem& problem_;
  const Tensor* gradient_;
  int64_t spans_, size_;
  T* data_;
};

// One step's share of the gradient. It is summed here, and added to the TableSums in the step's
// turn.
template <class T>
class TableGradient {
 public:
  TableGradient(const TableSums<T>& sums, const Rows& rows, Arena& arena)
      : sums_(sums),
        rows_(rows),
        problem_(rows.problem()),
        own_(TakeMatrix<T>(arena, problem_.group, sums.size())) {}

  bool wanted() const { return sums_.size() > 0; }

  // Starts a step, whose rows see only keys within `keys`.
  void SelectRows(Range keys) {
    entries_ = {};
    if (!wanted() || keys.size() <= 0) return;
    const Distances distances = problem_.DistancesOf(rows_.band().batch);
    entries_ = {distances.Entry(rows_[rows_.count() - 1].query, keys.begin),
                distances.Entry(rows_[0].query, keys.end - 1) + 1};
    for (int64_t member = 0; member < problem_.group; ++member)
      std::fill_n(own_.row(member), entries_.size(), 0);
  }

  [[gnu::noinline]] void Add(const Tile tile, Matrix<T> dlogits) const {
    if (!wanted()) return;
    const Distances distances = problem_.DistancesOf(rows_.band().batch);
    const int64_t size = problem_.table_size, keys = tile.keys.size();
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      const Rows::Row row = rows_[tile.rows.begin + line];
      const RelativeRow place(distances, size, row.query, tile.keys);
      const T* const from = dlogits.row(line);
      T* const table = own_.row(row.head % problem_.group) - entries_.begin;
      if (place.inside.begin > 0) table[0] += SumOf(from, place.inside.begin);
      AddRow(from + place.inside.begin, table + place.entry, place.inside.size());
      if (place.inside.end < keys)
        table[size - 1] += SumOf(from + place.inside.end, keys - place.inside.end);
    }
  }

  // Adds the step's sums to the copies of `span`. Call it in the step's turn.
  void FinishRows(int64_t span) const {
    const Band& band = rows_.band();
    for (int64_t member = 0; entries_.size() > 0 && member < problem_.group; ++member) {
      T* const copy =
          sums_.CopyOf(band.batch, band.key_heads.begin * problem_.group + member, span);
      AddRow(own_.row(member), copy + entries_.begin - sums_.FirstEntry(band.batch),
             entries_.size());
    }
  }

 private:
  TF_FUSED_INLINE static T SumOf(const T* from, int64_t size) {
    Vec<T> sum = {};
    ForEachVector<T>(
        size, [&](int64_t i, int64_t count) TF_FUSED_LAMBDA { sum += Load(from + i, count); });
    return SumOfLanes(sum);
  }
  TF_FUSED_INLINE static void AddRow(const T* from, T* to, int64_t size) {
    ForEachVector<T>(size, [=](int64_t i, int64_t count) TF_FUSED_LAMBDA {
      Store(to + i, Load(to + i, count) + Load(from + i, count), count);
    });
  }

  const TableSums<T>& sums_;
  const Rows& rows_;
  const Problem& problem_;
  Matrix<T> own_;
  // The part of the table that `own_` stands for.
  Range entries_ = {};
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
