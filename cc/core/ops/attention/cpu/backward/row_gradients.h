// The gradients of the sinks, and of biases that are the same for all keys. They need only a few
// numbers for each row, such as its mean (see softmax_gradient.h).
//
// A row's dlogits, including its sink's, sum to dlogsumexp. So such a bias gets dlogsumexp minus
// the sink's gradient. If the call has neither, the bias's gradient is exactly zero.
//
// An exact row divides that sum between its hidden biases and its ordinary ones, so the two parts
// are saved for it.
#pragma once

#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/attention/cpu/exact_rows.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Computes a small gradient on one thread, in float64. add(sums) must add to `sums`, which start as
// zeros.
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
  using RowSums = typename ExactRows<T>::RowSums;

  RowGradients(const Call& call, const Problem& problem, int64_t spans, Arena& arena)
      : call_(call),
        problem_(problem),
        spans_(spans),
        dlogsumexp_(call.optional_input(kDLogSumExp)) {
    for (int b = 0; b < problem.biases.size(); ++b) {
      const Tensor* gradient = problem.BiasGradient(call, b);
      if (!gradient || problem.biases[b].key_stride) continue;
      const bool is_hidden = b >= problem.own_biases;
      const bool is_split = is_hidden ? problem.hiding.stays : problem.hiding.replaces();
      targets_.push_back({&problem.biases[b], gradient, is_hidden, is_split});
      needs_sums_ |= is_split;
    }
    if (const Tensor* gradient = call.wanted_output(kDSinks))
      targets_.push_back({&problem.sinks, gradient});
    means_ = arena.Take<T>(needs_means() ? problem.tokens() : 0);
    sums_ = arena.Take<RowSums>(needs_sums_ ? spans : 0, problem.tokens());
  }

  bool needs_means() const {
    return problem_.sinks.tensor && !targets_.empty() && problem_.keys > 0;
  }
  void SaveMean(int64_t token, T mean) const { means_[token] = mean; }
  bool needs_sums() const { return needs_sums_; }
  void SaveSums(int64_t token, int64_t span, RowSums sums) const {
    sums_[token * spans_ + span] = sums;
  }

  // Writes the gradients. Call it after all tasks have saved their means and sums.
  void Finish(Context& context) const {
    for (const Target& target : targets_) {
      if (target.is_split || (!target.is_hidden && (problem_.sinks.tensor || dlogsumexp_))) {
        SumInFloat64<T>(*target.gradient, context, [&](double* sums) { AddRows(target, sums); });
      } else {
        FillWithZeros(*target.gradient, context);
      }
    }
  }

 private:
  struct Target {
    const LogitTerm* term;
    const Tensor* gradient;
    bool is_hidden = false;
    // Whether an exact row gives this target only the seen part, or only the hidden part, of its
    // sum.
    bool is_split = false;
  };

  void AddRows(const Target& target, double* sums) const {
    Report(Route::kRowGradients);
    const Problem& p = problem_;
    const LogitTerm& term = *target.term;
    for (int64_t slice = 0; slice < p.batches * p.heads; ++slice) {
      const int64_t batch = slice / p.heads, head = slice % p.heads;
      const T sink = SinkOf<T>(p, head);
      double* const to = sums + p.BatchOffset(term, batch) + head * term.head_stride;
      for (int64_t query = 0; query < p.queries; ++query) {
        const int64_t token = (batch * p.queries + query) * p.heads + head;
        const auto saved = call_.input(kSavedStatistics).template as<Statistics<T>>()[token];
        if (saved.total == 0) continue;
        if (target.is_split && NeedsEveryKey(p, token, saved)) {
          for (int64_t i = token * spans_; i < (token + 1) * spans_; ++i)
            to[query * term.query_stride] += target.is_hidden ? sums_[i].hidden : sums_[i].seen;
          continue;
        }
        if (target.is_hidden) continue;
        const double dlogsumexp = dlogsumexp_ ? dlogsumexp_->as<T>()[token] : 0;
        const double dsink =
            WeightOf(sink, saved) * (dlogsumexp - (needs_means() ? means_[token] : 0));
        to[query * term.query_stride] += &term == &p.sinks ? dsink : dlogsumexp - dsink;
      }
    }
  }

  const Call& call_;
  const Problem& problem_;
  int64_t spans_;
  const Tensor* dlogsumexp_;
  InlineVector<Target, kMaxBiases + 1> targets_;
  T* means_;
  bool needs_sums_ = false;
  RowSums* sums_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
