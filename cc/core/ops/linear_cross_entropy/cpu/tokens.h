// Finds which tokens count toward the loss, and how much each counts.
#pragma once

#include "cc/core/cpu/context.h"
#include "cc/core/cpu/simd/storage.h"
#include "cc/core/ops/linear_cross_entropy/linear_cross_entropy.h"

namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy {

using namespace linear_cross_entropy;

// Holds each token's factor, which multiplies its loss. The factor is the token's weight, divided
// by the sum of the weights for a mean, and times the upstream gradient if there is one. A token is
// idle if its factor is 0, and otherwise active.
template <class T>
class Tokens {
 public:
  Tokens(const Call& call, const Problem& problem, Arena& arena)
      : problem_(problem),
        labels_(call.input(kLabels)),
        weights_(call.optional_input(kWeights)),
        factors_(arena.Take<T>(problem.tokens)),
        order_(arena.Take<int64_t>(problem.tokens)),
        active_(problem.tokens) {}

  // Checks the labels, and puts the active tokens first. In the run that only counts scratch, all
  // tokens count as active.
  Status Sort(const Tensor* upstream, Context& context) {
    Status status;
    context.Once([&] {
      status = CheckLabels();
      SetFactors(upstream);
      active_ = 0;
      int64_t back = problem_.tokens;
      for (int64_t token = 0; token < problem_.tokens; ++token) {
        order_[factors_[token] != 0 ? active_++ : --back] = token;
      }
    });
    return status;
  }

  // The places of the active and of the idle tokens in that order. At gives the token at a place.
  Range active() const { return {0, active_}; }
  Range idle() const { return {active_, problem_.tokens}; }
  int64_t At(int64_t place) const { return order_[place]; }

  int64_t label(int64_t token) const { return labels_.IntegerAt(token); }
  T factor(int64_t token) const { return factors_[token]; }

 private:
  bool IsIgnored(int64_t token) const {
    return problem_.ignore_label && label(token) == *problem_.ignore_label;
  }

  // Reads a token's weight. `strides` are those of the weights, which are 0 where they broadcast.
  T WeightOf(int64_t token, const Shape& strides) const {
    int64_t offset = 0;
    for (int axis = -1; axis >= -strides.rank(); --axis) {
      offset += token % labels_.shape.dim(axis) * strides.dim(axis);
      token /= labels_.shape.dim(axis);
    }
    return WithStorageType(weights_->dtype, [&](auto tag) {
      return LoadScalar<T>(weights_->as<TF_FUSED_TYPE_OF(tag)>() + offset);
    });
  }

  Status CheckLabels() const {
    for (int64_t token = 0; token < problem_.tokens; ++token) {
      TF_FUSED_REQUIRE(IsIgnored(token) || (0 <= label(token) && label(token) < problem_.words),
                       "labels at position ", token, " is ", label(token),
                       ", but must be ignore_label, or at least 0 and below ", problem_.words);
    }
    return {};
  }

  void SetFactors(const Tensor* upstream) {
    const Shape strides = weights_ ? weights_->shape.Strides() : Shape();
    double total = 0;
    for (int64_t token = 0; token < problem_.tokens; ++token) {
      total += factors_[token] = IsIgnored(token) ? 0 : weights_ ? WeightOf(token, strides) : 1;
    }
    const double divisor = problem_.reduction == Reduction::kMean ? total : 1;
    const int64_t step = problem_.reduction == Reduction::kNone;
    for (int64_t token = 0; token < problem_.tokens; ++token) {
      const double from_above = upstream ? upstream->as<T>()[token * step] : 1;
      T& factor = factors_[token];
      factor = divisor != 0 && factor != 0 ? static_cast<T>(factor / divisor * from_above) : 0;
    }
  }

  const Problem& problem_;
  const Tensor& labels_;
  const Tensor* weights_;
  T* factors_;
  int64_t* order_;
  int64_t active_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy
