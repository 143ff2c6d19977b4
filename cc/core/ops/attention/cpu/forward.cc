// Attention, forward. A task packs some rows of a unit, then takes the keys a block at a time. For
// each strip of rows it computes the block's logits, folds them into a running softmax, and adds
// weights @ values to the rows' sums. Only that strip of logits ever exists.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/attention/cpu/logits.h"
#include "cc/core/ops/attention/cpu/operands.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using namespace attention;

// A strip of float32 logits is then at most 18 KB, and stays in L1 between its three uses.
constexpr int64_t kMaxKeyBlock = 384;
// Enough rows to repay packing a block of keys, and few enough to stay in L2.
constexpr int64_t kMaxTaskRows = 512;
constexpr int64_t kMinTaskRows = 96;

// Rows and keys are cut by the shapes alone, and so no result depends on the thread count.
struct Tasks {
  Tasks(const Problem& p, int workers)
      : units(Partition::Into(UnitsOf(p), 16 * workers)),
        key_block(Partition::AtMost(p.keys, kMaxKeyBlock, kKeyTile).step) {
    constexpr int64_t kEnough = 32;
    const int64_t height = RowsOf(p);
    const int64_t most = CeilDiv(height, kMinTaskRows);
    rows = Partition::Into(height, Clamp(kEnough / UnitsOf(p), CeilDiv(height, kMaxTaskRows), most),
                           kStripRows);
    // A few queries against a long cache: the keys are all there is to share out.
    const int64_t pieces = Min(kEnough / (UnitsOf(p) * rows.count()), p.keys / 512);
    splits = Partition::Into(Max(p.keys, 1), pieces, key_block);
  }
  int64_t count() const { return units.count() * rows.count(); }

  Partition units, rows, splits;
  int64_t key_block;
};

// For each row, the largest logit so far, and the sums of exp(logit - that) and of that * value.
template <class T>
struct RunningSoftmax {
  RunningSoftmax(Arena& arena, int64_t rows, int64_t columns)
      : largest(arena.Take<T>(rows)),
        totals(arena.Take<T>(rows, kLanes<T>)),
        sums(TakeMatrix<T>(arena, rows, columns)) {}

  RunningSoftmax From(int64_t row) const {
    RunningSoftmax rest = *this;
    rest.largest += row;
    rest.totals += row * kLanes<T>;
    rest.sums = sums.From(row);
    return rest;
  }

  void Reset(int64_t rows) const {
    std::fill_n(largest, rows, -kInfinity<T>);
    Zero(Matrix<T>{totals, kLanes<T>}, rows);
    Zero(sums, rows);
  }

  // What to subtract from the row's logits. While they are all -inf, anything finite will do.
  T Shift(int64_t row) const { return largest[row] == -kInfinity<T> ? 0 : largest[row]; }
  Vec<T> Total(int64_t row) const { return Load(totals + row * kLanes<T>); }
  void AddToTotal(int64_t row, Vec<T> more) const {
    Store(totals + row * kLanes<T>, Total(row) + more);
  }

  TF_FUSED_INLINE void Raise(int64_t row, T logit) const {
    const T old = largest[row];
    largest[row] = logit > old ? logit : old;
    if (old == -kInfinity<T>) return;
    const Vec<T> factor = Exp(Splat(old - largest[row]));
    Store(totals + row * kLanes<T>, Total(row) * factor);
    for (int64_t i = 0; i < sums.row_stride; i += kLanes<T>) {
      Store(sums.row(row) + i, Load(sums.row(row) + i) * factor);
    }
  }

  void Merge(int64_t row, const RunningSoftmax& other) const {
    Raise(row, other.largest[row]);
    const Vec<T> factor = Exp(Splat(other.largest[row] - Shift(row)));
    AddToTotal(row, other.Total(row) * factor);
    for (int64_t i = 0; i < sums.row_stride; i += kLanes<T>) {
      Store(sums.row(row) + i, Fma(Load(other.sums.row(row) + i), factor, Load(sums.row(row) + i)));
    }
  }

  T* largest;
  T* totals;  // One vector of partial sums for each row.
  Matrix<T> sums;
};

// With split keys, one pass leaves a running softmax for each split and a second merges them.
enum class Pass { kWhole, kPartial, kMerge };

template <class Math>
class Worker {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  Worker(const Call& call, const Problem& p, const Tasks& tasks, Pass pass,
         const RunningSoftmax<T>& partials, Arena& arena)
      : call_(call),
        problem_(p),
        tasks_(tasks),
        pass_(pass),
        partials_(partials),
        window_(p, tasks.rows.step, tasks.key_block, arena),
        softmax_(arena, tasks.rows.step, KeysAsDepth<Math>::SumColumns(p.value_size)),
        queries_(TakeMatrix<Word>(arena, tasks.rows.step, WordsFor<Math>(p.key_size))),
        keys_(arena, tasks.key_block, p.key_size),
        values_(arena, tasks.key_block, p.value_size),
        logits_(TakeMatrix<T>(arena, kStripRows, tasks.key_block)) {}

  void Run(int64_t task) {
    const int64_t split = task / tasks_.count();
    const Range units = tasks_.units[task % tasks_.count() / tasks_.rows.count()];
    // Last rows first: under a causal mask they have the most to do.
    const Range rows = tasks_.rows[tasks_.rows.count() - 1 - task % tasks_.rows.count()];
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const int64_t next = unit + 1 < units.end ? unit + 1 : kNoUnit;
      const auto partial = [&](int64_t s) {
        return partials_.From((s * UnitsOf(problem_) + unit) * RowsOf(problem_) + rows.begin);
      };
      window_.SelectRows(unit, rows);
      if (pass_ != Pass::kWhole) softmax_ = partial(split);
      if (pass_ != Pass::kMerge) Attend(unit, next, rows, tasks_.splits[split]);
      for (int64_t other = 1; pass_ == Pass::kMerge && other < tasks_.splits.count(); ++other) {
        for (int64_t row = 0; row < rows.size(); ++row) softmax_.Merge(row, partial(other));
      }
      if (pass_ != Pass::kPartial) Finish();
    }
  }

 private:
  void Attend(int64_t unit, int64_t next_unit, Range rows, Range split) {
    const Range keys = {split.begin, Min(split.end, problem_.keys)};
    const auto block_from = [&](int64_t key) {
      return Range{key, Min(key + tasks_.key_block, keys.end)};
    };
    softmax_.Reset(rows.size());
    PackRows<Math>(window_.RowsOf(call_.input(kQuery), false), queries_);
    for (Range block = block_from(keys.begin); block.size() > 0; block = block_from(block.end)) {
      if (!window_.SelectKeys(block)) continue;
      keys_.Pack(window_, call_.input(kKey));
      values_.Pack(window_, call_.input(kValue));

      const bool last = block.end == keys.end;
      lookahead_.Clear();
      for (int input : {kKey, kValue}) {
        ExpectKeys(problem_, &call_.input(input), last ? next_unit : unit,
                   block_from(last ? keys.begin : block.end), lookahead_);
      }
      if (last) {
        ExpectRows(problem_, &call_.input(kQuery), next_unit, rows, lookahead_);
        ExpectRows(problem_, &call_.output(kOutput), unit, rows, lookahead_);
      }
      for (int64_t row = 0; row < rows.size(); row += kStripRows) {
        const Range strip = {row, Min(row + kStripRows, rows.size())};
        window_.ForEachVisibleRun(strip, [&](Range run) { AttendStrip(strip, run); });
      }
    }
  }

  // Weights take the place of the logits that they come from.
  Matrix<Word> Weights() const {
    return {reinterpret_cast<Word*>(logits_.data), logits_.row_stride};
  }

  void AttendStrip(Range strip, Range run) {
    keys_.Multiply(queries_.From(strip.begin), strip.size(), run, logits_);
    WithRowLogits<Math>(problem_,
                        [&](auto tag) { FindLargest<TF_FUSED_TYPE_OF(tag)>(strip, run); });
    window_.drops() ? Exponentiate<true>(strip, run) : Exponentiate<false>(strip, run);
    values_.MultiplyAdd(Weights(), strip.size(), run, softmax_.sums.From(strip.begin));
  }

  template <class Logits>
  [[gnu::noinline]] void FindLargest(Range strip, Range run) const {
    for (int64_t row = strip.begin; row < strip.end; ++row) {
      T* line = logits_.row(row - strip.begin);
      const Logits logits(window_, row);
      Vec<T> largest = Splat(-kInfinity<T>);
      for (int64_t i = 0; i < run.size(); i += kChunkKeys<T>) {
        Chunk<T> x;
        logits.Compute(run.begin + i, line + i, x);
        StoreAlongKeys<PlainMath<T>>(line, i, x);
        largest = Larger(Larger(Larger(x[0], x[1]), Larger(x[2], x[3])), largest);
      }
      softmax_.Raise(row, LargestLane(largest));
    }
  }

  template <bool kDrops>
  [[gnu::noinline]] void Exponentiate(Range strip, Range run) {
    for (int64_t row = strip.begin; row < strip.end; ++row) {
      lookahead_.Step();
      const T* line = logits_.row(row - strip.begin);
      Word* weights = Weights().row(row - strip.begin);
      const Vec<T> shift = Splat(softmax_.Shift(row));
      const BiasAhead<T> ahead(window_, row + kStripRows, run.begin);
      Vec<T> total = {};
      for (int64_t i = 0; i < run.size(); i += kChunkKeys<T>) {
        Chunk<T> x;
        TF_FUSED_UNROLL
        for (int v = 0; v < kChunkVectors; ++v) {
          x[v] = Exp<Math::kPrecision>(Load(line + i + v * kLanes<T>) - shift);
        }
        ahead.Prefetch(i);
        total += (x[0] + x[1]) + (x[2] + x[3]);
        TF_FUSED_UNROLL
        for (int v = 0; v < kChunkVectors && kDrops; ++v) {
          x[v] = KeptByDropout(window_, row, run.begin + i + v * kLanes<T>) ? x[v] : 0;
        }
        StoreAlongKeys<Math>(weights, i, x);
      }
      softmax_.AddToTotal(row, total);
    }
  }

  [[gnu::noinline]] void Finish() const {
    const Tensor& output = call_.output(kOutput);
    const int64_t size = problem_.value_size;
    const T kept = static_cast<T>(1 - problem_.dropout_rate);
    WithOperandType<Math>(output.dtype, [&](auto tag) {
      for (int64_t row = 0; row < window_.rows(); ++row) {
        const int64_t token = window_.Token(row);
        const T total = SumOfLanes(softmax_.Total(row));
        T* statistics = call_.output(kStatistics).template as<T>() + 2 * token;
        statistics[0] = softmax_.Shift(row);
        statistics[1] = total;
        values_.StoreSums(total == 0 ? nullptr : softmax_.sums.row(row), 1 / (total * kept),
                          output.as<TF_FUSED_TYPE_OF(tag)>() + token * size);
      }
    });
  }

  const Call& call_;
  const Problem& problem_;
  const Tasks& tasks_;
  Pass pass_;
  const RunningSoftmax<T>& partials_;
  Window<T> window_;
  RunningSoftmax<T> softmax_;
  Matrix<Word> queries_;
  KeysAsColumns<Math> keys_;
  KeysAsDepth<Math> values_;
  Matrix<T> logits_;
  Lookahead lookahead_;
};

}  // namespace

Status RunAttention(const Call& call, Context& context) {
  const Problem problem(call);
  if (call.output(kOutput).shape.elements() == 0) return ZeroOutputs(call, context);
  const int workers = context.WorkersFor(ForwardCycles(problem));
  const Tasks tasks(problem, workers);
  const int64_t splits = tasks.splits.count();
  if (splits > 1) Report(Route::kSplitKeys);
  WithMath(call.input(kQuery).dtype, [&](auto math) {
    using Math = decltype(math);
    const RunningSoftmax<typename Math::Sum> partials(
        context.arena, splits > 1 ? splits * UnitsOf(problem) * RowsOf(problem) : 0,
        KeysAsDepth<Math>::SumColumns(problem.value_size));
    const auto run = [&](Pass pass, int64_t count, int threads) {
      context.ParallelForWithScratch(count, threads, [&](Arena& arena) {
        return Worker<Math>(call, problem, tasks, pass, partials, arena);
      });
    };
    run(splits > 1 ? Pass::kPartial : Pass::kWhole, splits * tasks.count(), workers);
    if (splits > 1) run(Pass::kMerge, tasks.count(), 1);
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
