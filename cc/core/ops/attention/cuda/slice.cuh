// What the attention kernels share: their arguments, which keys are visible, and the logits.
//
// A slice is one head of one entry of the leading dimensions. Kernels work on square tiles of its
// logits, 16 queries for each warp, and all compute them with the code here: to the same bits.
#pragma once

#include "cc/core/cuda/exponential.cuh"
#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/tile.cuh"
#include "cc/core/ops/attention/attention.h"
#include "cc/core/ops/attention/dropout.h"

namespace tf_fused::cuda {

// Part of a tensor [batches, length, heads, size]: the rows of one head, from some row on.
template <class T>
struct HeadRows {
  T* data;
  int64_t stride;
  int64_t count;
  int size;
};

struct HeadTensor {
  static HeadTensor Of(const Tensor* tensor) {
    if (!tensor) return {};
    const Shape& shape = tensor->shape;
    return {tensor->data, shape.dim(-3), shape.dim(-2), static_cast<int>(shape.dim(-1))};
  }

  template <class T>
  TF_FUSED_DEVICE HeadRows<T> Rows(int64_t batch, int64_t head, int64_t first) const {
    return {static_cast<T*>(data) + ((batch * length + first) * heads + head) * size, heads * size,
            length - first, size};
  }

  // All zero for a gradient that is not wanted, which then has no rows to store.
  void* data = nullptr;
  int64_t length = 0;
  int64_t heads = 0;
  int size = 0;
};

// A bias, or the mask. A stride is 0 where it broadcasts.
struct LogitTerm {
  AnyArray array;
  // A bit for each of the slice axes that it does not broadcast along.
  uint32_t own_axes;
  int64_t slice_stride;
  int64_t query_stride;
  int64_t key_stride;
};

// The leading dimensions and the heads, innermost first.
struct SliceAxes {
  // The position of `slice` along `own_axes` alone.
  TF_FUSED_DEVICE int64_t Project(int64_t slice, uint32_t own_axes) const {
    int64_t position = 0, stride = 1;
    for (int i = 0; own_axes >> i; slice /= sizes[i++]) {
      if (!(own_axes >> i & 1)) continue;
      position += slice % sizes[i] * stride;
      stride *= sizes[i];
    }
    return position;
  }
  // The slice at position `own` along `own_axes`, and `other` along the rest.
  TF_FUSED_DEVICE int64_t Combine(int64_t own, int64_t other, uint32_t own_axes) const {
    int64_t slice = 0, stride = 1;
    for (int i = 0; i < count; stride *= sizes[i++]) {
      const bool is_own = own_axes >> i & 1;
      const int64_t position = is_own ? own : other;
      slice += position % sizes[i] * stride;
      (is_own ? own : other) = position / sizes[i];
    }
    return slice;
  }

  int count = 0;
  int64_t sizes[kMaxRank];
};

struct AttentionInputs {
  // For a call that is not trivial. Launches the kernels that pack the mask and bound the ids.
  AttentionInputs(const Call& call, const attention::Problem& problem, Context& context);

  TF_FUSED_DEVICE int64_t QueryOffset(int64_t batch) const {
    return query_offset.data ? query_offset.Integer(batch * query_offset_stride) : 0;
  }

  int64_t slices, heads, group, queries, keys;
  HeadTensor query, key, value;
  float scale;
  // 0 for none.
  float soft_cap;
  attention::Window window;
  AnyArray query_offset;
  int query_offset_stride;
  AnyArray seed;
  // 0 if nothing is dropped.
  uint32_t dropout_threshold;
  float dropout_factor;
  SliceAxes axes;
  // As one bit for each key, in 64-bit words.
  LogitTerm mask;
  // Their slice strides are those of their last axes.
  LogitTerm query_ids, key_ids, relative_bias;
  // For each word of 64 keys, the least of their ids and the greatest.
  const Range* id_bounds;
  AnyArray sinks;
  int bias_count;
  LogitTerm biases[attention::kMaxBiases];
};

Status CheckHeadSizes(const attention::Problem& problem);

// Heads are padded with zeros to kHeadSize. A tile has as many rows, from 16 to 64, as keep it
// within kTileBytes.
template <class Element, int kPaddedHeadSize, int kTileBytes>
struct AttentionTiling {
  using T = Element;
  static constexpr int kHeadSize = kPaddedHeadSize;
  static constexpr int kTile = Clamp(kTileBytes / (kHeadSize * sizeof(T)), 16, 64);
  static constexpr int kThreads = kTile / 16 * kWarpSize;
  using Logits = WarpTile<16, kTile>;
  template <int kCount>
  using Heads = SharedTiles<T, kTile, kHeadSize, kCount>;

  // Starts loading a tile. Rows whose bit is not in `wanted` become zeros, whatever they hold.
  TF_FUSED_DEVICE static void Load(Tile<T> tile, HeadRows<T> rows, uint64_t wanted = ~0ull) {
    ForEachVector<T, kTile, kHeadSize, kThreads>([&](int row, int column) {
      const T* from = rows.data + row * rows.stride + column;
      const int count = row < rows.count && (wanted >> row & 1) ? rows.size - column : 0;
      if (count >= kVectorSize<T> && Vector<T>::IsAligned(from)) {
        CopyAsync(tile.At(row, column), from);
      } else {
        Vector<T>::Load(from, count).StoreAligned(tile.At(row, column));
      }
    });
  }

  // Stores each warp's 16 rows of a tile, times `factor`, from `first_column` on.
  template <int kColumns>
  TF_FUSED_DEVICE static void Store(HeadRows<T> rows, const WarpTile<16, kColumns>& sums,
                                    float factor, int first_column = 0) {
    sums.template ForEach<2>([&](int i, int j) {
      const int row = 16 * Warp() + sums.Row(i), column = first_column + sums.Column(j);
      if (row >= rows.count) return;
      sums.template Rounded<T>(i, j, factor)
          .Store(rows.data + row * rows.stride + column, rows.size - column);
    });
  }
};

// Calls visit(tiling) with the one that fits the call's type and head sizes.
template <int kTileBytes, class Visit>
void WithTiling(DType dtype, const AttentionInputs& inputs, const Visit& visit) {
  WithStorageType(dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t size = Max(inputs.key.size, inputs.value.size);
    if (size <= 32) return visit(AttentionTiling<T, 32, kTileBytes>());
    if (size <= 64) return visit(AttentionTiling<T, 64, kTileBytes>());
    if (size <= 128) return visit(AttentionTiling<T, 128, kTileBytes>());
    visit(AttentionTiling<T, attention::kMaxGpuHeadSize, kTileBytes>());
  });
}

// A step of a pipeline over one row or column of a slice's tiles.
struct TileStep {
  TF_FUSED_DEVICE explicit operator bool() const { return seen_keys != 0; }

  int64_t index = 0;
  // A bit for each of the tile's keys that any of its queries sees.
  uint64_t seen_keys = 0;
};

template <class Tiling>
class Slice {
  using T = typename Tiling::T;
  using Logits = typename Tiling::Logits;
  static constexpr int kTile = Tiling::kTile;

 public:
  TF_FUSED_DEVICE Slice(const AttentionInputs& inputs, int64_t index)
      : in_(&inputs),
        batch_(index / inputs.heads),
        head_(index % inputs.heads),
        visibility_(inputs.window, inputs.QueryOffset(batch_), inputs.queries, inputs.keys) {
    mask_ = inputs.mask.array.template As<uint64_t>() + StartIn(inputs.mask);
    static_assert(attention::kMaxBiases <= kWarpSize);
    bias_start_ = Lane() < inputs.bias_count ? StartIn(inputs.biases[Lane()]) : 0;
  }

  // The rows of one tile, in a tensor shaped like query or like key.
  TF_FUSED_DEVICE HeadRows<T> QueryRows(const HeadTensor& tensor, int64_t tile) const {
    return tensor.Rows<T>(batch_, head_, tile * kTile);
  }
  TF_FUSED_DEVICE HeadRows<T> KeyRows(const HeadTensor& tensor, int64_t tile) const {
    return tensor.Rows<T>(batch_, head_ / in_->group, tile * kTile);
  }

  // The query of this thread's row i. It may be past the end.
  TF_FUSED_DEVICE static int64_t OwnQuery(int64_t query_tile, int i) {
    return query_tile * kTile + 16 * Warp() + Logits::Row(i);
  }
  // Its position in [batches, queries, heads].
  TF_FUSED_DEVICE int64_t Token(int64_t query) const {
    return (batch_ * in_->queries + query) * in_->heads + head_;
  }

  TF_FUSED_DEVICE float Sink() const {
    return in_->sinks.data ? in_->sinks.Real(head_) : -INFINITY;
  }

  // A weight of zero does not hide a NaN from a product, so kernels load no key or value but these.
  TF_FUSED_DEVICE uint64_t SeenKeys(int64_t query_tile, int64_t key_tile) const {
    const int64_t first = query_tile * kTile;
    // Then the last query sees whatever the others do.
    if (in_->mask.query_stride == 0 && in_->window.left == attention::kUnbounded &&
        !in_->id_bounds) {
      return VisibleKeys(Min(first + kTile, in_->queries) - 1, key_tile);
    }
    uint64_t seen = 0;
    for (int i = Lane(); i < kTile; i += kWarpSize) seen |= VisibleKeys(first + i, key_tile);
    const uint64_t high = OrAcrossWarp(static_cast<uint32_t>(seen >> 32));
    return high << 32 | OrAcrossWarp(static_cast<uint32_t>(seen));
  }
  // The first tile from `from` on that is not wholly hidden.
  TF_FUSED_DEVICE TileStep FindKeyTile(int64_t query_tile, int64_t from) const {
    const Range keys =
        visibility_.KeysOf({query_tile * kTile, (query_tile + 1) * kTile}, in_->keys);
    for (from = Max(from, keys.begin / kTile); from * kTile < keys.end; ++from) {
      if (const uint64_t seen = SeenKeys(query_tile, from)) return {from, seen};
    }
    return {};
  }
  TF_FUSED_DEVICE TileStep FindQueryTile(int64_t from, int64_t key_tile) const {
    const Range queries =
        visibility_.QueriesOf({key_tile * kTile, (key_tile + 1) * kTile}, in_->queries);
    for (from = Max(from, queries.begin / kTile); from * kTile < queries.end; ++from) {
      if (const uint64_t seen = SeenKeys(from, key_tile)) return {from, seen};
    }
    return {};
  }

  // This warp's rows of cap(scale * query @ key^T) + biases, with -inf wherever they are hidden. If
  // there is a cap, it calls use_slope(i, j, the cap's derivative).
  template <class UseSlope>
  TF_FUSED_DEVICE Logits ComputeLogits(Tile<T> query, Tile<T> key, int64_t query_tile,
                                       int64_t key_tile, const UseSlope& use_slope) const {
    Logits logits;
    MultiplyAdd<Tiling::kHeadSize>(logits, query.From(16 * Warp(), 0), key);
    logits.ForEach([&](int i, int j) { logits.own[i][j] *= in_->scale; });
    if (in_->soft_cap > 0) {
      const float inverse = 1 / in_->soft_cap;
      logits.ForEach([&](int i, int j) {
        const float tanh = tanhf(logits.own[i][j] * inverse);
        logits.own[i][j] = tanh * in_->soft_cap;
        use_slope(i, j, fmaf(-tanh, tanh, 1));
      });
    }
    TF_FUSED_UNROLL_BY(1)
    for (int b = 0; b < in_->bias_count; ++b) {
      const LogitTerm& bias = in_->biases[b];
      const int64_t start = Shuffle(bias_start_, b);
      if (kIsHalf<T> && bias.array.dtype == DType::kFloat32) {
        AddBias(logits, bias, bias.array.As<float>() + start, query_tile, key_tile);
      } else {
        AddBias(logits, bias, bias.array.As<T>() + start, query_tile, key_tile);
      }
    }
    if (const AnyArray table = in_->relative_bias.array; table.data) {
      if (kIsHalf<T> && table.dtype == DType::kFloat32) {
        AddRelativeBias(logits, table.As<float>(), query_tile, key_tile);
      } else {
        AddRelativeBias(logits, table.As<T>(), query_tile, key_tile);
      }
    }
    TF_FUSED_UNROLL
    for (int i = 0; i < Logits::kOwnRows; ++i) {
      const uint64_t visible = VisibleKeys(OwnQuery(query_tile, i), key_tile);
      if (visible == LowBits(kTile)) continue;
      const uint64_t own_bits = visible >> Logits::Column(0);
      TF_FUSED_UNROLL
      for (int j = 0; j < Logits::kOwnColumns; ++j) {
        if (!(own_bits >> (Logits::Column(j) - Logits::Column(0)) & 1))
          logits.own[i][j] = -INFINITY;
      }
    }
    return logits;
  }

  // Calls drop(i, j) for each of this thread's weights that dropout removes.
  template <class Drop>
  TF_FUSED_DEVICE void ForEachDropped(int64_t query_tile, int64_t key_tile,
                                      const Drop& drop) const {
    if (in_->dropout_threshold == 0) return;
    const uint32_t seed = dropout::SeedState(in_->seed.Integer(0), in_->seed.Integer(1));
    const int64_t first_row = (batch_ * in_->heads + head_) * in_->queries;
    const uint32_t states[] = {dropout::Absorb(seed, first_row + OwnQuery(query_tile, 0)),
                               dropout::Absorb(seed, first_row + OwnQuery(query_tile, 1))};
    Logits::ForEach([&](int i, int j) {
      const uint32_t key = static_cast<uint32_t>(key_tile * kTile + Logits::Column(j));
      if (dropout::Draw(states[i], key) < in_->dropout_threshold) drop(i, j);
    });
  }

 private:
  TF_FUSED_DEVICE static uint64_t LowBits(int64_t count) {
    return count >= 64 ? ~0ull : (1ull << count) - 1;
  }

  // Where this slice starts in a tensor.
  TF_FUSED_DEVICE int64_t StartIn(const LogitTerm& term) const {
    return in_->axes.Project(batch_ * in_->heads + head_, term.own_axes) * term.slice_stride;
  }

  // One bit for each key of a tile stands for the mask, the window, the ids and the edge alike.
  TF_FUSED_DEVICE uint64_t VisibleKeys(int64_t query, int64_t key_tile) const {
    const int64_t first = key_tile * kTile;
    const Range keys =
        Overlap(visibility_.KeysOf({query, query + 1}, in_->keys), {first, first + kTile});
    if (query >= in_->queries || keys.size() <= 0) return 0;
    uint64_t bits = LowBits(keys.size()) << (keys.begin - first);
    const LogitTerm& mask = in_->mask;
    if (mask.array.data)
      bits &= mask_[query * mask.query_stride + (first >> 6) * mask.key_stride] >> (first & 63);
    return in_->id_bounds ? bits & KeysOfSameId(query, first) : bits;
  }

  // Only at the boundary of a sequence does this read the keys' ids.
  TF_FUSED_DEVICE uint64_t KeysOfSameId(int64_t query, int64_t first) const {
    const int64_t id = in_->query_ids.array.Integer(StartIn(in_->query_ids) + query);
    const int64_t entry = in_->axes.Project(batch_ * in_->heads + head_, in_->key_ids.own_axes);
    const Range bounds = in_->id_bounds[entry * ((in_->keys + 63) >> 6) + (first >> 6)];
    if (id < bounds.begin || id > bounds.end) return 0;
    if (bounds.begin == bounds.end) return ~0ull;
    uint64_t bits = 0;
    TF_FUSED_UNROLL_BY(1)
    for (int i = 0; i < Min(kTile, in_->keys - first); ++i) {
      bits |= uint64_t{in_->key_ids.array.Integer(entry * in_->keys + first + i) == id} << i;
    }
    return bits;
  }

  template <class Bias>
  TF_FUSED_DEVICE void AddRelativeBias(Logits& logits, const Bias* table, int64_t query_tile,
                                       int64_t key_tile) const {
    const LogitTerm& term = in_->relative_bias;
    const attention::Distances distances(term.slice_stride, in_->QueryOffset(batch_));
    table += StartIn(term);
    TF_FUSED_UNROLL
    for (int i = 0; i < Logits::kOwnRows; ++i) {
      // Counted from the row's first entry, positions fit in 32 bits, which saves registers.
      const int64_t query = OwnQuery(query_tile, i), key = key_tile * kTile;
      const int64_t first = distances.Entry(query, key);
      const int shift = Clamp(distances.Unclipped(query, key) - first, -kTile, 0);
      const int last = Min(term.slice_stride - 1 - first, kTile);
      int j = 0;
      TF_FUSED_UNROLL
      for (float& logit : logits.own[i]) {
        logit += Widen(table[first + std::clamp(shift + Logits::Column(j++), 0, last)]);
      }
    }
  }

  // Positions past an edge read the last one inside. They are hidden afterwards.
  template <class Bias>
  TF_FUSED_DEVICE void AddBias(Logits& logits, const LogitTerm& bias, const Bias* slice,
                               int64_t query_tile, int64_t key_tile) const {
    const auto row = [&](int i) {
      const int64_t query = Min(OwnQuery(query_tile, i), in_->queries - 1);
      return slice + query * bias.query_stride + key_tile * kTile * bias.key_stride;
    };
    const Bias* rows[] = {row(0), row(1)};
    const int last = static_cast<int>(Min(in_->keys - key_tile * kTile, kTile) - 1) *
                     static_cast<int>(bias.key_stride);
    if (last == kTile - 1 && Pair<Bias>::IsAligned(rows[0]) && Pair<Bias>::IsAligned(rows[1])) {
      Logits::template ForEach<2>([&](int i, int j) {
        const auto pair = Pair<Bias>::LoadAligned(rows[i] + Logits::Column(j));
        logits.own[i][j] += pair[0];
        logits.own[i][j + 1] += pair[1];
      });
    } else {
      Logits::ForEach([&](int i, int j) {
        const int column = Logits::Column(j);
        logits.own[i][j] += Widen(rows[i][column < last ? column : last]);
      });
    }
  }

  const AttentionInputs* in_;
  int64_t batch_;
  int64_t head_;
  attention::Visibility visibility_;
  const uint64_t* mask_;
  // Lane b has where this slice starts in bias b.
  int64_t bias_start_;
};

}  // namespace tf_fused::cuda
