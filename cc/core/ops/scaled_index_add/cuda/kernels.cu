// The CUDA kernels of scaled_index_add. The op scatters rows, and its gradient gathers them. An
// index out of range gathers zeros.
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/split_sum.cuh"
#include "cc/core/cuda/warp.cuh"
#include "cc/core/ops/scaled_index_add/cuda/scatter.cuh"

namespace tf_fused::cuda {
namespace {

// Computes dsource = factors * upstream[index] and dscaling = alpha * sum(source * upstream[index])
// in one pass. It sees the source as lines of `width` elements, and a block takes some columns of
// some lines.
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
  // How many threads work side by side on one line.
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
  if (call.input(scaled_index_add::kSource).shape.elements() == 0)
    return ZeroOutputs(call, context);
  WithStorageType(call.input(scaled_index_add::kUpstream).dtype,
                  [&](auto element) { LaunchScatterGradient<decltype(element)>(call, context); });
  return {};
}

}  // namespace tf_fused::cuda
