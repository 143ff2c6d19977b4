// Gather and scatter of rows, 16 bytes for each thread. Nothing can raise on a device, so an index
// out of range gathers zeros and scatters nothing.
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/cuda/warp.cuh"
#include "cc/core/ops/index_select_cat/index_select_cat.h"
#include "cc/core/ops/scaled_index_add/cuda/inverse_index.cuh"
#include "cc/core/ops/scaled_index_add/scaled_index_add.h"

namespace tf_fused::cuda {
namespace {

template <class T>
struct Rows {
  static Rows Of(const Tensor& tensor) {
    return {tensor.as<T>(), tensor.shape.dim(0), tensor.shape.DropFirst(1).elements()};
  }
  constexpr int64_t vectors_per_row() const { return CeilDiv(size, kVectorSize<T>); }

  // Up to `limit` elements. A row that does not exist is zeros.
  TF_FUSED_DEVICE Vector<T> Load(int64_t row, int64_t at, int64_t limit = kVectorSize<T>) const {
    if (row < 0 || row >= count) return {};
    return Vector<T>::Load(data + row * size + at, Min(limit, size - at));
  }
  TF_FUSED_DEVICE void Store(int64_t row, int64_t at, Vector<T> vector,
                             int64_t limit = kVectorSize<T>) const {
    vector.Store(data + row * size + at, Min(limit, size - at));
  }

  T* data;
  int64_t count;
  int64_t size;
};

// alpha * scaling, along a row in which the scaling repeats.
template <class T>
struct Factors {
  static Factors Of(const Call& call) {
    const Tensor* scaling = call.optional_input(scaled_index_add::kScaling);
    return {AnyArray::Of(&call.input(scaled_index_add::kAlpha)), DataOf<T>(scaling),
            scaling ? scaling->shape.dim(0) : 0};
  }

  TF_FUSED_DEVICE void Load(int64_t at, float (&factors)[kVectorSize<T>]) const {
    Vector<T> scales = {};
    if (scaling) {
      at %= period;
      scales = at + kVectorSize<T> <= period
                   ? Vector<T>::Load(scaling + at, kVectorSize<T>)
                   : Vector<T>::Of([&](int k) { return scaling[(at + k) % period]; });
    }
    const float common = alpha.data ? alpha.Real(0) : 1;
    TF_FUSED_UNROLL
    for (int k = 0; k < kVectorSize<T>; ++k) factors[k] = scaling ? common * scales[k] : common;
  }

  // Either may be absent.
  AnyArray alpha;
  const T* scaling;
  int64_t period;
};

template <class T>
void Gather(Rows<T> source, AnyArray index, Rows<T> output, Context& context) {
  const int64_t vectors = output.vectors_per_row();
  LaunchThreads(output.count * vectors, context, [=] __device__(int64_t i) {
    const int64_t row = i / vectors, at = i % vectors * kVectorSize<T>;
    output.Store(row, at, source.Load(index.Integer(row), at));
  });
}

// output = input + factors * the rows of source that name it, in one pass over the output. `input`
// may be `output`, or have no rows.
template <class T>
void Scatter(Rows<T> input, const Tensor& index, Rows<T> source, Factors<T> factors, Rows<T> output,
             Context& context) {
  const int64_t vectors = output.vectors_per_row();
  if (vectors == 0) return;
  const Arena::Scope scope(context.arena);
  const InverseIndex inverse = InverseIndex::Build(index, output.count, context);
  LaunchThreads(output.count * vectors, context, [=] __device__(int64_t i) {
    const int64_t row = i / vectors, at = i % vectors * kVectorSize<T>;
    const Range entries = inverse.EntriesOf(row);
    if (entries.size() == 0 && input.data == output.data) return;
    const Vector<T> start = input.Load(row, at);
    if (entries.size() == 0) return output.Store(row, at, start);
    float sums[kVectorSize<T>] = {}, factor[kVectorSize<T>];
    factors.Load(at, factor);
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const Vector<T> term = source.Load(inverse.entries[entry].position, at);
      TF_FUSED_UNROLL
      for (int k = 0; k < kVectorSize<T>; ++k) sums[k] += term[k];
    }
    output.Store(row, at, Vector<T>::Of([&](int k) { return fmaf(factor[k], sums[k], start[k]); }));
  });
}

// dsource = factors * upstream[index], and dscaling = alpha * sum(source * upstream[index]), in one
// pass. The source is seen as lines of `width`, and a block owns some columns of some lines.
template <class T>
struct ScatterGradient {
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;
  static constexpr int kSize = kVectorSize<T>;
  struct Shared {
    float sums[kSize][kThreads];
  };

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const int64_t part = block / column_blocks;
    const int64_t column = (block % column_blocks * lanes + ThreadIndex() % lanes) * kSize;
    const int64_t lines_per_row = source.size / width, count = width - column;
    float factor[kSize], sums[kSize] = {};
    factors.Load(column, factor);
    for (int64_t line = lines[part].begin + ThreadIndex() / lanes; line < lines[part].end;
         line += kThreads / lanes) {
      const int64_t row = line / lines_per_row, at = line % lines_per_row * width + column;
      const int64_t target = index.Integer(row);
      const Vector<T> gathered = upstream.Load(target, at, count);
      const bool adds = dscaling.size > 0 && 0 <= target && target < upstream.count;
      const Vector<T> x = adds ? source.Load(row, at, count) : Vector<T>();
      TF_FUSED_UNROLL
      for (int k = 0; k < kSize; ++k) sums[k] = fmaf(gathered[k], x[k], sums[k]);
      if (!dsource.data) continue;
      dsource.Store(row, at, Vector<T>::Of([&](int k) { return factor[k] * gathered[k]; }), count);
    }
    if (dscaling.size == 0) return;

    TF_FUSED_UNROLL
    for (int k = 0; k < kSize; ++k) shared.sums[k][ThreadIndex()] = sums[k];
    SyncBlock();
    if (ThreadIndex() >= lanes) return;
    TF_FUSED_UNROLL
    for (int k = 0; k < kSize; ++k) {
      for (int i = ThreadIndex() + lanes; i < kThreads; i += lanes) sums[k] += shared.sums[k][i];
      sums[k] *= factors.alpha.Real(0);
    }
    dscaling.StoreVector<T>(part, column, sums, count);
  }

  Rows<T> upstream, source, dsource;
  AnyArray index;
  Factors<T> factors;
  int64_t width;
  // Side by side on one line.
  int lanes;
  int64_t column_blocks;
  Partition lines;
  SplitSum dscaling;
};

template <class T>
void LaunchScatterGradient(const Call& call, Context& context) {
  using namespace scaled_index_add;
  using Kernel = ScatterGradient<T>;
  const auto source = Rows<T>::Of(call.input(kSource));
  if (source.count * source.size == 0) return FillWithZeros(call.wanted_output(kDScaling), context);
  const auto factors = Factors<T>::Of(call);
  const int64_t width = factors.period ? factors.period : source.size;
  const int lanes = LanesFor(CeilDiv(width, kVectorSize<T>));
  const int64_t column_blocks = CeilDiv(width, lanes * kVectorSize<T>);
  const int64_t line_count = source.count * source.size / width;
  // Several blocks fit on a multiprocessor, and it takes them all to keep the memory busy.
  const int64_t parts = CeilDiv(4 * kEnoughBlocks, column_blocks);
  const Partition lines = Partition::Into(line_count, parts, 4 * Kernel::kThreads / lanes);
  const SplitSum dscaling(call.wanted_output(kDScaling), lines.count(), context);
  const Rows<T> dsource = {DataOf<T>(call.wanted_output(kDSource)), source.count, source.size};
  Launch(
      Kernel{Rows<T>::Of(call.input(kUpstream)), source, dsource, AnyArray::Of(&call.input(kIndex)),
             factors, width, lanes, column_blocks, lines, dscaling},
      column_blocks * lines.count(), context);
  dscaling.Finish(context);
}

// Calls visit(its rows, its index, its rows in `joined`) for each wanted one of `tensors`.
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

Status RunScaledIndexAdd(const Call& call, Context& context) {
  using namespace scaled_index_add;
  WithStorageType(call.input(kInput).dtype, [&](auto element) {
    using T = decltype(element);
    Scatter(Rows<T>::Of(call.input(kInput)), call.input(kIndex), Rows<T>::Of(call.input(kSource)),
            Factors<T>::Of(call), Rows<T>::Of(call.output(kOutput)), context);
  });
  return {};
}

Status RunScaledIndexAddGrad(const Call& call, Context& context) {
  WithStorageType(call.input(scaled_index_add::kUpstream).dtype,
                  [&](auto element) { LaunchScatterGradient<decltype(element)>(call, context); });
  return {};
}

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
