// The forward pass of additive scores. A task scores some queries against some keys, and sums over
// all channels.
#include "cc/core/cpu/kernels.h"
#include "cc/core/ops/additive_scores/cpu/operands.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using namespace additive;

struct ForwardTasks {
  explicit ForwardTasks(const Problem& p)
      : batches(Partition::Into(p.batches, 4 * kTasks)),
        queries(Partition::AtMost(p.queries, 32)),
        keys(Partition::Into(p.keys, kTasks / Max(1, p.batches * queries.count()), 4 * kGroup)) {}
  int64_t count() const { return batches.count() * queries.count() * keys.count(); }

  Partition batches, queries, keys;
};

template <class S>
class ForwardWorker {
 public:
  using T = ComputeType<S>;

  ForwardWorker(const Call& call, const Problem& problem, const ForwardTasks& tasks, Arena& arena)
      : problem_(problem),
        tasks_(tasks),
        scores_(call.output(kScores).as<S>()),
        operands_(call, problem, tasks.queries.step, problem.channels, false, arena) {}

  void Run(int64_t task) {
    const Range keys = tasks_.keys[task % tasks_.keys.count()];
    task /= tasks_.keys.count();
    const Range queries = tasks_.queries[task % tasks_.queries.count()];
    const Range batches = tasks_.batches[task / tasks_.queries.count()];
    operands_.SelectChannels({0, problem_.channels});
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) {
      operands_.SelectQueries(batch, queries);
      S* scores = scores_ + (batch * problem_.queries + queries.begin) * problem_.keys;
      for (int64_t key = keys.begin; key < keys.end; key += kGroup) {
        operands_.WithKeys(key, [&](const auto route) {
          for (int64_t i = 0; i < queries.size(); ++i) {
            Score(route, i, scores + i * problem_.keys + key, Min(kGroup, keys.end - key));
          }
        });
      }
    }
  }

 private:
  template <class Route>
  TF_FUSED_INLINE void Score(const Route& route, int64_t query, S* scores, int64_t keys) const {
    Vec<T> sums[kGroup] = {};
    const T* prepared = route.queries + operands_.IndexOf(query, 0);
    ForEachVector<T>(problem_.channels, [&](int64_t c, int64_t count) TF_FUSED_LAMBDA {
      route.Prefetch(query, c);
      const Vec<T> a = Load(prepared + c);
      const Vec<T> weight = operands_.Weight(c);
      TF_FUSED_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        sums[j] = Fma(weight, route.Activate(a, route.Key(j, c, count)), sums[j]);
      }
    });
    TF_FUSED_UNROLL
    for (int j = 0; j < kGroup; ++j) Store(scores + j, Splat(SumOfLanes(sums[j])), j < keys);
  }

  const Problem& problem_;
  const ForwardTasks& tasks_;
  S* scores_;
  Operands<S> operands_;
};

}  // namespace

Status RunAdditiveScores(const Call& call, Context& context) {
  const Problem problem(call);
  const ForwardTasks tasks(problem);
  WithTypeOfCall(call.input(kQuery).dtype, [&](auto tag) {
    context.ParallelForWithScratch(
        tasks.count(), context.WorkersFor(Cycles(problem)), [&](Arena& arena) {
          return ForwardWorker<TF_FUSED_TYPE_OF(tag)>(call, problem, tasks, arena);
        });
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
