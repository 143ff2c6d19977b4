// Attention's forward pass, as a running softmax over blocks of keys. Each thread holds only one
// tile of logits at a time. ../rows.h defines the terms that are used here.
#include <atomic>
#include <cmath>

#include "cc/core/cpu/kernels.h"
#include "cc/core/ops/attention/cpu/decoding_products.h"
#include "cc/core/ops/attention/cpu/forward/key_lanes.h"
#include "cc/core/ops/attention/cpu/forward/packed_products.h"
#include "cc/core/ops/attention/cpu/forward/query_lanes.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace attending {
namespace {

// Where the tasks write. With one span (see ../forward_schedule.h) these are the op's outputs. With
// several, each span has a copy of the outputs in the accumulator type.
struct Results {
  DType dtype;
  void* output;
  void* statistics;
  int64_t tokens;  // In one copy.
};

// Tracks whether a second pass is needed. The first pass skips hidden and faint keys, and the
// second computes the exact rows (see ../exact_rows.h) again with them. It has to be a separate
// pass, because a row is known to be exact only once all its spans are merged.
struct Passes {
  template <class T>
  void Note(const Problem& problem, int64_t token, Statistics<T> row) {
    if (NeedsEveryKey(problem, token, row) && !needs_second.load(std::memory_order_relaxed))
      needs_second.store(true, std::memory_order_relaxed);
  }

  bool is_second = false;
  std::atomic<bool> needs_second = false;
};

// One thread's buffers, and the code that runs a task in them. Layout is KeyLanes or QueryLanes.
template <class Layout>
class Worker {
 public:
  using T = typename Layout::T;

  Worker(const Call& call, const Problem& problem, const ForwardSchedule& schedule,
         const Segments& segments, const Results& results, Passes& passes, Arena& arena)
      : call_(call),
        problem_(problem),
        schedule_(schedule),
        results_(results),
        passes_(passes),
        rows_(problem, schedule.max_rows(), arena),
        visible_(rows_, segments, Faint::kSkipped, schedule.blocks.step, arena),
        exact_(rows_, visible_, segments, schedule.strip(), schedule.blocks.step, arena),
        terms_(rows_, Terms::kOwn, schedule.strip(), schedule.blocks.step, arena),
        dropout_(rows_, arena),
        layout_(call, schedule, {rows_, visible_, exact_, terms_, dropout_, softmax_, lookahead_},
                arena),
        softmax_(schedule.max_rows(), layout_.sum_columns(), arena),
        lookahead_(problem),
        non_finite_(TakeMatrix<T>(arena, schedule.max_rows(), problem.value_size)),
        unfinished_(arena.Take<bool>(schedule.max_rows())),
        redone_(arena.Take<bool>(problem.may_be_exact() ? schedule.max_rows() : 0)) {}

  void Run(int64_t index) {
    task_ = schedule_[index];
    for (band_ = task_.bands.begin; band_ < task_.bands.end; ++band_) {
      rows_.Select(schedule_.BandOf(task_, band_));
      Range reach = visible_.SelectRows();
      if (passes_.is_second && !SelectRowsToRedo(reach)) continue;
      blocks_ = BlocksIn(schedule_.blocks, Overlap(reach, schedule_.spans[task_.span]));
      terms_.SelectRows();
      dropout_.SelectRows();
      layout_.SelectRows(schedule_.StartsRun(task_, band_));
      Attend(0);
      if (!(passes_.is_second ? WriteRedoneRows() : WriteBand())) AttendWithCare();
      if (problem_.may_be_exact() && !passes_.is_second && schedule_.spans.count() == 1) {
        for (int64_t row = 0; row < rows_.count(); ++row)
          passes_.Note(problem_, rows_[row].token, softmax_.StatisticsOf(row));
      }
    }
  }

 private:
  // Selects the band's rows for the second pass, and returns whether there are any. A row that
  // turns out to see no key is still written, because the merge of the spans reads it.
  bool SelectRowsToRedo(Range& reach) {
    const auto* statistics = call_.output(kStatistics).template as<Statistics<T>>();
    bool any = false;
    for (int64_t row = 0; row < rows_.count(); ++row) {
      any |= redone_[row] = NeedsEveryKey(problem_, rows_[row].token, statistics[rows_[row].token]);
    }
    if (!any) return false;
    reach = exact_.SelectRows(statistics, schedule_.blocks);
    exact_.HideOtherRows();
    return true;
  }

  bool WriteRedoneRows() const {
    bool finite = true;
    for (int64_t row = 0; row < rows_.count(); ++row) {
      if (redone_[row]) finite &= WriteRow(row, 1);
    }
    return finite;
  }

  // Runs the band through its blocks of keys. If `finite_factor` is not 0, the sums get that factor
  // times the values' finite part, and the values' infinities and NaNs go to `non_finite_`.
  void Attend(T finite_factor) {
    softmax_.Reset(rows_.count());
    layout_.Reset();
    if (task_.span == 0) softmax_.StartFromSinks(rows_);
    for (int64_t block = blocks_.begin; block < blocks_.end; ++block) {
      const Range keys = exact_.SelectBlock(schedule_.blocks[block]);
      if (keys.size() == 0) continue;
      terms_.SelectKeys(keys);
      layout_.SelectKeys(keys, finite_factor);
      LookAheadFrom(block, keys);
      const Partition strips = {rows_.count(), schedule_.strip()};
      for (int64_t strip = 0; strip * strips.step < strips.total; ++strip) {
        exact_.ForEachTile(strips[strip], [&](const Tile& tile, const TileWork<T>& work) {
          layout_.AttendTo(tile, work);
          if (finite_factor && work.needs_values) AddNonFiniteValues(tile, *work.of_values);
        });
      }
    }
    layout_.Finish();
  }

  // Computes the rows whose sums were not finite again. Their sums may have overflowed before the
  // division by the total, or have met a NaN in the value of a key that they do not see.
  [[gnu::noinline]] void AttendWithCare() {
    layout_.Settle();
    const Matrix<T> sums = softmax_.sums();
    for (int64_t row = 0; row < rows_.count(); ++row) {
      unfinished_[row] = (!passes_.is_second || redone_[row]) &&
                         softmax_.StatisticsOf(row).total > 0 && !HasFiniteSums(row);
    }
    // The first try sets the non-finite values aside. The second also scales the values down
    // against overflow, which flushes tiny ones, and so is only for the rows that need it.
    const T shrunk = std::ldexp(T{1}, -std::ilogb(static_cast<double>(problem_.keys)) - 2);
    for (const T factor : {T{1}, shrunk}) {
      if (std::count(unfinished_, unfinished_ + rows_.count(), true) == 0) return;
      Report(Route::kCarefulValues);
      Zero(non_finite_, rows_.count());
      Attend(factor);
      layout_.Settle();
      for (int64_t row = 0; row < rows_.count(); ++row) {
        if (!unfinished_[row] || (factor == 1 && !HasFiniteSums(row))) continue;
        for (int64_t i = 0; i < problem_.value_size; i += kLanes<T>) {
          Store(sums.row(row) + i, Load(sums.row(row) + i) + Load(non_finite_.row(row) + i));
        }
        WriteRow(row, 1 / factor);
        unfinished_[row] = false;
      }
    }
  }

  bool HasFiniteSums(int64_t row) const {
    return IsFinite<PlainMath<T>>(softmax_.sums().From(row), 1, problem_.value_size);
  }

  // Adds the infinities and NaNs of a tile's values to `non_finite_`, for the rows that see them.
  [[gnu::noinline]] void AddNonFiniteValues(const Tile& tile, const VisibleKeys<T>& visible) const {
    const Tensor& value = call_.input(kValue);
    const int64_t size = problem_.value_size;
    WithOperandType<PlainMath<T>>(value.dtype, [&](auto tag) {
      for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
        const int64_t head = rows_[row].head / problem_.group - rows_.band().key_heads.begin;
        T* const sums = non_finite_.row(row);
        for (int64_t key = tile.keys.begin; key < tile.keys.end && unfinished_[row]; ++key) {
          if (!(visible.BitsFrom(row, key) & 1)) continue;
          const auto* from = value.as<TF_FUSED_TYPE_OF(tag)>() +
                             (rows_.band().KeyToken(problem_, key) + head) * size;
          ForEachVector<T>(size, [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
            Store(sums + i, Load(sums + i) + NonFinitePart(Load(from + i, count)));
          });
        }
      }
    });
  }

  // WriteBand and WriteRow write results, and return whether all their sums were finite.
  bool WriteBand() const {
    WriteStatistics({0, rows_.count()});
    return layout_.Write(dropout_.factor(), output(), results_.dtype);
  }
  // The sums must be in the softmax's state, where the layout's Settle leaves them.
  bool WriteRow(int64_t row, T factor) const {
    WriteStatistics({row, row + 1});
    return softmax_.Write(rows_, {row, row + 1}, factor * dropout_.factor(), output(),
                          results_.dtype);
  }

  void* output() const {
    return ElementAt(results_.output, results_.dtype,
                     task_.span * results_.tokens * problem_.value_size);
  }
  void WriteStatistics(Range rows) const {
    auto* const to =
        static_cast<Statistics<T>*>(results_.statistics) + task_.span * results_.tokens;
    for (int64_t row = rows.begin; row < rows.end; ++row)
      to[rows_[row].token] = softmax_.StatisticsOf(row);
  }

  // Prefetches the next block. During the last block, it prefetches this band's output and the
  // first data of the next band.
  void LookAheadFrom(int64_t block, Range keys) {
    lookahead_.Clear();
    const auto add_block = [&](const Band& band, int64_t index) {
      for (int input : {kKey, kValue})
        lookahead_.AddKeys(&call_.input(input), band, schedule_.blocks[index]);
    };
    if (block + 1 < blocks_.end) {
      add_block(rows_.band(), block + 1);
    } else {
      if (band_ + 1 < task_.bands.end) {
        add_block(schedule_.BandOf(task_, band_ + 1), blocks_.begin);
        lookahead_.AddRows(&call_.input(kQuery), schedule_.BandOf(task_, band_ + 1));
      }
      lookahead_.AddRows(&call_.output(kOutput), rows_.band());
    }
    lookahead_.SpreadOver(rows_.count() * keys.size() * (problem_.key_size + problem_.value_size) /
                          (kLanes<T> * (Layout::kPrecision == Precision::kHalf ? 2 : 1)));
  }

  const Call& call_;
  const Problem& problem_;
  const ForwardSchedule& schedule_;
  const Results& results_;
  Passes& passes_;
  Rows rows_;
  VisibleKeys<T> visible_;
  ExactRows<T> exact_;
  LogitTerms<T> terms_;
  DroppedWeights<T> dropout_;
  Layout layout_;
  RunningSoftmax<T, Layout::kPrecision> softmax_;
  Lookahead lookahead_;
  // For AttendWithCare: the sums of the infinities and NaNs that each row sees, and which rows are
  // still to be written.
  Matrix<T> non_finite_;
  bool* unfinished_;
  // The rows that the second pass writes.
  bool* redone_;

  ForwardSchedule::Task task_ = {};
  int64_t band_ = 0;
  Range blocks_ = {};
};

// Merges the spans' results into the op's outputs. Each span's output is a weighted mean of its
// values, so the whole output is the mean of those, weighted by the spans' totals.
template <class T>
void MergeSpans(const Results& parts, int64_t spans, const Call& call, const Problem& problem,
                Passes& passes, Context& context) {
  Report(Route::kSplitKeys);
  const Tensor& output = call.output(kOutput);
  const int64_t size = output.shape.dim(-1);
  const Partition tasks = {parts.tokens, CeilDiv(kElementsPerTask / 16, spans * (size + 1))};
  const int workers = WorkersToWrite(context, spans * parts.tokens * size, parts.dtype);
  context.ParallelFor(tasks.count(), workers, [&](int64_t task) {
    for (int64_t token = tasks[task].begin; token < tasks[task].end; ++token) {
      Statistics<T>* shares = static_cast<Statistics<T>*>(parts.statistics) + token;
      Statistics<T>& whole = call.output(kStatistics).as<Statistics<T>>()[token];
      if (passes.is_second && !NeedsEveryKey(problem, token, whole)) continue;
      whole = MergeStates(shares, spans, parts.tokens);
      if (problem.may_be_exact()) passes.Note(problem, token, whole);
      for (int64_t i = 0; i < size; i += kLanes<T>) {
        const T* means = static_cast<const T*>(parts.output) + token * size + i;
        Vec<T> sum = {};
        for (int64_t at = 0; at < spans * parts.tokens; at += parts.tokens) {
          sum = Fma(Splat(shares[at].total), Load(means + at * size, size - i), sum);
        }
        WithOperandType<PlainMath<T>>(output.dtype, [&](auto tag) {
          Store(output.as<TF_FUSED_TYPE_OF(tag)>() + token * size + i, sum, size - i);
        });
      }
    }
  });
}

template <class Products>
void RunWith(const Call& call, const Problem& problem, Context& context) {
  using T = typename Products::T;
  const int workers = context.WorkersFor(ForwardCycles(problem));
  const ForwardSchedule schedule(problem, Lanes::kKeys, sizeof(T), workers);
  const Segments segments(problem, context);
  const int64_t spans = schedule.spans.count(), tokens = problem.tokens();
  const Tensor& output = call.output(kOutput);
  const Results results =
      spans == 1 ? Results{output.dtype, output.data, call.output(kStatistics).data, tokens}
                 : Results{AccumulatorOf(output.dtype),
                           context.arena.Take<T>(spans * tokens, problem.value_size),
                           context.arena.Take<Statistics<T>>(spans, tokens), tokens};
  Passes passes;
  const auto run = [&](auto layout, const ForwardSchedule& tasks) {
    context.ParallelForWithScratch(tasks.count(), workers, [&](Arena& arena) {
      return Worker<TF_FUSED_TYPE_OF(layout)>(call, problem, tasks, segments, results, passes,
                                              arena);
    });
    if (spans > 1) MergeSpans<T>(results, spans, call, problem, passes, context);
  };
  // The counting run (see cpu/context.h) skips Once, so it also counts the second pass's scratch.
  passes.needs_second = problem.may_be_exact();
  context.Once([&] { passes.needs_second = false; });
  constexpr bool kHasQueryLanes = std::is_same_v<Products, PackedProducts<PlainMath<T>>>;
  if (!kHasQueryLanes || !SuitsQueryLanes(problem)) {
    run(TypeTag<KeyLanes<Products>>(), schedule);
  } else if constexpr (kHasQueryLanes) {
    run(TypeTag<QueryLanes<T>>(), ForwardSchedule(problem, Lanes::kQueries, sizeof(T), workers));
  }
  passes.is_second = passes.needs_second;
  if (passes.is_second) run(TypeTag<KeyLanes<Products>>(), schedule);
}

}  // namespace
}  // namespace attending

Status RunAttention(const Call& call, Context& context) {
  using namespace attending;
  const Problem problem(call);
  if (problem.is_trivial()) return ZeroOutputs(call, context);
  WithMath(call.input(kQuery).dtype, [&](auto math) {
    using Math = decltype(math);
    IsDecoding(problem) ? RunWith<DecodingProducts<typename Math::Sum>>(call, problem, context)
                        : RunWith<PackedProducts<Math>>(call, problem, context);
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
