// The CUDA kernels of index_select_cat. The op gathers rows, and its gradient scatters them back.
// An index out of range gathers zeros.
#include "cc/core/cuda/kernels.h"
#include "cc/core/ops/index_select_cat/index_select_cat.h"
#include "cc/core/ops/scaled_index_add/cuda/scatter.cuh"

namespace tf_fused::cuda {
namespace {

template <class T>
void Gather(Rows<T> source, AnyArray index, Rows<T> output, Context& context) {
  const int64_t vectors = output.vectors_per_row();
  LaunchThreads(output.count * vectors, context, [=] __device__(int64_t i) {
    const int64_t row = i / vectors, at = i % vectors * kVectorSize<T>;
    output.Store(row, at, source.Load(index.Integer(row), at));
  });
}

// Calls visit(the tensor's rows, its index, its selected rows in `joined`) for each of `tensors`
// that is wanted.
template <class Visit>
void ForEachSelection(Span<Tensor> tensors, Span<Tensor> indices, const Tensor& joined,
                      const Visit& visit) {
  WithStorageType(joined.dtype, [&](auto element) {
    using T = decltype(element);
    int64_t start = 0;
    for (int i = 0; i < tensors.size(); ++i) {
      const auto whole = Rows<T>::Of(tensors[i]);
      const Rows<T> selected = {joined.data ? joined.as<T>() + start : nullptr,
                                indices[i].shape.dim(0), whole.size};
      if (tensors[i].wanted) visit(whole, indices[i], selected);
      start += selected.count * selected.size;
    }
  });
}

}  // namespace

Status RunIndexSelectCat(const Call& call, Context& context) {
  using namespace index_select_cat;
  ForEachSelection(call.inputs[kSources], call.inputs[kIndices], call.output(kOutput),
                   [&](auto source, const Tensor& index, auto selected) {
                     Gather(source, AnyArray::Of(&index), selected, context);
                   });
  return {};
}

Status RunIndexSelectCatGrad(const Call& call, Context& context) {
  using namespace index_select_cat;
  ForEachSelection(call.outputs[kDSources], call.inputs[kIndices], call.input(kUpstream),
                   [&](auto gradient, const Tensor& index, auto selected) {
                     Scatter({}, index, selected, {}, gradient, context);
                   });
  return {};
}

}  // namespace tf_fused::cuda
