// The CPU kernels of packing, unpacking and softmax on a block layout. A task takes some rows of
// blocks.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/cpu/simd/transcendental.h"
#include "cc/core/ops/block_layout/cpu/block_index.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using namespace block_layout;

// Where one row of elements lies in the dense tensor and in the packed one.
struct Row {
  // The row's offset in the dense tensor.
  int64_t dense;
  // Where the row starts in its first kept block. Its other parts follow one block apart.
  int64_t packed;
  Range entries;
};

// Calls visit(index, row, scratch) for every row. The scratch holds `scratch_size` of T.
template <class T, class Visit>
Status ForEachRow(const Call& call, const Tensor& packed, int64_t scratch_size, Context& context,
                  const Visit& visit) {
  const Layout layout(call);
  BlockIndex index(layout, false, context.arena);
  TF_FUSED_TRY(index.Build(context));
  const int64_t size = layout.block_size;
  const int64_t elements = Max(packed.shape.elements(), call.output(kOutput).shape.elements());
  if (elements == 0) return {};
  const Partition tasks = Partition::Into(packed.shape.DropLast(3).elements() * layout.rows,
                                          CeilDiv(elements, kElementsPerTask / 4));
  const auto run = [&](int64_t task, T* scratch) {
    for (int64_t line = tasks[task].begin; line < tasks[task].end; ++line) {
      const Range entries = index.EntriesOf(line % layout.rows);
      const int64_t block = line / layout.rows * layout.blocks + entries.begin;
      for (int64_t i = 0; i < size; ++i) {
        visit(index,
              Row{(line * size + i) * layout.columns * size, (block * size + i) * size, entries},
              scratch);
      }
    }
  };
  context.ParallelForWithScratch(
      tasks.count(), WorkersToWrite(context, elements, packed.dtype), [&](Arena& arena) {
        return Task{
            [&, scratch = arena.Take<T>(scratch_size)](int64_t task) { run(task, scratch); }};
      });
  return {};
}

Status CopyBlocks(const Call& call, bool packs, Context& context) {
  const Tensor& dense = packs ? call.input(kTensor) : call.output(kOutput);
  const Tensor& packed = packs ? call.output(kOutput) : call.input(kTensor);
  const int64_t size = Layout(call).block_size;
  const int64_t bytes = size * SizeOf(dense.dtype);
  return ForEachRow<char>(call, packed, 0, context, [&](const BlockIndex& index, Row row, char*) {
    char* line = static_cast<char*>(ElementAt(dense.data, dense.dtype, row.dense));
    if (!packs) CopyBytes(line, nullptr, index.width() * bytes, false);
    for (int64_t i = 0; i < row.entries.size(); ++i) {
      void* in_dense = line + index[row.entries.begin + i].across * bytes;
      void* in_packed = ElementAt(packed.data, packed.dtype, row.packed + i * size * size);
      CopyBytes(packs ? in_packed : in_dense, packs ? in_dense : in_packed, bytes, false);
    }
  });
}

// Calls step(offset in the packed tensor, number of lanes in use) for each vector of a row.
template <class T, class Step>
TF_FUSED_INLINE void ForEachVectorOfRow(const Row& row, int64_t size, const Step& step) {
  for (int64_t block = 0; block < row.entries.size(); ++block) {
    const int64_t start = row.packed + block * size * size;
    ForEachVector<T>(size,
                     [&](int64_t i, int64_t lanes) TF_FUSED_LAMBDA { step(start + i, lanes); });
  }
}

template <class S>
Status Softmax(const Call& call, Context& context) {
  using T = ComputeType<S>;
  const Layout layout(call);
  const int64_t size = layout.block_size;
  const S* logits = call.input(kTensor).as<S>();
  S* output = call.output(kOutput).as<S>();
  const auto softmax = [&](const BlockIndex&, Row row, T* scratch) {
    Vec<T> largest = Splat(-kInfinity<T>), total = {};
    T* end = scratch;
    ForEachVectorOfRow<T>(row, size, [&](int64_t at, int64_t lanes) TF_FUSED_LAMBDA {
      const Vec<T> x = SelectByBits(LowBits(lanes), Load(logits + at, lanes), Splat(-kInfinity<T>));
      largest = Larger(x, largest);
      Store(std::exchange(end, end + kLanes<T>), x);
    });
    const T shift = LargestLane(largest) == -kInfinity<T> ? 0 : LargestLane(largest);
    for (T* x = scratch; x < end; x += kLanes<T>) {
      Store(x, Exp(Load(x) - shift));
      total += Load(x);
    }
    // A row that is -inf throughout gives zeros, as in attention.
    const T factor = SumOfLanes(total) == 0 ? 0 : 1 / SumOfLanes(total);
    ForEachVectorOfRow<T>(row, size, [&](int64_t at, int64_t lanes) TF_FUSED_LAMBDA {
      Store(output + at, Load(std::exchange(scratch, scratch + kLanes<T>)) * factor, lanes);
    });
  };
  const int64_t longest = Min(layout.columns, layout.blocks) * RoundUp(size, kLanes<T>);
  return ForEachRow<T>(call, call.input(kTensor), longest, context, softmax);
}

template <class S>
Status SoftmaxGradient(const Call& call, Context& context) {
  using T = ComputeType<S>;
  const int64_t size = Layout(call).block_size;
  const S* weights = call.input(kTensor).as<S>();
  const S* upstream = call.input(kUpstream).as<S>();
  S* gradient = call.output(kOutput).as<S>();
  return ForEachRow<T>(call, call.input(kTensor), 0, context, [&](const BlockIndex&, Row row, T*) {
    Vec<T> dot = {};
    ForEachVectorOfRow<T>(row, size, [&](int64_t at, int64_t lanes) TF_FUSED_LAMBDA {
      dot = Fma(Load(weights + at, lanes), Load(upstream + at, lanes), dot);
    });
    const T mean = SumOfLanes(dot);
    ForEachVectorOfRow<T>(row, size, [&](int64_t at, int64_t lanes) TF_FUSED_LAMBDA {
      Store(gradient + at, Load(weights + at, lanes) * (Load(upstream + at, lanes) - mean), lanes);
    });
  });
}

}  // namespace

Status RunBlockPack(const Call& call, Context& context) { return CopyBlocks(call, true, context); }
Status RunBlockUnpack(const Call& call, Context& context) {
  return CopyBlocks(call, false, context);
}

Status RunBlockSoftmax(const Call& call, Context& context) {
  return WithStorageType(call.input(kTensor).dtype,
                         [&](auto tag) { return Softmax<TF_FUSED_TYPE_OF(tag)>(call, context); });
}

Status RunBlockSoftmaxGrad(const Call& call, Context& context) {
  if (!call.wanted_output(kOutput)) return {};
  return WithStorageType(call.input(kTensor).dtype, [&](auto tag) {
    return SoftmaxGradient<TF_FUSED_TYPE_OF(tag)>(call, context);
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
