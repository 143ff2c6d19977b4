// Attention, backward, in five products for each tile:
//
//   weights  = softmax(logits(query @ key^T))
//   dlogits  = softmax'(upstream @ value^T)
//   dvalue  += weights^T @ upstream
//   dkey    += dlogits^T @ query
//   dquery  += dlogits @ key
#include "cc/core/cpu/kernels.h"
#include "cc/core/ops/attention/cpu/bias_gradients.h"
#include "cc/core/ops/attention/cpu/decoding_products.h"
#include "cc/core/ops/attention/cpu/dropped_weights.h"
#include "cc/core/ops/attention/cpu/key_gradient.h"
#include "cc/core/ops/attention/cpu/logit_terms.h"
#include "cc/core/ops/attention/cpu/packed_keys.h"
#include "cc/core/ops/attention/cpu/softmax_gradient.h"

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
        bias_sums(call, problem, schedule, context),
        tokens(UnitsOf(problem) * RowsOf(problem)),
        spans(schedule.spans.count()),
        dqueries(context.arena.Take<T>(spans > 1 ? spans * tokens : 0, problem.key_size)),
        means(context.arena.Take<MeanSums>(spans > 1 ? spans : 0, tokens)),
        dkeys(TakeChains(kDKey, context.arena)),
        dvalues(TakeChains(kDValue, context.arena)) {}

  T* TakeChains(int gradient, Arena& arena) const {
    return arena.Take<T>(schedule.side_by_side ? schedule.chains() : 0,
                         KeyGradient<Math>::ChainSize(call.wanted_output(gradient), schedule));
  }

  const Call& call;
  const Problem& problem;
  const BackwardSchedule schedule;
  const Turns turns;
  const BiasSums<T> bias_sums;
  const int64_t tokens, spans;
  // With several spans, a copy for each.
  T* const dqueries;
  MeanSums* const means;
  T *const dkeys, *const dvalues;
};

// With several spans, the sums for the softmax's means take a pass of their own.
enum class Pass { kMeans, kGradients };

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
        visible_(rows_, block_size_, arena),
        terms_(rows_, kBackwardStrip, block_size_, arena),
        dropout_(rows_, arena),
        softmax_(rows_, arena),
        queries_(rows_, call_.input(kQuery), arena),
        upstream_(rows_, call_.input(kUpstream), arena),
        decoding_(call_, rows_, kBackwardStrip, block_size_, arena),
        key_columns_(rows_, call_.input(kKey), block_size_, arena),
        value_columns_(rows_, call_.input(kValue), block_size_, arena),
        keys_(rows_, call_.input(kKey), kBackwardStrip, block_size_, arena),
        dquery_(call_.wanted_output(kDQuery)),
        dquery_sums_(TakeMatrix<T>(arena, rows_.capacity(), keys_.sum_columns())),
        dkey_(call_.wanted_output(kDKey), static_cast<T>(problem_.scale), rows_, schedule_,
              job.dkeys, arena),
        dvalue_(call_.wanted_output(kDValue), dropout_.factor(), rows_, schedule_, job.dvalues,
                arena),
        dbiases_(job.bias_sums, rows_, block_size_, arena),
        weights_(TakeTiles(arena)),
        dweights_(TakeTiles(arena)),
        lookahead_(problem_) {}

  void Run(int64_t task) {
    schedule_.ForEachStep(task, [&](const Step& step, const Step* next) {
      Select(step, next);
      if (pass_ == Pass::kMeans) return SumMeansOfSpan();
      FindMeans();
      for (int64_t block = span_.begin; block < span_.end; ++block) DifferentiateBlock(block);
      if (dquery_) WriteDQuery();
    });
  }

 private:
  void DifferentiateBlock(int64_t block) {
    const Range keys = SelectKeys(block, !keeps_weights());
    if (dquery_ && keys.size() > 0) keys_.Pack(keys, visible_.hides_any() ? 1 : 0);
    dkey_.SelectBlock(block);
    dvalue_.SelectBlock(block);
    dbiases_.SelectKeys(keys);
    LookAheadFrom(block, keys);
    // The same rows of the chain's unit before this one add to the same rows of a bias.
    if (!dbiases_.empty()) job_.turns.Await(step_, block, schedule_.bands.count() - 1);
    ForEachTile(block, keys, [&](const Tile& tile, Matrix<T> weights, Matrix<T> dweights) {
      if (!keeps_weights()) Weigh(tile, weights, dweights);
      if (needs_dlogits()) {
        const Matrix<T> dlogits = dweights;
        softmax_.Differentiate(tile, weights, dweights);
        visible_.Hide(tile, dlogits, 0);
        dbiases_.Add(tile, dlogits);
        dkey_.Add(tile, queries_, dlogits, visible_, lookahead_);
        if (dquery_) keys_.MultiplyAdd(tile, dlogits, dquery_sums_, lookahead_);
      }
      dropout_.DropMarked(tile, weights);
      dvalue_.Add(tile, upstream_, weights, visible_, lookahead_);
    });
    job_.turns.Await(step_, block);
    dkey_.FinishBlock(step_);
    dvalue_.FinishBlock(step_);
    dbiases_.FinishKeys();
    job_.turns.Pass(step_, block);
  }

  // Recomputes the weights, and finds their gradient.
  void Weigh(const Tile& tile, Matrix<T> weights, Matrix<T> dweights) {
    const Addends<T> addends = terms_.For(tile);
    // By the forward pass's own route: one rounding of a huge logit would change its weight wholly.
    IsDecoding(problem_)
        ? decoding_.ComputeLogits(tile, addends, weights, lookahead_)
        : key_columns_.Multiply(tile, queries_.by_row(), &addends, weights, lookahead_);
    softmax_.Weigh(tile, weights);
    visible_.Hide(tile, weights, 0);
    if (needs_dlogits()) {
      value_columns_.Multiply(tile, upstream_.by_row(), nullptr, dweights, lookahead_);
      visible_.Hide(tile, dweights, 0);
    }
    dropout_.Mark(tile, weights, dweights);
  }

  void FindMeans() {
    if (!needs_dlogits()) return;
    if (!schedule_.means_from_weights) {
      Report(Route::kMeansFromOutput);
      return softmax_.TakeMeansFrom(call_.input(kSavedOutput), call_.input(kUpstream));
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
      ForEachTile(block, keys, [&](const Tile& tile, Matrix<T> weights, Matrix<T> dweights) {
        Weigh(tile, weights, dweights);
        softmax_.AddToMeans(tile, weights, dweights);
      });
    }
  }

  void SumMeansOfSpan() {
    SumMeans();
    for (int64_t row = 0; row < rows_.count(); ++row) {
      job_.means[step_.span * job_.tokens + rows_[row].token] = softmax_.MeanOf(row);
    }
  }

  void Select(const Step& step, const Step* next) {
    step_ = step, next_ = next;
    rows_.Select(step.band);
    span_ = BlocksIn(schedule_.blocks, schedule_.spans[step.span]);
    reach_ = Overlap(span_, BlocksIn(schedule_.blocks, visible_.SelectRows()));
    softmax_.SelectRows(call_.input(kSavedStatistics), [&](int64_t row) { visible_.HideRow(row); });
    terms_.SelectRows();
    dropout_.SelectRows();
    dbiases_.SelectRows(step.chunk);
    queries_.Pack(visible_.hides_any());
    upstream_.Pack(visible_.hides_any());
    if (IsDecoding(problem_)) decoding_.SelectRows();
    Zero(dquery_sums_, rows_.count());
  }

  // Returns the keys of the block that the band's tiles lie in.
  Range SelectKeys(int64_t block, bool weighs) {
    if (block < reach_.begin || block >= reach_.end) return {};
    const Range keys = visible_.SelectBlock(schedule_.blocks[block]);
    if (keys.size() == 0 || !weighs) return keys;
    terms_.SelectKeys(keys);
    if (!IsDecoding(problem_)) key_columns_.Pack(keys);
    if (needs_dlogits()) value_columns_.Pack(keys);
    return keys;
  }

  // visit(tile, its weights, its dweights)
  template <class Visit>
  void ForEachTile(int64_t block, Range keys, const Visit& visit) const {
    for (int64_t row = 0; keys.size() > 0 && row < rows_.count(); row += kBackwardStrip) {
      const Tile tile = visible_.TileOf({row, Min(row + kBackwardStrip, rows_.count())});
      const int64_t place = keeps_weights() ? block * rows_.capacity() + row : 0;
      if (!tile.hidden()) visit(tile, weights_.From(place), dweights_.From(place));
    }
  }

  Matrix<T> TakeTiles(Arena& arena) const {
    const int64_t kept = schedule_.blocks.count() * rows_.capacity();
    return TakeMatrix<T>(arena, schedule_.keeps_weights ? kept : kBackwardStrip, block_size_);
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

  // Asks for the gradients that this block ends with, and for what follows it.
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
      if (!schedule_.means_from_weights)
        lookahead_.AddRows(&call_.input(kSavedOutput), next_->band);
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

  bool needs_dlogits() const { return dquery_ || dkey_.target() || !dbiases_.empty(); }
  bool keeps_weights() const { return schedule_.keeps_weights && needs_dlogits(); }

  const Job<Math>& job_;
  const Call& call_;
  const Problem& problem_;
  const BackwardSchedule& schedule_;
  const Pass pass_;
  const int64_t block_size_;
  Rows rows_;
  VisibleKeys<T> visible_;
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
  BiasGradients<T> dbiases_;
  Matrix<T> weights_, dweights_;
  Lookahead lookahead_;

  Step step_ = {};
  const Step* next_ = nullptr;
  // The blocks of the step's span, and those of them that its rows may see.
  Range span_ = {}, reach_ = {};
};

template <class Math>
void RunWith(const Call& call, const Problem& problem, Context& context) {
  const int workers = context.WorkersFor(2.5 * ForwardCycles(problem));
  const Job<Math> job(call, problem, workers, context);
  const auto run = [&](Pass pass) {
    context.ParallelForWithScratch(job.schedule.count(), workers,
                                   [&](Arena& arena) { return Worker<Math>(job, pass, arena); });
  };
  if (job.spans > 1 && job.schedule.means_from_weights) run(Pass::kMeans);
  run(Pass::kGradients);
  job.bias_sums.Finish(context);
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
  if (call.input(kUpstream).shape.elements() == 0 || problem.keys == 0)
    return ZeroOutputs(call, context);
  WithMath(call.input(kQuery).dtype,
           [&](auto math) { RunWith<decltype(math)>(call, problem, context); });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
