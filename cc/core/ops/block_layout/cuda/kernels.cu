// The CUDA kernels of packing, unpacking and softmax on a block layout.
#include "cc/core/cuda/exponential.cuh"
#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/storage.cuh"
#include "cc/core/cuda/warp.cuh"
#include "cc/core/ops/block_layout/cuda/block_index.cuh"

namespace tf_fused::cuda {
namespace {

using namespace block_layout;

// The sizes of a layout, and its index by rows.
struct Blocks {
  Blocks(const Layout& layout, Context& context)
      : size(layout.block_size),
        count(layout.blocks),
        rows(layout.rows),
        columns(layout.columns),
        index(BlockIndex::Build(layout, false, context)) {}

  int64_t size, count, rows, columns;
  BlockIndex index;
};

// Fills `output` in runs of `width` elements. It copies each run from the address that source(run)
// returns, or writes zeros if that is null.
template <class T, class Source>
void CopyRuns(const Tensor& output, int64_t width, Context& context, const Source& source) {
  const int64_t vectors = CeilDiv(width, kVectorSize<T>);
  T* to = output.as<T>();
  LaunchThreads(output.shape.elements() / width * vectors, context, [=] __device__(int64_t i) {
    const int64_t run = i / vectors, at = i % vectors * kVectorSize<T>;
    const T* from = source(run);
    const auto vector = from ? Vector<T>::Load(from + at, width - at) : Vector<T>();
    vector.Store(to + run * width + at, width - at);
  });
}

template <class T>
struct PackedRunSource {
  TF_FUSED_DEVICE const T* operator()(int64_t run) const {
    const int64_t block = run / blocks.size;
    const BlockIndex::Entry entry = blocks.index.entries[block % blocks.count];
    const int64_t line = block / blocks.count * blocks.rows + entry.line;
    const int64_t row = line * blocks.size + run % blocks.size;
    return dense + (row * blocks.columns + entry.across) * blocks.size;
  }

  Blocks blocks;
  const T* dense;
};

template <class T>
struct DenseRunSource {
  TF_FUSED_DEVICE const T* operator()(int64_t run) const {
    const int64_t row = run / blocks.columns, line = row / blocks.size;
    const int64_t block =
        blocks.index.block_at[line % blocks.rows * blocks.columns + run % blocks.columns];
    if (block == BlockIndex::kAbsent) return nullptr;
    const int64_t first_row = (line / blocks.rows * blocks.count + block) * blocks.size;
    return packed + (first_row + row % blocks.size) * blocks.size;
  }

  Blocks blocks;
  const T* packed;
};

template <template <class> class Source>
Status CopyBlocks(const Call& call, Context& context) {
  const Blocks blocks(Layout(call), context);
  WithStorageType(call.input(kTensor).dtype, [&](auto element) {
    using T = decltype(element);
    CopyRuns<T>(call.output(kOutput), blocks.size, context,
                Source<T>{blocks, call.input(kTensor).as<T>()});
  });
  return {};
}

// Where one row of the dense matrix lies in the packed tensor. One warp works on each row.
template <class T>
struct PackedRow {
  TF_FUSED_DEVICE PackedRow(const Blocks& blocks, int64_t row) : size(blocks.size) {
    const int64_t line = row / size;
    const Range entries = blocks.index.EntriesOf(line % blocks.rows);
    start = ((line / blocks.rows * blocks.count + entries.begin) * size + row % size) * size;
    kept = entries.size();
  }

  // Calls visit(offset, elements left in its block's row) for this lane's share of the vectors.
  template <class Visit>
  TF_FUSED_DEVICE void ForEachVector(const Visit& visit) const {
    const int64_t per_block = CeilDiv(size, kVectorSize<T>);
    for (int64_t i = Lane(); i < kept * per_block; i += kWarpSize) {
      const int64_t at = i % per_block * kVectorSize<T>;
      visit(start + i / per_block * size * size + at, size - at);
    }
  }

  int64_t size, start, kept;
};

int64_t RowCount(const Blocks& blocks, const Tensor& packed) {
  return blocks.count ? packed.shape.DropLast(3).elements() * blocks.rows * blocks.size : 0;
}

// Takes the softmax of each row in three passes, of which the last two find the row in the cache.
template <class T>
void Softmax(const Blocks& blocks, const Call& call, Context& context) {
  const T* logits = call.input(kTensor).as<T>();
  T* output = call.output(kOutput).as<T>();
  const int64_t threads = RowCount(blocks, call.input(kTensor)) * kWarpSize;
  LaunchThreads(threads, context, [=] __device__(int64_t thread) {
    const PackedRow<T> row(blocks, thread / kWarpSize);
    const auto for_each_logit = [&](const auto& visit) {
      row.ForEachVector([&](int64_t at, int64_t count) {
        const auto x = Vector<T>::Load(logits + at, count);
        TF_FUSED_UNROLL
        for (int k = 0; k < kVectorSize<T>; ++k) visit(k < count ? x[k] : -INFINITY);
      });
    };
    float largest = -INFINITY, total = 0;
    for_each_logit([&](float logit) { largest = fmaxf(largest, logit); });
    const float shift = ShiftFor(MaxAcross(kWarpSize, largest));
    for_each_logit([&](float logit) { total += ShiftedExp(logit, shift); });
    const float inverse = InverseOrZero(SumAcross(kWarpSize, total));
    row.ForEachVector([&](int64_t at, int64_t count) {
      const auto x = Vector<T>::Load(logits + at, count);
      const auto weight = [&](int k) { return ShiftedExp(x[k], shift) * inverse; };
      Vector<T>::Of(weight).Store(output + at, count);
    });
  });
}

template <class T>
void SoftmaxGradient(const Blocks& blocks, const Call& call, Context& context) {
  const T* weights = call.input(kTensor).as<T>();
  const T* upstream = call.input(kUpstream).as<T>();
  T* gradient = call.output(kOutput).as<T>();
  const int64_t threads = RowCount(blocks, call.input(kTensor)) * kWarpSize;
  LaunchThreads(threads, context, [=] __device__(int64_t thread) {
    const PackedRow<T> row(blocks, thread / kWarpSize);
    float dot = 0;
    row.ForEachVector([&](int64_t at, int64_t count) {
      const auto w = Vector<T>::Load(weights + at, count),
                 u = Vector<T>::Load(upstream + at, count);
      TF_FUSED_UNROLL
      for (int k = 0; k < kVectorSize<T>; ++k) dot = fmaf(w[k], u[k], dot);
    });
    const float mean = SumAcross(kWarpSize, dot);
    row.ForEachVector([&](int64_t at, int64_t count) {
      const auto w = Vector<T>::Load(weights + at, count),
                 u = Vector<T>::Load(upstream + at, count);
      Vector<T>::Of([&](int k) { return w[k] * (u[k] - mean); }).Store(gradient + at, count);
    });
  });
}

}  // namespace

Status RunBlockPack(const Call& call, Context& context) {
  return CopyBlocks<PackedRunSource>(call, context);
}

Status RunBlockUnpack(const Call& call, Context& context) {
  return CopyBlocks<DenseRunSource>(call, context);
}

Status RunBlockSoftmax(const Call& call, Context& context) {
  const Blocks blocks(Layout(call), context);
  WithStorageType(call.input(kTensor).dtype,
                  [&](auto element) { Softmax<decltype(element)>(blocks, call, context); });
  return {};
}

Status RunBlockSoftmaxGrad(const Call& call, Context& context) {
  if (!call.wanted_output(kOutput)) return {};
  const Blocks blocks(Layout(call), context);
  WithStorageType(call.input(kTensor).dtype,
                  [&](auto element) { SoftmaxGradient<decltype(element)>(blocks, call, context); });
  return {};
}

}  // namespace tf_fused::cuda
