// The CPU kernels of linear_cross_entropy and its gradient. Both are one sweep over the active
// tokens (see tokens.h), a chunk at a time. The sweep computes the chunk's logits, each token's
// loss, and then, if any gradient is wanted, the chunk's share of the gradients.
#include "cc/core/cpu/kernels.h"

#include "cc/core/cpu/routes.h"
#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/linear_cross_entropy/cpu/gradients.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace cross_entropy {
namespace {

// What a sweep is to write. Any of them may be null.
struct Results {
  const Tensor* loss = nullptr;
  const Tensor* predictions = nullptr;
  const Tensor* gradients[kGradientCount] = {};

  bool has_gradients() const {
    return gradients[kDHidden] || gradients[kDKernel] || gradients[kDBias];
  }
};

// to = from * factor, or without a factor, to = from. The two may be one buffer.
template <class T>
void Scale(const T* from, const Tensor* factor, const Tensor& to, Context& context) {
  const Partition pieces = {to.shape.elements(), kElementsPerTask};
  const bool stream = from != to.data && WorthStreaming(to);
  const int workers = WorkersToWrite(context, pieces.total, to.dtype);
  context.ParallelFor(pieces.count(), workers, [&](int64_t task) {
    const Range piece = pieces[task];
    const T scale = factor ? *factor->as<T>() : 1;
    WithStorageTypeOf<T>(to.dtype, [&](auto tag) {
      using S = TF_FUSED_TYPE_OF(tag);
      // This skips a pairing that cannot occur, since a float64 call has only float64 gradients.
      if constexpr (std::is_same_v<ComputeType<S>, T>) {
        WriteRow(to.as<S>() + piece.begin, piece.size(), stream,
                 [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
                   const Vec<T> x = Load(from + piece.begin + i, count);
                   // A token without weight keeps its 0, even if the factor is infinite.
                   return x == 0 ? x : x * scale;
                 });
      }
    });
    FinishStreaming();
  });
}

template <class Math>
class Sweep {
 public:
  using T = typename Math::Sum;

  Sweep(const Call& call, const Problem& problem, const Tokens<T>& tokens, const Results& results,
        Context& context)
      : tokens_(tokens),
        results_(results),
        context_(context),
        chunk_(call, problem, tokens, context),
        logits_(chunk_, /*keeps=*/results.has_gradients(), context.arena),
        dkernel_(TargetFor(kDKernel)),
        dbias_(TargetFor(kDBias)),
        sums_(chunk_, logits_, results.gradients[kDHidden], dkernel_, dbias_, context),
        losses_(context.arena.Take<double>(results.loss ? problem.tokens : 0)) {}

  void Run() {
    if (const Tensor* dhidden = results_.gradients[kDHidden]; dhidden && tokens_.idle().size()) {
      FillWithZeros(*dhidden, context_);
    }
    ForEachChunk(tokens_.active(), [&] {
      ForEachRow([&](int64_t row, const RowSummary& summary) {
        const int64_t token = chunk_.token(row);
        const T factor = tokens_.factor(token);
        if (results_.loss) {
          losses_[token] = factor * chunk_.softmax.Loss(summary, logits_.label_logit(row));
        }
        sums_.SetRow(row, chunk_.softmax.Gradient(summary, factor));
      });
      if (results_.has_gradients()) sums_.AddChunk(context_);
    });
    if (results_.predictions) {
      ForEachChunk(tokens_.idle(), [&] { ForEachRow([](int64_t, const RowSummary&) {}); });
    }
    if (results_.loss) context_.Once([&] { WriteLoss(); });
    Finish(kDKernel, dkernel_);
    Finish(kDBias, dbias_);
  }

 private:
  // Returns where to sum a gradient: in the result itself, or in scratch if that has a half type.
  Target<T> TargetFor(int gradient) const {
    const Tensor* result = results_.gradients[gradient];
    if (!result) return {};
    const bool is_wide = SizeOf(result->dtype) == sizeof(T);
    return {true, is_wide ? result->as<T>() : context_.arena.Take<T>(result->shape.elements())};
  }

  void Finish(int gradient, Target<T> target) const {
    const Tensor* result = results_.gradients[gradient];
    if (!result) return;
    if (tokens_.active().size() == 0) return FillWithZeros(*result, context_);
    if (target.data != result->data) Scale(target.data, nullptr, *result, context_);
  }

  // For each chunk of `places`, sets `chunk_` to it, computes its logits, and calls visit().
  template <class Visit>
  void ForEachChunk(Range places, const Visit& visit) {
    const Partition chunks = Partition::AtMost(places.size(), kChunkTokens, kStripRows);
    context_.ForEachPiece(chunks, [&](Range piece) {
      chunk_.places = {places.begin + piece.begin, places.begin + piece.end};
      context_.Once([&] {
        for (int64_t row = 0; row < chunk_.size(); ++row) {
          chunk_.offsets[row] = chunk_.token(row) * chunk_.problem.channels;
        }
      });
      logits_.Make(context_);
      visit();
    });
  }

  // For each token of the chunk, writes its prediction if wanted, and calls visit(row, summary).
  template <class Visit>
  void ForEachRow(const Visit& visit) const {
    constexpr double kCyclesPerSummary = 50;
    const Partition strips = {chunk_.size(), kStripRows};
    const int workers =
        context_.WorkersFor(kCyclesPerSummary * chunk_.size() * chunk_.blocks.count());
    context_.ParallelFor(strips.count(), workers, [&](int64_t task) {
      for (int64_t row = strips[task].begin; row < strips[task].end; ++row) {
        const RowSummary summary = logits_.SummaryOf(row);
        if (const Tensor* predictions = results_.predictions) {
          predictions->as<int64_t>()[chunk_.token(row)] = summary.first;
        }
        visit(row, summary);
      }
    });
  }

  void WriteLoss() const {
    const bool reduces = chunk_.problem.reduction != Reduction::kNone;
    T* result = results_.loss->as<T>();
    double sum = 0;
    for (int64_t token = 0; token < chunk_.problem.tokens; ++token) {
      const double loss = tokens_.factor(token) != 0 ? losses_[token] : 0;
      sum += loss;
      if (!reduces) result[token] = static_cast<T>(loss);
    }
    if (reduces) *result = static_cast<T>(sum);
  }

  const Tokens<T>& tokens_;
  const Results& results_;
  Context& context_;
  Chunk<Math> chunk_;
  Logits<Math> logits_;
  Target<T> dkernel_, dbias_;
  GradientSums<Math> sums_;
  double* losses_;
};

Status RunSweep(const Call& call, const Tensor* upstream, const Results& results,
                Context& context) {
  const Problem problem(call);
  return WithMath(call.input(kHidden).dtype, [&](auto math) -> Status {
    using Math = decltype(math);
    Tokens<typename Math::Sum> tokens(call, problem, context.arena);
    TF_FUSED_TRY(tokens.Sort(upstream, context));
    // With an empty vocabulary, the check of the labels has passed only if all are ignored.
    if (problem.tokens == 0 || problem.words == 0) return ZeroOutputs(call, context);
    Sweep<Math>(call, problem, tokens, results, context).Run();
    return {};
  });
}

}  // namespace
}  // namespace cross_entropy

Status RunLinearCrossEntropy(const Call& call, Context& context) {
  using namespace cross_entropy;
  Results results = {&call.output(kLoss)};
  if (call.attributes[kWithPredictions].integer) results.predictions = &call.output(kPredictions);
  for (int i = 0; i < kGradientCount; ++i) {
    if (HasUnitGradient(call, i)) results.gradients[i] = &call.output(kFirstUnitOutput + i);
  }
  return RunSweep(call, nullptr, results, context);
}

Status RunLinearCrossEntropyGrad(const Call& call, Context& context) {
  using namespace cross_entropy;
  const Tensor* upstream = &call.input(kUpstream);
  Results missing;
  for (int i = 0; i < kGradientCount; ++i) {
    const Tensor* gradient = call.wanted_output(i);
    if (!gradient || !HasUnitGradient(call, i)) {
      missing.gradients[i] = gradient;
      continue;
    }
    context.Once([] { Report(Route::kScaledUnitGradients); });
    const Tensor& unit = call.input(kFirstUnitInput + i);
    unit.dtype == DType::kFloat64 ? Scale(unit.as<double>(), upstream, *gradient, context)
                                  : Scale(unit.as<float>(), upstream, *gradient, context);
  }
  if (!missing.has_gradients()) return {};
  context.Once([] { Report(Route::kRemadeLogits); });
  return RunSweep(call, upstream, missing, context);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
