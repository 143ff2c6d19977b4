// Prepares the inputs of the attention kernels, which includes packing the mask into bits.
#include "cc/core/ops/attention/cuda/inputs.cuh"

#include <algorithm>

#include "cc/core/cuda/card.h"
#include "cc/core/cuda/warp.cuh"
#include "cc/core/ops/attention/dropout.h"

namespace tf_fused::cuda {
namespace {

LogitTerm Describe(const attention::LogitTerm& term, const attention::Problem& problem) {
  const Shape strides = term.leading_strides.Append({term.head_stride});
  uint32_t own_axes = 0;
  for (int i = 0; i < strides.rank(); ++i) own_axes |= uint32_t{strides.dim(-1 - i) != 0} << i;
  const int64_t slice_size =
      (term.query_stride ? problem.queries : 1) * (term.key_stride ? problem.keys : 1);
  return {AnyArray::Of(term.tensor), own_axes, slice_size, term.query_stride, term.key_stride};
}

// Like Describe, for an optional tensor whose last axis is not an axis of the logits.
LogitTerm DescribeRows(const attention::LogitTerm& term, const attention::Problem& problem) {
  if (!term.tensor) return {};
  LogitTerm described = Describe(term, problem);
  described.slice_stride = term.tensor->shape.dim(-1);
  return described;
}

// Launches a kernel that finds the least and the greatest segment id among every 64 keys.
const Range* BoundIds(const Tensor& tensor, Context& context) {
  const AnyArray ids = AnyArray::Of(&tensor);
  const int64_t keys = tensor.shape.dim(-1), words = CeilDiv(keys, 64);
  const int64_t total = tensor.shape.elements() / keys * words;
  Range* bounds = context.arena.Take<Range>(total);
  LaunchThreads(total, context, [=] __device__(int64_t word) {
    const int64_t first = word % words * 64, start = word / words * keys + first;
    Range found = {ids.Integer(start), ids.Integer(start)};
    for (int i = 1; i < Min(64, keys - first); ++i) {
      found = {Min(found.begin, ids.Integer(start + i)), Max(found.end, ids.Integer(start + i))};
    }
    bounds[word] = found;
  });
  return bounds;
}

// Launches a kernel that packs the mask into one bit for each key. A mask that broadcasts along the
// keys becomes one word for each row, of all ones or all zeros.
LogitTerm PackMask(const attention::Problem& problem, Context& context) {
  const LogitTerm mask = Describe(problem.mask, problem);
  const int64_t length = mask.key_stride ? problem.keys : 1;
  const int64_t words = CeilDiv(length, 64);
  const int64_t total = problem.mask.tensor->shape.elements() / length * words;
  uint64_t* packed = context.arena.Take<uint64_t>(total);
  LaunchThreads(total * kWarpSize, context, [=] __device__(int64_t thread) {
    const int64_t word = thread / kWarpSize;
    const uint8_t* row = mask.array.As<uint8_t>() + word / words * length;
    const auto half = [&](int64_t first) -> uint64_t {
      const int64_t key = (first + Lane()) * mask.key_stride;
      return OrAcrossWarp(uint32_t{key < length && row[key]} << Lane());
    };
    const uint64_t low = half(word % words * 64), high = half(word % words * 64 + 32);
    if (Lane() == 0) packed[word] = high << 32 | low;
  });
  return {{packed},
          mask.own_axes,
          mask.slice_stride / length * words,
          mask.query_stride ? words : 0,
          mask.key_stride};
}

}  // namespace

Status CheckHeadSizes(const attention::Problem& problem) {
  TF_FUSED_REQUIRE(Max(problem.key_size, problem.value_size) <= attention::kMaxGpuHeadSize,
                   "key and value have head sizes ", problem.key_size, " and ", problem.value_size,
                   ", but on a GPU the limit is ", attention::kMaxGpuHeadSize, kWayOut);
  return {};
}

AttentionInputs::AttentionInputs(const Call& call, const attention::Problem& problem,
                                 Context& context)
    : slices(problem.batches * problem.heads),
      heads(problem.heads),
      group(problem.group),
      queries(problem.queries),
      keys(problem.keys),
      query(HeadTensor::Of(&call.input(attention::kQuery))),
      key(HeadTensor::Of(&call.input(attention::kKey))),
      value(HeadTensor::Of(&call.input(attention::kValue))),
      scale(static_cast<float>(problem.scale)),
      soft_cap(static_cast<float>(problem.soft_cap)),
      window(problem.window),
      query_offset(AnyArray::Of(problem.query_offset)),
      query_offset_stride(problem.query_offset && problem.query_offset->shape.rank() > 0),
      seed(AnyArray::Of(problem.seed)),
      dropout_threshold(dropout::Threshold(problem.dropout_rate)),
      dropout_factor(static_cast<float>(1 / (1 - problem.dropout_rate))),
      mask(problem.mask.tensor && keys > 0 ? PackMask(problem, context) : LogitTerm()),
      query_ids(DescribeRows(problem.query_ids, problem)),
      key_ids(DescribeRows(problem.key_ids, problem)),
      relative_bias(DescribeRows(problem.relative_bias, problem)),
      query_mask(DescribeRows(problem.query_mask, problem)),
      table_size(problem.table_size),
      id_bounds(problem.key_ids.tensor && keys > 0 ? BoundIds(*problem.key_ids.tensor, context)
                                                   : nullptr),
      sinks(AnyArray::Of(problem.sinks.tensor)),
      hiding(problem.hiding),
      ceiling(DataOf<float>(problem.ceiling)),
      skips_blind_rows(problem.hiding.zeroes && !problem.with_logsumexp),
      bias_count(problem.own_biases),
      all_biases(problem.biases.size()) {
  const Shape sizes = problem.leading.Append({problem.heads});
  for (; axes.count < sizes.rank(); ++axes.count)
    axes.sizes[axes.count] = sizes.dim(-1 - axes.count);
  for (int i = 0; i < all_biases; ++i) biases[i] = Describe(problem.biases[i], problem);
}

void AttentionInputs::FoldGroups() {
  const auto fold = [&](LogitTerm& term) {
    if (!(term.own_axes & 1)) return;
    term.query_stride = term.slice_stride;
    term.slice_stride *= group;
  };
  fold(mask);
  fold(relative_bias);
  std::for_each(biases, biases + all_biases, fold);
  query = query.Folded(group);
  slices /= group;
  axes.sizes[0] = heads /= group;
  queries = group;
  group = 1;
  is_folded = true;
}

void AttentionInputs::StageBiases(int tile, int room) {
  for (int i = 0; i < bias_count; ++i) {
    LogitTerm& bias = biases[i];
    const int bytes = (bias.query_stride ? tile : 1) * StagedPitch(tile, bias.array.dtype);
    if (!bias.key_stride || 2 * (stage_bytes + bytes) > room) continue;
    bias.staged_at = stage_bytes;
    stage_bytes += bytes;
  }
}

}  // namespace tf_fused::cuda
