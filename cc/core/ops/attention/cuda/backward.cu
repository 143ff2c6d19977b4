// The entry point of attention's backward pass. It first finds each row's mean (see means.cu), and
// then launches the kernels of the wanted gradients.
#include "cc/core/ops/attention/cuda/backward.cuh"

#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/split_sum.cuh"

namespace tf_fused::cuda {
namespace {

// Launches the kernel for the sinks' gradient. A sink has no value, so the gradient of its weight
// is zero and that of its logit is -weight * mean. A warp sums the rows of one slice.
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

// Chooses the gradients for gradients.cu. They include that of the first trained bias that varies
// along both queries and keys. With a soft cap they do not, since that kernel's dlogits then
// include the cap's slope.
MainGradients MainGradientsOf(const Call& call, const BackwardInputs& in) {
  using namespace attention;
  MainGradients main = {call.wanted_output(kDQuery), call.wanted_output(kDKey),
                        call.wanted_output(kDValue)};
  for (int i = 0; i < in.bias_count && !main.dbias && !in.soft_cap; ++i) {
    if (!in.biases[i].query_stride || !in.biases[i].key_stride) continue;
    main.dbias = call.wanted_output(kDBiases, i);
    main.bias = i;
  }
  return main;
}

}  // namespace

BackwardInputs::BackwardInputs(const Call& call, const attention::Problem& problem,
                               Context& context)
    : AttentionInputs(call, problem, context),
      dtype(call.input(attention::kQuery).dtype),
      upstream(HeadTensor::Of(&call.input(attention::kUpstream))),
      statistics(call.input(attention::kSavedStatistics).as<float>()) {
  if (hiding.stays) deciding = statistics;
  float* means = context.arena.Take<float>(slices, queries);
  LaunchMeans(*this, call.input(attention::kSavedOutput),
              DataOf<float>(call.optional_input(attention::kDLogSumExp)), means, context);
  mean_dweights = means;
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
  const MainGradients main = MainGradientsOf(call, inputs);
  if (main.dquery || main.dkey || main.dvalue || main.dbias) {
    LaunchMainGradients(inputs, main, context);
  }
  for (int i = 0; i < inputs.all_biases; ++i) {
    if (const Tensor* dbias = problem.BiasGradient(call, i); dbias && dbias != main.dbias) {
      LaunchBiasGradient(inputs, i, *dbias, context);
    }
  }
  return {};
}

}  // namespace tf_fused::cuda
