// The gradients that follow from one number for each row, its softmax's mean.
//
// A row's dlogits, with its sink's among them, sum to dlogsumexp. So a bias that is the same for
// all keys has that gradient, less the sink's; and without either of the two, exactly none.
#pragma once

#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/attention/cpu/softmax.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Adds up a small gradient on one thread, in float64. add(sums) finds them zeroed.
template <class T, class Add>
void SumInFloat64(const Tensor& gradient, Context& context, const Add& add) {
  const Arena::Scope scope(context.arena);
  const int64_t size = gradient.shape.elements();
  double* const sums = context.arena.Take<double>(size);
  T* const rounded = context.arena.Take<T>(size);
  context.Once([&] {
    std::fill_n(sums, size, 0);
    add(sums);
    std::copy_n(sums, size, rounded);
  });
  SumCopies(rounded, 1, size, gradient, context);
}

template <class T>
class RowGradients {
 public:
  RowGradients(const Call& call, const Problem& problem, Arena& arena)
      : call_(call), problem_(problem), dlogsumexp_(call.optional_input(kDLogSumExp)) {
    for (int b = 0; b < problem.biases.size(); ++b) {
      const Tensor* gradient = call.wanted_output(kDBiases, b);
      if (gradient && !problem.biases[b].key_stride)
        targets_.push_back({&problem.biases[b], gradient});
    }
    if (const Tensor* gradient = call.wanted_output(kDSinks))
      targets_.push_back({&problem.sinks, gradient});
    means_ = arena.Take<T>(needs_means() ? problem.tokens() : 0);
  }

  bool needs_means() const {
    return problem_.sinks.tensor && !targets_.empty() && problem_.keys > 0;
  }
  void SaveMean(int64_t token, T mean) const { means_[token] = mean; }

  void Finish(Context& context) const {
    for (const Target& target : targets_) {
      if (problem_.sinks.tensor || dlogsumexp_) {
        SumInFloat64<T>(*target.gradient, context,
                        [&](double* sums) { AddRows(*target.term, sums); });
      } else {
        FillWithZeros(*target.gradient, context);
      }
    }
  }

 private:
  struct Target {
    const LogitTerm* term;
    const Tensor* gradient;
  };

  void AddRows(const LogitTerm& term, double* sums) const {
    Report(Route::kRowGradients);
    const Problem& p = problem_;
    for (int64_t slice = 0; slice < p.batches * p.heads; ++slice) {
      const int64_t batch = slice / p.heads, head = slice % p.heads;
      const T sink = SinkOf<T>(p, head);
      double* const to = sums + p.BatchOffset(term, batch) + head * term.head_stride;
      for (int64_t query = 0; query < p.queries; ++query) {
        const int64_t token = (batch * p.queries + query) * p.heads + head;
        const auto saved = call_.input(kSavedStatistics).template as<Statistics<T>>()[token];
        if (saved.total == 0) continue;
        const double dlogsumexp = dlogsumexp_ ? dlogsumexp_->as<T>()[token] : 0;
        const double dsink =
            WeightOf(sink, saved) * (dlogsumexp - (needs_means() ? means_[token] : 0));
        to[query * term.query_stride] += &term == &p.sinks ? dsink : dlogsumexp - dsink;
      }
    }
  }

  const Call& call_;
  const Problem& problem_;
  const Tensor* dlogsumexp_;
  InlineVector<Target, kMaxBiases + 1> targets_;
  T* means_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
