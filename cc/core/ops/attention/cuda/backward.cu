// Attention's backward pass: one number for each row, and then a kernel for each wanted gradient.
#include "cc/core/ops/attention/cuda/backward.cuh"

#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/split_sum.cuh"

namespace tf_fused::cuda {
namespace {

template <class T>
void LaunchRowDots(const T* a, const T* b, const float* less, int64_t rows, int size, float* dots,
                   Context& context) {
  const int lanes = LanesFor(CeilDiv(size, kVectorSize<T>));
  LaunchThreads(RoundUp(rows * lanes, kWarpSize), context, [=] __device__(int64_t thread) {
    const int64_t row = thread / lanes;
    const int lane = Lane() % lanes;
    float dot = 0;
    for (int at = lane * kVectorSize<T>; at < size && row < rows; at += lanes * kVectorSize<T>) {
      const auto x = Vector<T>::Load(a + row * size + at, size - at);
      const auto y = Vector<T>::Load(b + row * size + at, size - at);
      TF_FUSED_UNROLL
      for (int k = 0; k < kVectorSize<T>; ++k) dot = fmaf(x[k], y[k], dot);
    }
    dot = SumAcross(lanes, dot);
    if (lane == 0 && row < rows) dots[row] = less ? dot - less[row] : dot;
  });
}

// A sink is a logit whose dweight is zero. A warp sums the rows of one slice.
void LaunchSinkGradient(const BackwardInputs& in, const Tensor& dsinks, Context& context) {
  const Arena::Scope scope(context.arena);
  const SplitSum sum(&dsinks, in.slices / in.heads, context);
  LaunchThreads(in.slices * kWarpSize, context,
                [sum, heads = in.heads, queries = in.queries, sinks = in.sinks,
                 statistics = in.statistics, means = in.mean_dweights] __device__(int64_t thread) {
                  const int64_t batch = thread / kWarpSize / heads,
                                head = thread / kWarpSize % heads;
                  float total = 0;
                  for (int64_t query = Lane(); query < queries; query += kWarpSize) {
                    const int64_t token = (batch * queries + query) * heads + head;
                    const float weight = ShiftedExp(sinks.Real(head), statistics[2 * token]) *
                                         InverseOrZero(statistics[2 * token + 1]);
                    if (weight != 0) total -= weight * means[token];
                  }
                  total = SumAcross(kWarpSize, total);
                  if (Lane() == 0) sum.Store(batch, head, total);
                });
  sum.Finish(context);
}

}  // namespace

BackwardInputs::BackwardInputs(const Call& call, const attention::Problem& problem,
                               Context& context)
    : AttentionInputs(call, problem, context),
      dtype(call.input(attention::kQuery).dtype),
      upstream(HeadTensor::Of(&call.input(attention::kUpstream))),
      statistics(call.input(attention::kSavedStatistics).as<float>()) {
  float* dots = context.arena.Take<float>(slices, queries);
  WithStorageType(dtype, [&](auto element) {
    using T = decltype(element);
    LaunchRowDots(call.input(attention::kSavedOutput).as<T>(),
                  call.input(attention::kUpstream).as<T>(),
                  DataOf<float>(call.optional_input(attention::kDLogSumExp)), slices * queries,
                  upstream.size, dots, context);
  });
  mean_dweights = dots;
}

Status RunAttentionGrad(const Call& call, Context& context) {
  using namespace attention;
  const Problem problem(call);
  TF_FUSED_TRY(CheckHeadSizes(problem));
  if (problem.is_trivial() || problem.keys == 0) TF_FUSED_TRY(ZeroOutputs(call, context));
  if (problem.is_trivial()) return {};
  const BackwardInputs inputs(call, problem, context);
  if (const Tensor* dsinks = call.wanted_output(kDSinks))
    LaunchSinkGradient(inputs, *dsinks, context);
  if (problem.keys == 0) return {};
  if (const Tensor* dtable = call.wanted_output(kDRelativeBias))
    LaunchTableGradient(inputs, *dtable, context);
  if (const Tensor* dquery = call.wanted_output(kDQuery)) {
    LaunchQueryGradient(inputs, *dquery, context);
  }
  if (call.wanted_output(kDKey) || call.wanted_output(kDValue)) {
    LaunchKeyGradients(inputs, call.wanted_output(kDKey), call.wanted_output(kDValue), context);
  }
  for (int i = 0; i < inputs.bias_count; ++i) {
    if (const Tensor* dbias = call.wanted_output(kDBiases, i)) {
      LaunchBiasGradient(inputs, inputs.biases[i], *dbias, context);
    }
  }
  return {};
}

}  // namespace tf_fused::cuda
