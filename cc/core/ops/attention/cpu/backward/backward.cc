// Attention's backward pass. It computes the weights again, and makes five products for each tile:
//
//   weights  = softmax(logits(query @ key^T))
//   dlogits  = softmax'(upstream @ value^T)
//   dvalue  += weights^T @ upstream
//   dkey    += dlogits^T @ query
//   dquery  += dlogits @ key
//
// A name like dx is the gradient of x. ../rows.h and backward_schedule.h define the other terms,
// and softmax_gradient.h defines a row's mean.
#include "cc/core/cpu/kernels.h"
#include "cc/core/ops/attention/cpu/backward/bias_gradients.h"
#include "cc/core/ops/attention/cpu/backward/key_gradient.h"
#include "cc/core/ops/attention/cpu/backward/softmax_gradient.h"
#include "cc/core/ops/attention/cpu/backward/table_gradient.h"
#include "cc/core/ops/attention/cpu/decoding_products.h"
#include "cc/core/ops/attention/cpu/dropped_weights.h"
#include "cc/core/ops/attention/cpu/exact_rows.h"
#include "cc/core/ops/attention/cpu/logit_terms.h"
#include "cc/core/ops/attention/cpu/packed_keys.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace attending {
namespace {

// What all tasks share.
template <class Math>
struct Job {
  using T = typename Math::Sum;
  using MeanSums = typename SoftmaxGradient<T, Math::kPrecision>::MeanSums;

  Job(const Call& call, const Problem& problem, int workers, Context& context)
      : call(call),
        problem(problem),
        schedule(problem, TrainedBiases(call, problem).span(), call.input(kQuery).dtype, workers),
        turns(schedule, context),
        segments(problem, context),
        bias_sums(call, problem, schedule, context),
        table_sums(call, problem, schedule, context),
        row_gradients(call, problem, schedule.spans.count(), context.arena),
        tokens(problem.tokens()),
        spans(schedule.spans.count()),
        dqueries(context.arena.Take<T>(spans > 1 ? spans * tokens : 0, problem.key_size)),
        means(context.arena.Take<MeanSums>(spans > 1 ? spans : 0, tokens)),
        dkeys(TakeChains(kDKey, context.arena)),
        dvalues(TakeChains(kDValue, context.arena)) {}

  // Takes the memory in which the steps of each chain add up dkey or dvalue, if they run side by
  // side.
  T* TakeChains(int gradient, Arena& arena) const {
    return arena.Take<T>(schedule.side_by_side ? schedule.chains() : 0,
                         KeyGradient<Math>::ChainSize(call.wanted_output(gradient), schedule));
  }

  const Call& call;
  const Problem& problem;
  const BackwardSchedule schedule;
  const Turns turns;
  const Segments segments;
  const BiasSums<T> bias_sums;
  const TableSums<T> table_sums;
  const RowGradients<T> row_gradients;
  const int64_t tokens, spans;
  // With several spans, each has its own copy of dquery and its own sums for the means.
  T* const dqueries;
  MeanSums* const means;
  T *const dkeys, *const dvalues;
};

// With several spans, a pass of its own sums the rows' means before the gradients are computed.
enum class Pass { kMeans, kGradients };

// One thread's buffers, and the code that runs a task in them.
template <class Math>
class Worker {
 public:
  using T = typename Math::Sum;
  using Step = BackwardSchedule::Step;

  Worker(const Job<Math>& job, Pass pass, Arena& arena)
      : job_(job),
        call_(job.call),
        problem_(job.problem),
        schedule_(job.schedule),
        pass_(pass),
        block_size_(schedule_.blocks.step),
        rows_(problem_, schedule_.bands.step, arena),
        visible_(rows_, job.segments, Faint::kSkipped, block_size_, arena),
        exact_(rows_, visible_, job.segments, schedule_.strip, block_size_, arena),
        terms_(rows_, Terms::kOwn, schedule_.strip, block_size_, arena),
        dropout_(rows_, arena),
        softmax_(call_, rows_, arena),
        queries_(rows_, call_.input(kQuery), arena),
        upstream_(rows_, call_.input(kUpstream), arena),
        decoding_(call_, rows_, schedule_.strip, block_size_, arena),
        key_columns_(rows_, call_.input(kKey), block_size_, arena),
        value_columns_(rows_, call_.input(kValue), block_size_, arena),
        keys_(rows_, call_.input(kKey), schedule_.strip, block_size_, arena),
        dquery_(call_.wanted_output(kDQuery)),
        dquery_sums_(TakeMatrix<T>(arena, rows_.capacity(), keys_.sum_columns())),
        dkey_(call_.wanted_output(kDKey), static_cast<T>(problem_.scale), rows_, schedule_,
              job.dkeys, arena),
        dvalue_(call_.wanted_output(kDValue), dropout_.factor(), rows_, schedule_, job.dvalues,
                arena),
        dbiases_(job.bias_sums, Terms::kOwn, rows_, block_size_, arena),
        dhidden_(job.bias_sums, Terms::kHidden, rows_, block_size_, arena),
        hidden_dlogits_(
            TakeMatrix<T>(arena, problem_.hiding.stays ? schedule_.strip : 0, block_size_)),
        row_sums_(arena.Take<RowSums>(problem_.hiding.stays ? rows_.capacity() : 0)),
        dtable_(job.table_sums, rows_, arena),
        tiles_{TakeTiles(true, arena), TakeTiles(true, arena), TakeTiles(terms_.caps(), arena)},
        lookahead_(problem_) {}

  void Run(int64_t task) {
    schedule_.ForEachStep(task, [&](const Step& step, const Step* next) {
      Select(step, next);
      if (pass_ == Pass::kMeans) return SumMeansOfSpan();
      if (needs_dlogits()) {
        FindMeans();
        softmax_.FinishMeans();
      }
      // A step skips the blocks that its rows do not see. But a unit's first and last step must
      // start and write their sums, and steps that run side by side must pass on their turns.
      const Range blocks = step.first || step.last || schedule_.side_by_side ? span_ : reach_;
      for (int64_t block = blocks.begin; block < blocks.end; ++block) DifferentiateBlock(block);
      FinishRows();
    });
  }

 private:
  using Work = TileWork<T>;
  using RowSums = typename ExactRows<T>::RowSums;

  // The matrices that are computed for a tile.
  struct Buffers {
    Matrix<T> weights;
    Matrix<T> dweights;  // The dlogits later overwrite these.
    Matrix<T> slopes;    // The derivative of the soft cap.
  };

  // Adds one block's share of every gradient, for the current band.
  void DifferentiateBlock(int64_t block) {
    const Range keys = SelectKeys(block, !keeps_weights());
    if (dquery_ && keys.size() > 0) keys_.Pack(keys, visible_.hides_any() ? 1 : 0);
    dkey_.SelectBlock(block);
    dvalue_.SelectBlock(block);
    dbiases_.SelectKeys(keys);
    const bool trains_hidden = exact_.any() && !dhidden_.empty();
    if (trains_hidden) dhidden_.SelectKeys(keys);
    LookAheadFrom(block, keys);
    // The chain's previous unit adds to the same rows of a bias, so this waits for that unit's step
    // with the same rows.
    if (!dbiases_.empty() || trains_hidden)
      job_.turns.Await(step_, block, schedule_.bands.count() - 1);
    ForEachTile(block, keys, [&](const Tile& tile, const Work& work, const Buffers& buffers) {
      // If nothing is hidden or dropped, one loop can compute both the weights and the dlogits.
      const bool weighs_late =
          !keeps_weights() && needs_dlogits() && tile.whole && !dropout_.drops();
      if (!keeps_weights())
        weighs_late ? Multiply(tile, work, buffers) : Weigh(tile, work, buffers);
      if (needs_dlogits()) DifferentiateLogits(tile, work, buffers, weighs_late);
      if (!work.needs_values) return;
      if (work.mixes && problem_.hiding.zeroes) exact_.Clear(work, buffers.weights);
      dropout_.DropMarked(tile, buffers.weights);
      dvalue_.Add(tile, upstream_, buffers.weights, *work.of_values, lookahead_);
    });
    job_.turns.Await(step_, block);
    dkey_.FinishBlock(step_);
    dvalue_.FinishBlock(step_);
    dbiases_.FinishKeys();
    if (trains_hidden) dhidden_.FinishKeys();
    job_.turns.Pass(step_, block);
  }

  // Computes a tile's dlogits, and adds their share to dkey, dquery and the biases' gradients. With
  // `weighs`, `buffers.weights` still holds logits, and this turns them into weights too.
  void DifferentiateLogits(const Tile& tile, const Work& work, const Buffers& buffers,
                           bool weighs) {
    const Matrix<T> dlogits = buffers.dweights;
    // For a whole tile, the dlogits are added to the first bias's gradient straight from the
    // registers.
    T* const* const dbias = tile.whole && !work.mixes ? dbiases_.RowsOfFirst(tile) : nullptr;
    weighs ? softmax_.template Differentiate<true>(tile, buffers.weights, dlogits, dbias)
           : softmax_.template Differentiate<false>(tile, buffers.weights, dlogits, dbias);
    if (weighs) visible_.Hide(tile, buffers.weights, 0);
    visible_.Hide(tile, dlogits, 0);
    if (work.mixes) {
      exact_.Split(tile, dlogits, hidden_dlogits_, row_sums_);
      dhidden_.Add(tile, hidden_dlogits_, 0);
    }
    if (!work.needs_keys) return;
    dbiases_.Add(tile, dlogits, dbias ? 1 : 0);
    dtable_.Add(tile, dlogits);
    if (terms_.caps()) {
      terms_.Uncap(tile, buffers.slopes, dlogits);
      visible_.Hide(tile, dlogits, 0);
      if (work.mixes && problem_.hiding.replaces()) exact_.Clear(work, dlogits);
    }
    dkey_.Add(tile, queries_, dlogits, *work.of_keys, lookahead_);
    if (dquery_) keys_.MultiplyAdd(tile, dlogits, dquery_sums_, lookahead_);
  }

  // Computes a tile's logits into `buffers.weights`, and its dweights.
  void Multiply(const Tile& tile, const Work& work, const Buffers& buffers) {
    const Matrix<T> logits = buffers.weights;
    // The logits come from the same code as in the forward pass, because a different rounding of a
    // huge logit would change its weight completely.
    if (work.needs_keys) {
      terms_.Compute(tile, logits, buffers.slopes, [&](const Addends<T>& addends) {
        IsDecoding(problem_)
            ? decoding_.ComputeLogits(tile, addends, logits, lookahead_)
            : key_columns_.Multiply(tile, queries_.by_row(), &addends, logits, lookahead_);
      });
    }
    if (work.mixes) exact_.Fill(work, logits);
    if (!needs_dlogits()) return;
    if (work.needs_values)
      value_columns_.Multiply(tile, upstream_.by_row(), nullptr, buffers.dweights, lookahead_);
    if (work.mixes && problem_.hiding.zeroes) exact_.Clear(work, buffers.dweights);
  }

  // Recomputes the weights, and takes their gradient back through dropout.
  void Weigh(const Tile& tile, const Work& work, const Buffers& buffers) {
    Multiply(tile, work, buffers);
    softmax_.Weigh(tile, buffers.weights);
    visible_.Hide(tile, buffers.weights, 0);
    if (needs_dlogits()) visible_.Hide(tile, buffers.dweights, 0);
    dropout_.Mark(tile, buffers.weights, buffers.dweights);
  }

  // Finds the rows' means from the saved output, from a sweep over the keys, or from the sums that
  // Pass::kMeans left.
  void FindMeans() {
    if (!schedule_.means_from_weights) {
      Report(Route::kMeansFromOutput);
      return softmax_.TakeMeansFromOutput();
    }
    if (job_.spans == 1) return SumMeans();
    for (int64_t row = 0; row < rows_.count(); ++row) {
      for (int64_t span = 0; span < job_.spans; ++span) {
        softmax_.AddToMean(row, job_.means[span * job_.tokens + rows_[row].token]);
      }
    }
  }

  void SumMeans() {
    Report(keeps_weights() ? Route::kKeptWeights : Route::kRecomputedWeights);
    for (int64_t block = reach_.begin; block < reach_.end; ++block) {
      const Range keys = SelectKeys(block, true);
      lookahead_.Clear();
      if (block + 1 < reach_.end) ExpectBlock(step_.band, block + 1);
      lookahead_.SpreadOver(WorkOfProduct(keys) * 2);
      ForEachTile(block, keys, [&](const Tile& tile, const Work& work, const Buffers& buffers) {
        Weigh(tile, work, buffers);
        softmax_.AddToMeans(tile, buffers.weights, buffers.dweights);
      });
    }
  }

  void SumMeansOfSpan() {
    SumMeans();
    for (int64_t row = 0; row < rows_.count(); ++row) {
      job_.means[step_.span * job_.tokens + rows_[row].token] = softmax_.SumsOf(row);
    }
  }

  // Moves to a step, and prepares its rows. `next` is the task's next step, or null.
  void Select(const Step& step, const Step* next) {
    step_ = step, next_ = next;
    rows_.Select(step.band);
    span_ = BlocksIn(schedule_.blocks, schedule_.spans[step.span]);
    const Range seen = visible_.SelectRows();
    const Range weighed = exact_.SelectRows(
        call_.input(kSavedStatistics).template as<Statistics<T>>(), schedule_.blocks);
    reach_ = Overlap(span_, BlocksIn(schedule_.blocks, Hull(seen, weighed)));
    softmax_.SelectRows([&](int64_t row) { exact_.HideRow(row); });
    if (problem_.hiding.stays) std::fill_n(row_sums_, rows_.count(), RowSums{});
    if (schedule_.means_from_weights) softmax_.TakePivotsFromOutput();
    terms_.SelectRows();
    dropout_.SelectRows();
    dbiases_.SelectRows(step.chunk);
    dhidden_.SelectRows(step.chunk);
    dtable_.SelectRows({reach_.begin * block_size_, Min(reach_.end * block_size_, problem_.keys)});
    queries_.Pack(visible_.hides_any());
    upstream_.Pack(visible_.hides_any());
    if (IsDecoding(problem_)) decoding_.SelectRows();
    Zero(dquery_sums_, rows_.count());
  }

  // Moves to a block, and returns the part of it that the band's tiles lie in. With `weighs`, it
  // also prepares what is needed to compute the weights and dweights.
  Range SelectKeys(int64_t block, bool weighs) {
    if (block < reach_.begin || block >= reach_.end) return {};
    const Range keys = exact_.SelectBlock(schedule_.blocks[block]);
    if (keys.size() == 0 || !weighs) return keys;
    terms_.SelectKeys(keys);
    if (!IsDecoding(problem_)) key_columns_.Pack(keys);
    if (needs_dlogits()) value_columns_.Pack(keys);
    return keys;
  }

  template <class Visit>
  void ForEachTile(int64_t block, Range keys, const Visit& visit) const {
    for (int64_t row = 0; keys.size() > 0 && row < rows_.count(); row += schedule_.strip) {
      const Range strip = {row, Min(row + schedule_.strip, rows_.count())};
      exact_.ForEachTile(strip, [&](const Tile& tile, const Work& work) {
        const int64_t place =
            keeps_weights() ? (block - reach_.begin) * rows_.capacity() + tile.rows.begin : 0;
        visit(tile, work,
              Buffers{tiles_.weights.From(place), tiles_.dweights.From(place),
                      tiles_.slopes.From(terms_.caps() ? place : 0)});
      });
    }
  }

  Matrix<T> TakeTiles(bool needed, Arena& arena) const {
    const int64_t rows =
        schedule_.keeps_weights ? schedule_.most_blocks * rows_.capacity() : schedule_.strip;
    return TakeMatrix<T>(arena, needed ? rows : 0, block_size_);
  }

  // Writes or saves the gradients that are complete at the end of a step.
  void FinishRows() const {
    if (dquery_) WriteDQuery();
    for (int64_t row = 0;
         job_.row_gradients.needs_means() && step_.span == 0 && row < rows_.count(); ++row) {
      job_.row_gradients.SaveMean(rows_[row].token, softmax_.MeanOf(row));
    }
    for (int64_t row = 0; job_.row_gradients.needs_sums() && row < rows_.count(); ++row) {
      job_.row_gradients.SaveSums(rows_[row].token, step_.span, row_sums_[row]);
    }
    if (!dtable_.wanted()) return;
    job_.turns.Await(step_, schedule_.blocks.count());
    dtable_.FinishRows(step_.span);
    job_.turns.Pass(step_, schedule_.blocks.count());
  }

  void WriteDQuery() const {
    const int64_t size = problem_.key_size;
    const bool copy = job_.spans > 1;
    keys_.Settle(dquery_sums_, rows_.count());
    rows_.Write(
        {0, rows_.count()}, dquery_sums_,
        [scale = static_cast<T>(problem_.scale)](int64_t) { return scale; },
        copy ? job_.dqueries + step_.span * job_.tokens * size : dquery_->data,
        copy ? AccumulatorOf(dquery_->dtype) : dquery_->dtype, size);
  }

  // Prefetches the gradients that are written at the end of this block, and the data of the next
  // block or step.
  void LookAheadFrom(int64_t block, Range keys) {
    lookahead_.Clear();
    if (keys.size() == 0) return;
    for (const Tensor* gradient : {dkey_.target(), dvalue_.target()}) {
      if (step_.last) lookahead_.AddKeys(gradient, step_.band, keys);
    }
    if (block + 1 < reach_.end) {
      if (!keeps_weights()) ExpectBlock(step_.band, block + 1);
    } else {
      lookahead_.AddRows(dquery_, step_.band);
      if (next_) ExpectBlock(next_->band, reach_.begin);
    }
    if (next_ && block == Max(reach_.begin, reach_.end - 2)) {
      for (int input : {kQuery, kUpstream}) lookahead_.AddRows(&call_.input(input), next_->band);
      if (SizeOf(call_.input(kQuery).dtype) == sizeof(T))
        lookahead_.AddRows(&call_.input(kSavedOutput), next_->band);
      lookahead_.AddRows(&call_.input(kSavedStatistics), next_->band);
    }
    lookahead_.SpreadOver(WorkOfProduct(keys) * (keeps_weights() ? 3 : 5));
  }
  void ExpectBlock(const Band& band, int64_t block) {
    for (int input : {kKey, kValue})
      lookahead_.AddKeys(&call_.input(input), band, schedule_.blocks[block]);
  }
  int64_t WorkOfProduct(Range keys) const {
    return rows_.count() * keys.size() * WordsFor<Math>(problem_.key_size) / kLanes<T>;
  }

  bool needs_dlogits() const {
    return dquery_ || dkey_.target() || !dbiases_.empty() || dtable_.wanted() ||
           job_.row_gradients.needs_means() || job_.row_gradients.needs_sums() || !dhidden_.empty();
  }
  // Whether this step keeps its weights from the sweep for the means. Exact rows reach beyond a
  // window, so their weights may not fit.
  bool keeps_weights() const {
    return schedule_.keeps_weights && needs_dlogits() && reach_.size() <= schedule_.most_blocks;
  }

  const Job<Math>& job_;
  const Call& call_;
  const Problem& problem_;
  const BackwardSchedule& schedule_;
  const Pass pass_;
  const int64_t block_size_;
  Rows rows_;
  VisibleKeys<T> visible_;
  ExactRows<T> exact_;
  LogitTerms<T> terms_;
  DroppedWeights<T> dropout_;
  SoftmaxGradient<T, Math::kPrecision> softmax_;
  PackedRows<Math> queries_, upstream_;
  DecodingProducts<T> decoding_;
  KeysAsColumns<Math> key_columns_, value_columns_;
  KeysAsDepth<Math> keys_;
  const Tensor* dquery_;
  Matrix<T> dquery_sums_;
  KeyGradient<Math> dkey_, dvalue_;
  BiasGradients<T> dbiases_, dhidden_;
  Matrix<T> hidden_dlogits_;
  RowSums* row_sums_;
  TableGradient<T> dtable_;
  Buffers tiles_;
  Lookahead lookahead_;

  Step step_ = {};
  const Step* next_ = nullptr;
  // The blocks of the step's span, and those of them that its rows may see.
  Range span_ = {}, reach_ = {};
};

template <class Math>
void RunWith(const Call& call, const Problem& problem, Context& context) {
  if (problem.keys == 0) {
    static_cast<void>(ZeroOutputs(call, context));
    return RowGradients<typename Math::Sum>(call, problem, 1, context.arena).Finish(context);
  }
  const int workers = context.WorkersFor(2.5 * ForwardCycles(problem));
  const Job<Math> job(call, problem, workers, context);
  const auto run = [&](Pass pass) {
    context.ParallelForWithScratch(job.schedule.count(), workers,
                                   [&](Arena& arena) { return Worker<Math>(job, pass, arena); });
  };
  if (job.spans > 1 && job.schedule.means_from_weights) run(Pass::kMeans);
  run(Pass::kGradients);
  job.bias_sums.Finish(context);
  job.table_sums.Finish(context);
  job.row_gradients.Finish(context);
  const Tensor* dquery = call.wanted_output(kDQuery);
  if (job.spans == 1 || !dquery) return;
  Report(Route::kQueryCopies);
  SumCopies(job.dqueries, job.spans, dquery->shape.elements(), *dquery, context);
}

}  // namespace
}  // namespace attending

Status RunAttentionGrad(const Call& call, Context& context) {
  using namespace attending;
  const Problem problem(call);
  if (problem.is_trivial()) return ZeroOutputs(call, context);
  WithMath(call.input(kQuery).dtype,
           [&](auto math) { RunWith<decltype(math)>(call, problem, context); });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
