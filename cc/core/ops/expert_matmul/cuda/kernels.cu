// Runs expert_matmul on the CUDA product kernel, with the slots grouped by expert. In the terms of
// cuda/product.cuh, the slots are the ragged rows of y and dx, and the ragged depth of dkernels and
// dbiases.
//
// A device cannot raise an error, so a slot whose index is out of range is put in no group. Its row
// of y is zeros, and it adds to no gradient.
#include <utility>

#include "cc/core/cuda/kernels.h"
#include "cc/core/cuda/product.cuh"
#include "cc/core/cuda/warp.cuh"
#include "cc/core/ops/expert_matmul/expert_matmul.h"

namespace tf_fused::cuda {
namespace {

using namespace expert_matmul;

// About how many elements a result needs for its tiles to fill a card.
constexpr int64_t kEnoughResults = kEnoughBlocks / 2 * 128 * 128;

// One of the two dimensions of an expert's kernel: the channels of x, or the outputs.
struct Side {
  int64_t size;
  // The stride of this dimension in a kernel.
  int64_t stride;
  // How many slots share a row in the tensor that has this dimension, which is x or y.
  int64_t slots_per_row;
};

struct Experts {
  Experts(const Call& call, const Problem& problem, Context& context)
      : index(AnyArray::Of(&call.input(kIndex))),
        groups(Groups::Of(call.input(kIndex), problem.experts, context)),
        kernels(AnyArray::Of(&call.input(kKernels))),
        channels{problem.channels, problem.transposed ? 1 : problem.outputs, problem.slots_per_row},
        outputs{problem.outputs, problem.transposed ? problem.channels : 1, 1} {}

  // The expert of a slot, or -1 if its index is out of range.
  TF_FUSED_DEVICE int64_t Of(int64_t slot) const {
    const int64_t expert = index.Integer(slot);
    return 0 <= expert && expert < groups.count ? expert : -1;
  }

  AnyArray index;
  Groups groups;
  AnyArray kernels;
  Side channels, outputs;
};

// A product that multiplies each slot's row by its expert's kernel, from one side to the other.
struct RowProduct {
  AnyArray source;
  Side from, to;
  // `biases.data` is null if there are none.
  AnyArray biases;
  AnyArray result;
};

ProductPlan RaggedPlan(const Product& product, Ragged ragged, Groups groups, int64_t step) {
  ProductPlan plan(product);
  plan.ragged = ragged;
  plan.groups = groups;
  plan.groups.step = step;
  plan.matrices_per_batch = plan.groups.pieces();
  return plan;
}

// Plans the product for these columns of the result. Each piece of a group is one tile high, so
// that blocks have equal work however uneven the routing is.
ProductPlan PlanRows(const Experts& experts, const RowProduct& product, Range columns) {
  const auto& [source, from, to, biases, result] = product;
  const int64_t height = TileSide(experts.groups.positions / experts.groups.count);
  Contraction loops;
  loops.rows.push_back({height, {from.size, 0, to.size}});
  loops.columns.push_back({columns.size(), {0, to.stride, 1}});
  loops.depth.push_back({from.size, {1, from.stride, 0}});
  // The pointer is null in the counting run, and must then not be offset.
  const char* kernels = experts.kernels.As<char>();
  if (kernels) kernels += columns.begin * to.stride * SizeOf(result.dtype);
  ProductPlan plan = RaggedPlan({loops, source.data, kernels, result.data, biases.data},
                                Ragged::kRows, experts.groups, height);
  plan.block_stride[kB] = from.size * to.size;
  plan.positions_per_step[kA] = from.slots_per_row;
  return plan;
}

// Writes zeros to the rows of the slots whose index is out of range. One warp takes each slot.
void ClearRowsWithoutExpert(const Experts& experts, const RowProduct& product, Context& context) {
  LaunchThreads(experts.groups.positions * kWarpSize, context, [=] __device__(int64_t thread) {
    const int64_t slot = thread / kWarpSize, width = product.to.size;
    if (experts.Of(slot) >= 0) return;
    for (int64_t i = Lane(); i < width; i += kWarpSize) product.result.Store(slot * width + i, 0);
  });
}

// Adds up `sums`, which is [parts, slots, columns], and the biases into some columns of the result.
void AddSlots(const Experts& experts, const RowProduct& product, Range columns, const float* sums,
              int64_t parts, Context& context) {
  const int64_t slots = experts.groups.positions, sharing = product.to.slots_per_row;
  const int64_t width = columns.size();
  LaunchThreads(slots / sharing * width, context, [=] __device__(int64_t i) {
    const int64_t row = i / width, column = columns.begin + i % width;
    float sum = 0;
    for (int64_t slot = row * sharing; slot < (row + 1) * sharing; ++slot) {
      const int64_t expert = experts.Of(slot);
      if (expert < 0) continue;
      for (int64_t part = 0; part < parts; ++part) {
        sum += sums[(part * slots + slot) * width + i % width];
      }
      if (product.biases.data) sum += product.biases.Real(expert * product.to.size + column);
    }
    product.result.Store(row * product.to.size + column, sum);
  });
}

void MultiplyRows(const Experts& experts, const RowProduct& product, Context& context) {
  const int64_t slots = experts.groups.positions, sharing = product.to.slots_per_row;
  const int64_t width = product.to.size;
  // Slots that share a row of the result each leave their term of it in scratch. Taking a few
  // columns in each pass keeps that scratch about as large as the result.
  const Partition passes = Partition::AtMost(
      width, Max(CeilDiv(width, sharing), kEnoughResults / slots), TileSide(width));
  for (int64_t pass = 0; pass < passes.count(); ++pass) {
    const ProductPlan plan = PlanRows(experts, product, passes[pass]);
    // In decoding most piece numbers are gaps, and at most `slots` of them have work.
    const int64_t tiles = Min(plan.matrices(), slots) * TilesAlong(plan.columns());
    const int64_t parts = PartsForTiles(tiles, product.from.size);
    if (parts == 1 && sharing == 1) {
      LaunchTiles(plan, parts, nullptr, product.result.dtype, context);
      ClearRowsWithoutExpert(experts, product, context);
    } else {
      const Arena::Scope scope(context.arena);
      float* sums = context.arena.Take<float>(parts * slots, plan.columns());
      LaunchTiles(plan, parts, sums, product.result.dtype, context);
      AddSlots(experts, product, passes[pass], sums, parts, context);
    }
  }
}

// Adds up `sums`, which is [long pieces, rows, columns], into the results of the experts that were
// cut into several pieces.
void AddLongPieces(const ProductPlan& plan, const float* sums, AnyArray result, Context& context) {
  const Groups groups = plan.groups;
  const int64_t columns = plan.columns(), size = plan.rows() * columns;
  LaunchThreads(groups.spans() * size, context, [=] __device__(int64_t thread) {
    const int64_t group = groups.LongGroupIn(thread / size), i = thread % size;
    if (group < 0) return;
    const Range entries = groups.inverse.EntriesOf(group);
    const int64_t last = groups.LongPieceAt(entries.end - 1);
    float sum = 0;
    for (int64_t piece = groups.LongPieceAt(entries.begin); piece <= last; ++piece) {
      sum += sums[piece * size + i];
    }
    result.Store(group * size + i, sum);
  });
}

// A tensor with one row for every `slots_per_row` slots.
struct SlotRows {
  const void* data;
  int64_t width;
  // The stride from one row to the next. It is 0 if all slots read the same row.
  int64_t stride;
  int64_t slots_per_row;
};

// result[expert] = the sum over its slots of the outer product of their rows of a and b. An expert
// with many slots is cut into pieces, so that even one that has all of them fills the card.
void SumOuterProducts(const Groups& groups, SlotRows a, SlotRows b, const Tensor& result,
                      Context& context) {
  const int64_t parts = PartsForTiles(TilesAlong(a.width) * TilesAlong(b.width), groups.positions);
  Contraction loops;
  loops.rows.push_back({a.width, {1, 0, b.width}});
  loops.columns.push_back({b.width, {0, 1, 1}});
  loops.depth.push_back({1, {a.stride, b.stride, 0}});
  ProductPlan plan = RaggedPlan({loops, a.data, b.data, result.data}, Ragged::kDepth, groups,
                                CeilDiv(groups.positions, parts));
  plan.block_stride[kC] = a.width * b.width;
  plan.positions_per_step[kA] = a.slots_per_row;
  plan.positions_per_step[kB] = b.slots_per_row;
  const Arena::Scope scope(context.arena);
  float* sums = context.arena.Take<float>(plan.groups.long_pieces(), a.width * b.width);
  LaunchTiles(plan, 1, sums, result.dtype, context);
  AddLongPieces(plan, sums, AnyArray::Of(&result), context);
}

}  // namespace

Status RunExpertMatmul(const Call& call, Context& context) {
  const Problem problem(call);
  if (problem.has_nothing_to_sum) return ZeroOutputs(call, context);
  const Experts experts(call, problem, context);
  MultiplyRows(experts,
               {AnyArray::Of(&call.input(kX)), experts.channels, experts.outputs,
                AnyArray::Of(call.optional_input(kBiases)), AnyArray::Of(&call.output(kY))},
               context);
  return {};
}

Status RunExpertMatmulGrad(const Call& call, Context& context) {
  const Problem problem(call);
  if (problem.has_nothing_to_sum) return ZeroOutputs(call, context);
  const Experts experts(call, problem, context);
  const AnyArray upstream = AnyArray::Of(&call.input(kUpstream));
  const SlotRows dy = {upstream.data, problem.outputs, problem.outputs, 1};
  if (const Tensor* dbiases = call.wanted_output(kDBiases)) {
    const SlotRows ones = {MakeOne(upstream.dtype, context), 1, 0, 1};
    SumOuterProducts(experts.groups, ones, dy, *dbiases, context);
  }
  if (problem.channels == 0) return {};
  if (const Tensor* dx = call.wanted_output(kDX)) {
    MultiplyRows(experts, {upstream, experts.outputs, experts.channels, {}, AnyArray::Of(dx)},
                 context);
  }
  if (const Tensor* dkernels = call.wanted_output(kDKernels)) {
    SlotRows a = {call.input(kX).data, problem.channels, problem.channels, problem.slots_per_row};
    SlotRows b = dy;
    if (problem.transposed) std::swap(a, b);
    SumOuterProducts(experts.groups, a, b, *dkernels, context);
  }
  return {};
}

}  // namespace tf_fused::cuda
