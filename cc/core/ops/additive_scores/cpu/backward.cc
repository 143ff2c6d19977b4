// The gradients of additive scores, in one pass that computes each tanh again.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/additive_scores/cpu/operands.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using namespace additive;

// How the backward pass is cut into tasks. A task takes a slice of the channels in a chunk of the
// batch, and writes that part of dquery and dkeys. Each chunk sums dweight and dbias into a copy of
// its own.
template <class T>
struct BackwardTasks {
  BackwardTasks(const Problem& p, Arena& arena) : chunks(Partition::Into(p.batches, kTasks)) {
    // Wide slices use memory best, but a slice of all queries and their gradients must fit in L2.
    const int64_t widest = Clamp((1 << 14) / Max(1, p.queries), kCacheLine, 1024);
    slices = Partition::Into(
        p.channels, Max(CeilDiv(p.channels, widest), kTasks / 4 / Max(1, chunks.count())), 32);
    dweights = arena.Take<T>(chunks.count(), stride());
    dbiases = arena.Take<T>(chunks.count(), stride());
  }
  int64_t stride() const { return slices.count() * slices.step; }

  Partition chunks, slices;
  T *dweights, *dbiases;
};

template <class S>
class BackwardWorker {
 public:
  using T = ComputeType<S>;
  using V = Vec<T>;

  BackwardWorker(const Call& call, const Problem& problem, const BackwardTasks<T>& tasks,
                 Arena& arena)
      : call_(call),
        problem_(problem),
        tasks_(tasks),
        operands_(call, problem, problem.queries, tasks.slices.step, true, arena),
        dquery_(arena.Take<T>(problem.queries, operands_.width())),
        upstream_(arena.Take<T>(problem.queries * kGroup + kLanes<T>)),
        staged_(arena.Take<S>(kFillsLine ? 0 : kGroup, operands_.width())) {}

  void Run(int64_t task) {
    const int64_t chunk = task / tasks_.slices.count();
    channels_ = tasks_.slices[task % tasks_.slices.count()];
    dweight_ = tasks_.dweights + chunk * tasks_.stride() + channels_.begin;
    dbias_ = tasks_.dbiases + chunk * tasks_.stride() + channels_.begin;
    for (T* sums : {dweight_, dbias_}) std::fill_n(sums, operands_.width(), T{0});
    const Tensor* dkeys = call_.wanted_output(kDKeys);
    stream_ =
        dkeys && WorthStreaming(*dkeys) &&
        (reinterpret_cast<uintptr_t>(dkeys->data) | problem_.channels * sizeof(S)) % kCacheLine ==
            0;
    operands_.SelectChannels(channels_);
    for (int64_t batch = tasks_.chunks[chunk].begin; batch < tasks_.chunks[chunk].end; ++batch) {
      operands_.SelectQueries(batch, {0, problem_.queries});
      std::fill_n(dquery_, problem_.queries * operands_.width(), T{0});
      for (int64_t key = 0; key < problem_.keys; key += kGroup) {
        const int64_t keys = Min(kGroup, problem_.keys - key);
        LoadUpstream(batch, key, keys);
        S* rows = dkeys ? Row(*dkeys, batch * problem_.keys + key) : nullptr;
        const bool stages = stream_ && !kFillsLine;
        operands_.WithKeys(key, [&](const auto route) {
          Differentiate(route, stages ? staged_ : rows,
                        stages ? operands_.width() : problem_.channels, keys);
        });
        for (int64_t j = 0; stages && j < keys; ++j) {
          CopyBytes(rows + j * problem_.channels, staged_ + j * operands_.width(),
                    channels_.size() * sizeof(S), true);
        }
      }
      FinishQueries(batch);
    }
    FinishStreaming();
  }

 private:
  // Whether one vector fills a cache line. If not, rows of dkeys go to `staged_` before they are
  // streamed, because streaming parts of several lines in turn is slow.
  static constexpr bool kFillsLine = kLanes<T> * sizeof(S) == kCacheLine;

  S* Row(const Tensor& tensor, int64_t row) const {
    return tensor.as<S>() + row * problem_.channels + channels_.begin;
  }

  // Loads the upstream gradients of one group of keys. Those past the last key become zero.
  void LoadUpstream(int64_t batch, int64_t key, int64_t keys) {
    const S* from = call_.input(kUpstream).as<S>() + batch * problem_.queries * problem_.keys + key;
    for (int64_t i = 0; i < problem_.queries; ++i, from += problem_.keys) {
      for (int j = 0; j < kGroup; j += kLanes<T>) {
        Store(upstream_ + i * kGroup + j, Load(from + j, keys - j));
      }
    }
  }

  // Writes dkeys for one group of keys, and adds the group's terms to dquery and dweight.
  template <class Route>
  TF_FUSED_INLINE void Differentiate(const Route& route, S* dkeys, int64_t row_stride,
                                     int64_t keys) const {
    const int64_t queries = problem_.queries;
    ForEachVector<T>(channels_.size(), [&](int64_t c, int64_t count) TF_FUSED_LAMBDA {
      V key[kGroup], dkey[kGroup] = {}, dweight = {};
      TF_FUSED_UNROLL
      for (int j = 0; j < kGroup; ++j) key[j] = route.Key(j, c, count);
      const T* prepared = route.queries + operands_.IndexOf(0, c);
      T* dqueries = dquery_ + operands_.IndexOf(0, c);
      const T* upstreams = upstream_;
      for (int64_t i = 0; i < queries; ++i) {
        route.Prefetch(i, c);
        const V a = Load(prepared + i * kLanes<T>);
        V dquery = Load(dqueries + i * kLanes<T>);
        TF_FUSED_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          const V upstream = Splat(upstreams[i * kGroup + j]);
          const V tanh = route.Activate(a, key[j]);
          const V slope = Fma(-tanh, tanh, Splat(T{1}));
          dweight = Fma(upstream, tanh, dweight);
          dquery = Fma(upstream, slope, dquery);
          dkey[j] = Fma(upstream, slope, dkey[j]);
        }
        Store(dqueries + i * kLanes<T>, dquery);
      }
      Store(dweight_ + c, Load(dweight_ + c) + dweight);
      const V weight = operands_.Weight(c);
      TF_FUSED_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        if (!dkeys || j >= keys) break;
        S* to = dkeys + j * row_stride + c;
        const V gradient = dkey[j] * weight;
        (kFillsLine && stream_) ? StreamBits(to, Narrow<S>(gradient)) : Store(to, gradient, count);
      }
    });
  }

  void FinishQueries(int64_t batch) {
    const Tensor* dquery = call_.wanted_output(kDQuery);
    for (int64_t c = 0; c < channels_.size(); c += kLanes<T>) {
      V dbias = {};
      for (int64_t i = 0; i < problem_.queries; ++i) {
        const V gradient = Load(dquery_ + operands_.IndexOf(i, c)) * operands_.Weight(c);
        dbias += gradient;
        if (!dquery) continue;
        Store(Row(*dquery, batch * problem_.queries + i) + c, gradient, channels_.size() - c);
      }
      Store(dbias_ + c, Load(dbias_ + c) + dbias);
    }
  }

  const Call& call_;
  const Problem& problem_;
  const BackwardTasks<T>& tasks_;
  Operands<S> operands_;
  T *dquery_, *upstream_;
  S* staged_;
  T *dweight_ = nullptr, *dbias_ = nullptr;
  Range channels_ = {};
  bool stream_ = false;
};

}  // namespace

Status RunAdditiveScoresGrad(const Call& call, Context& context) {
  if (call.input(kUpstream).shape.elements() == 0) return ZeroOutputs(call, context);
  const Problem problem(call);
  WithTypeOfCall(call.input(kQuery).dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const BackwardTasks<ComputeType<S>> tasks(problem, context.arena);
    const int64_t chunks = tasks.chunks.count();
    context.ParallelForWithScratch(
        chunks * tasks.slices.count(), context.WorkersFor(2 * Cycles(problem)),
        [&](Arena& arena) { return BackwardWorker<S>(call, problem, tasks, arena); });
    if (const Tensor* dweight = call.wanted_output(kDWeight)) {
      SumCopies(tasks.dweights, chunks, tasks.stride(), *dweight, context);
    }
    if (const Tensor* dbias = call.wanted_output(kDBias)) {
      SumCopies(tasks.dbiases, chunks, tasks.stride(), *dbias, context);
    }
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
