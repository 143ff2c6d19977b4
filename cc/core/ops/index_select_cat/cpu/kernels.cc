// The CPU kernels of index_select_cat. The op copies rows bit for bit, and its gradient scatters
// them back.
#include "cc/core/cpu/kernels.h"
#include "cc/core/ops/index_select_cat/index_select_cat.h"
#include "cc/core/ops/scaled_index_add/cpu/scatter.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

Status CheckIndices(const Call& call, Span<Tensor> sources, Context& context) {
  for (int i = 0; i < sources.size(); ++i) {
    TF_FUSED_TRY(CheckIndex(Entry{"indices", i}, call.inputs[index_select_cat::kIndices][i],
                            sources[i].shape[0], context));
  }
  return {};
}

}  // namespace

Status RunIndexSelectCat(const Call& call, Context& context) {
  using namespace index_select_cat;
  const Span<Tensor> sources = call.inputs[kSources];
  TF_FUSED_TRY(CheckIndices(call, sources, context));
  const Tensor& output = call.output(kOutput);
  const DType dtype = output.dtype;
  const bool stream = WorthStreaming(output);
  const Partition pieces = {output.shape[0], kElementsPerTask};
  context.ParallelFor(
      pieces.count(), WorkersToWrite(context, pieces.total, dtype), [&](int64_t task) {
        int64_t start = 0;
        for (int i = 0; i < sources.size() && start < pieces[task].end; ++i) {
          const Tensor& index = call.inputs[kIndices][i];
          const int64_t row_size = RowSize(sources[i]);
          const int64_t selected = index.shape[0] * row_size;
          const Range own = {Max(pieces[task].begin - start, 0),
                             Min(pieces[task].end - start, selected)};
          const auto copy = [&](int64_t entry, Range columns) {
            const int64_t from = index.IntegerAt(entry) * row_size + columns.begin;
            CopyBytes(ElementAt(output.data, dtype, start + entry * row_size + columns.begin),
                      ElementAt(sources[i].data, dtype, from), columns.size() * SizeOf(dtype),
                      stream);
          };
          if (own.size() > 0) ForEachRowIn(own, row_size, copy);
          start += selected;
        }
        FinishStreaming();
      });
  return {};
}

Status RunIndexSelectCatGrad(const Call& call, Context& context) {
  using namespace index_select_cat;
  const Span<Tensor> gradients = call.outputs[kDSources];
  TF_FUSED_TRY(CheckIndices(call, gradients, context));
  WithStorageType(call.input(kUpstream).dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const Factors<S> ones(nullptr, nullptr, context);
    const S* upstream = call.input(kUpstream).as<S>();
    for (int i = 0; i < gradients.size(); ++i) {
      const Tensor& index = call.inputs[kIndices][i];
      if (gradients[i].wanted)
        Scatter<S>(nullptr, index, upstream, ones, gradients[i]).Run(context);
      if (upstream) upstream += index.shape[0] * RowSize(gradients[i]);
    }
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
