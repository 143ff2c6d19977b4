// Computes a slice's logits from the products, the soft cap and the biases. All kernels use this
// code, so the backward pass gets the same bits as the forward pass.
#pragma once

#include "cc/core/ops/attention/cuda/slice.cuh"

namespace tf_fused::cuda {

template <class Tiling>
class BiasedSlice : public Slice<Tiling> {
  using Base = Slice<Tiling>;
  using Base::in_;
  using Base::kTile;
  using typename Base::Logits;
  using typename Base::T;

 public:
  using typename Base::Elements;

  TF_FUSED_DEVICE BiasedSlice(const AttentionInputs& inputs, int64_t index) : Base(inputs, index) {
    static_assert(attention::kMaxBiases <= kWarpSize);
    bias_start_ = Lane() < inputs.all_biases ? this->StartIn(inputs.biases[Lane()]) : 0;
  }

  // Starts copying one tile of each staged bias into the buffer `stage`.
  TF_FUSED_DEVICE void LoadBiases(char* stage, int64_t query_tile, int64_t key_tile) const {
    TF_FUSED_UNROLL_BY(1)
    for (int b = 0; b < in_->bias_count; ++b) {
      const LogitTerm& bias = in_->biases[b];
      if (bias.staged_at == LogitTerm::kNotStaged) continue;
      // Biases of every type are copied in units of 16 bits, two for each float32.
      using Unit = Float16;
      const int is_wide = bias.array.dtype == DType::kFloat32;
      const int64_t first = BiasTile(b, query_tile, key_tile);
      const int rows = bias.query_stride ? Min(kTile, in_->queries - query_tile * kTile) : 1;
      const int units = Min(kTile, in_->keys - key_tile * kTile) << is_wide;
      constexpr unsigned kPerRow = kTile / kVectorSize<Unit>;
      TF_FUSED_UNROLL_BY(1)
      for (unsigned i = ThreadIndex(); i < rows * kPerRow << is_wide; i += Tiling::kThreads) {
        const int row = i / kPerRow >> is_wide;
        const int column = (i - (row * kPerRow << is_wide)) * kVectorSize<Unit>;
        char* to = stage + bias.staged_at + row * StagedPitch(kTile, bias.array.dtype);
        const Unit* from = bias.array.As<Unit>() + ((first + row * bias.query_stride) << is_wide);
        StartCopy(reinterpret_cast<Unit*>(to) + column, from + column, units - column);
      }
    }
  }

  // This warp's rows of scale * query @ key^T.
  TF_FUSED_DEVICE Logits ScaledProducts(Tile<T> query, Tile<T> key) const {
    Logits logits;
    MultiplyAdd<Tiling::kHeadSize>(logits, query.From(16 * Warp(), 0), key);
    logits.ForEach([&](int i, int j) { logits.own[i][j] *= in_->scale; });
    return logits;
  }

  // Turns scaled products into logits, by applying the cap and adding the biases. With a cap, it
  // calls use_slope(i, j, the cap's derivative) for each element. If rows may be exact, the
  // `hidden` elements get the hidden biases.
  template <class UseSlope>
  TF_FUSED_DEVICE void ApplyTerms(Logits& logits, const char* stage, int64_t query_tile,
                                  int64_t key_tile, Elements hidden,
                                  const UseSlope& use_slope) const {
    if (in_->soft_cap > 0) {
      const float inverse = 1 / in_->soft_cap;
      logits.ForEach([&](int i, int j) {
        const float tanh = tanhf(logits.own[i][j] * inverse);
        logits.own[i][j] = tanh * in_->soft_cap;
        use_slope(i, j, fmaf(-tanh, tanh, 1));
      });
    }
    // The first pass adds the ordinary biases, and the second the hidden ones. It is a loop so that
    // the code that reads a bias is compiled only once.
    TF_FUSED_UNROLL_BY(1)
    for (int of_hidden = 0; of_hidden <= (in_->deciding != nullptr); ++of_hidden) {
      const int first = of_hidden ? in_->bias_count : 0;
      const int end = of_hidden ? in_->all_biases : in_->bias_count;
      const bool has_table = !of_hidden && in_->table_size;
      // Several biases are summed first and then added to the logits. Added one by one, large
      // biases that cancel would round the logits away.
      const bool sums_apart = of_hidden || end + has_table > 1;
      const Logits held = logits;
      if (sums_apart) logits = Logits();
      AddTerms(logits, first, end, has_table, stage, query_tile, key_tile);
      if (!sums_apart) continue;
      const Elements changed = of_hidden ? hidden : Elements{~0u};
      const bool adds = !of_hidden || in_->hiding.adds;
      logits.ForEach([&](int i, int j) {
        const float own = held.own[i][j], sum = logits.own[i][j];
        logits.own[i][j] = !changed.Has(i, j) ? own : adds ? sum + own : sum;
      });
    }
  }

  // Where a tile starts in bias b.
  TF_FUSED_DEVICE int64_t BiasTile(int b, int64_t query_tile, int64_t key_tile) const {
    const LogitTerm& bias = in_->biases[b];
    return Shuffle(bias_start_, b) +
           kTile * (query_tile * bias.query_stride + key_tile * bias.key_stride);
  }
  using Base::EntryOf;

 private:
  TF_FUSED_DEVICE void AddTerms(Logits& logits, int first, int end, bool has_table,
                                const char* stage, int64_t query_tile, int64_t key_tile) const {
    TF_FUSED_UNROLL_BY(1)
    for (int b = first; b < end; ++b) {
      if (kIsHalf<T> && in_->biases[b].array.dtype == DType::kFloat32) {
        AddBias<float>(logits, b, stage, query_tile, key_tile);
      } else {
        AddBias<T>(logits, b, stage, query_tile, key_tile);
      }
    }
    if (!has_table) return;
    const AnyArray table = in_->relative_bias.array;
    if (kIsHalf<T> && table.dtype == DType::kFloat32) {
      AddRelativeBias(logits, table.As<float>(), query_tile, key_tile);
    } else {
      AddRelativeBias(logits, table.As<T>(), query_tile, key_tile);
    }
  }

  template <class Bias>
  TF_FUSED_DEVICE void AddRelativeBias(Logits& logits, const Bias* tables, int64_t query_tile,
                                       int64_t key_tile) const {
    const LogitTerm& term = in_->relative_bias;
    const attention::Distances distances(in_->table_size, in_->QueryOffset(this->batch_));
    tables += this->StartIn(term);
    TF_FUSED_UNROLL
    for (int i = 0; i < Logits::kOwnRows; ++i) {
      // Positions are counted from the row's first entry, so 32 bits hold them, in fewer registers.
      const int64_t query = this->ClampedQuery(query_tile, i), key = key_tile * kTile;
      const int64_t position = this->PositionOf(query), first = distances.Entry(position, key);
      const int shift = Clamp(distances.Unclipped(position, key) - first, -kTile, 0);
      const int last = Min(in_->table_size - 1 - first, kTile);
      const Bias* table = tables + query * term.query_stride + first;
      int j = 0;
      TF_FUSED_UNROLL
      for (float& logit : logits.own[i]) {
        logit += Widen(table[std::clamp(shift + Logits::Column(j++), 0, last)]);
      }
    }
  }

  // Adds a tile of bias b to the logits. Positions past an edge read the last element inside it,
  // and are hidden afterwards.
  template <class Bias>
  TF_FUSED_DEVICE void AddBias(Logits& logits, int b, const char* stage, int64_t query_tile,
                               int64_t key_tile) const {
    const LogitTerm& bias = in_->biases[b];
    const Bias* tile;
    int64_t pitch = bias.query_stride;
    if (bias.staged_at == LogitTerm::kNotStaged) {
      tile = bias.array.As<Bias>() + BiasTile(b, query_tile, key_tile);
    } else {
      tile = reinterpret_cast<const Bias*>(stage + bias.staged_at);
      if (pitch) pitch = StagedPitch(kTile, bias.array.dtype) / sizeof(Bias);
    }
    const auto row = [&](int i) {
      return tile + (this->ClampedQuery(query_tile, i) - query_tile * kTile) * pitch;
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

  // In lane b, this holds the offset at which the slice starts in bias b.
  int64_t bias_start_;
};

}  // namespace tf_fused::cuda
