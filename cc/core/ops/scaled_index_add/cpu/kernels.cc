// The CPU kernels of scaled_index_add. The op scatters rows, and its gradient gathers them.
#include "cc/core/cpu/kernels.h"
#include "cc/core/ops/scaled_index_add/cpu/scatter.h"
#include "cc/core/ops/scaled_index_add/scaled_index_add.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// Computes both gradients in one pass:
//
//   dsource[i] = factors * upstream[index[i]]
//   dscaling = alpha * sum(upstream[index] * source)
//
// Rows are cut into lines, which are each one period of the Factors long. A task takes a chunk of
// the lines, and the same stretch of columns in each.
template <class S>
void GatherScaled(const Call& call, Context& context) {
  using namespace scaled_index_add;
  using T = ComputeType<S>;
  const Tensor& index = call.input(kIndex);
  const Tensor* dsource = call.wanted_output(kDSource);
  const Tensor* dscaling = call.wanted_output(kDScaling);
  if (!dsource && !dscaling) return;
  const Factors<S> factors(&call.input(kAlpha), call.optional_input(kScaling), context);
  const int64_t row_size = RowSize(call.input(kSource));
  const int64_t period = factors.period();
  const Partition lines = {row_size, period};
  const Partition stretches = Partition::AtMost(period, 4 * kRowStretch, kCacheLine);
  constexpr int64_t kTasks = 64;
  const int64_t elements = call.input(kSource).shape.elements();
  const Partition chunks =
      Partition::Into(index.shape[0] * lines.count(),
                      Min(kTasks / stretches.count(), CeilDiv(elements, 8 * kRowStretch)));
  T* const sums = context.arena.Take<T>(dscaling ? chunks.count() : 0, period);
  const bool stream = dsource && WorthStreaming(*dsource);
  const int workers = WorkersToWrite(context, elements, call.input(kSource).dtype);

  context.ParallelFor(chunks.count() * stretches.count(), workers, [&](int64_t task) {
    const int64_t chunk = task / stretches.count();
    const Range stretch = stretches[task % stretches.count()];
    const T* factor = factors.values() + stretch.begin;
    T* sum = dscaling ? sums + chunk * period + stretch.begin : nullptr;
    if (sum) CopyBytes(sum, nullptr, stretch.size() * sizeof(T), false);
    for (int64_t line = chunks[chunk].begin; line < chunks[chunk].end; ++line) {
      const int64_t entry = line / lines.count();
      const Range columns = lines[line % lines.count()];
      const int64_t size = Min(stretch.end, columns.size()) - stretch.begin;
      const int64_t column = columns.begin + stretch.begin;
      const S* upstream =
          call.input(kUpstream).as<S>() + index.IntegerAt(entry) * row_size + column;
      const S* source = call.input(kSource).as<S>() + entry * row_size + column;
      const auto step = [=](int64_t i, int64_t count) TF_FUSED_LAMBDA {
        const Vec<T> gradient = Load(upstream + i, count);
        if (sum)
          Store(sum + i, Fma(gradient, Load(source + i, count), Load(sum + i, count)), count);
        return gradient * Load(factor + i, count);
      };
      if (dsource) {
        WriteRow(dsource->as<S>() + entry * row_size + column, size, stream, step);
      } else {
        for (int64_t i = 0; i < size; i += kLanes<T>) step(i, size - i);
      }
    }
    if (sum) {
      WriteRow(sum, stretch.size(), false,
               [&](int64_t i, int64_t count) { return Load(sum + i, count) * factors.alpha(); });
    }
    FinishStreaming();
  });
  if (!dscaling) return;
  // Add up the chunks first, and then the repeats of the scaling within a period. One long chain of
  // additions would lose accuracy.
  const Tensor total = {AccumulatorOf(dscaling->dtype), {period}, sums};
  const bool repeats = chunks.count() > 0 && period > factors.distinct();
  if (repeats) SumCopies(sums, chunks.count(), period, total, context);
  SumCopies(sums, repeats ? period / factors.distinct() : chunks.count(), factors.distinct(),
            *dscaling, context);
}

}  // namespace

Status RunScaledIndexAdd(const Call& call, Context& context) {
  using namespace scaled_index_add;
  const Tensor& input = call.input(kInput);
  TF_FUSED_TRY(CheckIndex("index", call.input(kIndex), input.shape[0], context));
  WithStorageType(input.dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const Factors<S> factors(&call.input(kAlpha), call.optional_input(kScaling), context);
    Scatter<S>(input.as<S>(), call.input(kIndex), call.input(kSource).as<S>(), factors,
               call.output(kOutput))
        .Run(context);
  });
  return {};
}

Status RunScaledIndexAddGrad(const Call& call, Context& context) {
  using namespace scaled_index_add;
  const Tensor& upstream = call.input(kUpstream);
  TF_FUSED_TRY(CheckIndex("index", call.input(kIndex), upstream.shape[0], context));
  WithStorageType(upstream.dtype,
                  [&](auto tag) { GatherScaled<TF_FUSED_TYPE_OF(tag)>(call, context); });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
