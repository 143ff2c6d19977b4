// A slice is one head of one entry of the leading dimensions. Kernels work on square tiles of a
// slice's logits, with 16 queries for each warp. This file says where the data of a tile lies, and
// which keys each query sees.
#pragma once

#include "cc/core/ops/attention/cuda/tiling.cuh"
#include "cc/core/ops/attention/dropout.h"

namespace tf_fused::cuda {

// How much of a tile its queries see.
enum class Cover { kHidden, kPartial, kWhole };

// A step of a Pipeline over one row or column of a slice's tiles. A hidden step ends the loop.
struct TileStep {
  TF_FUSED_DEVICE explicit operator bool() const { return cover != Cover::kHidden; }

  int64_t index = 0;
  Cover cover = Cover::kHidden;
};

template <class Tiling>
class Slice {
 protected:
  using T = typename Tiling::T;
  using Logits = typename Tiling::Logits;
  static constexpr int kTile = Tiling::kTile;

 public:
  TF_FUSED_DEVICE Slice(const AttentionInputs& inputs, int64_t index)
      : in_(&inputs),
        batch_(index / inputs.heads),
        head_(index % inputs.heads),
        visibility_(inputs.window, inputs.QueryOffset(batch_), inputs.queries, inputs.keys),
        mask_(inputs.mask.array.template As<uint64_t>() + StartIn(inputs.mask)) {}

  // The rows of one tile, in a tensor shaped like query or like key.
  template <class Stored = T>
  TF_FUSED_DEVICE HeadRows<Stored> QueryRows(const HeadTensor& tensor, int64_t tile) const {
    return tensor.Rows<Stored>(batch_, head_, tile * kTile);
  }
  template <class Stored = T>
  TF_FUSED_DEVICE HeadRows<Stored> KeyRows(const HeadTensor& tensor, int64_t tile) const {
    return tensor.Rows<Stored>(batch_, head_ / in_->group, tile * kTile);
  }

  // The query of this thread's row i. It may be past the end.
  TF_FUSED_DEVICE static int64_t OwnQuery(int64_t query_tile, int i) {
    return query_tile * kTile + 16 * Warp() + Logits::Row(i);
  }
  // Like OwnQuery, but it gives the last query for a row that is past the end.
  TF_FUSED_DEVICE int64_t ClampedQuery(int64_t query_tile, int i) const {
    return Min(OwnQuery(query_tile, i), in_->queries - 1);
  }
  // The flat index of a query in [batches, queries, heads].
  TF_FUSED_DEVICE int64_t Token(int64_t query) const {
    return in_->is_folded ? Index() * in_->queries + query
                          : (batch_ * in_->queries + query) * in_->heads + head_;
  }

  TF_FUSED_DEVICE float Sink(int64_t query) const {
    if (!in_->sinks.data) return -INFINITY;
    return in_->sinks.Real(in_->is_folded ? head_ * in_->queries + query : head_);
  }

  // Whether a row is exact, and so weighs its hidden keys too (see ../hiding.h). Faint keys do not
  // matter here, because the CUDA kernels never skip them.
  TF_FUSED_DEVICE bool IsExact(int64_t query) const {
    if (!in_->deciding || query >= in_->queries || IsPadding(query)) return false;
    const float* row = in_->deciding + 2 * Token(query);
    return !(row[1] == 0 && in_->skips_blind_rows) &&
           !attention::Outweighs(row[0], row[1], *in_->ceiling);
  }
  // Whether a tile of queries has an exact row. All lanes of a warp must call this together, and
  // therefore KeyTiles too.
  TF_FUSED_DEVICE bool HasExactRows(int64_t query_tile) const {
    if (!in_->deciding) return false;
    uint32_t found = 0;
    TF_FUSED_UNROLL_BY(1)
    for (int i = Lane(); i < kTile; i += kWarpSize) found |= IsExact(query_tile * kTile + i);
    return OrAcrossWarp(found);
  }

  // The key tiles that a tile of queries must visit. The window hides all others.
  TF_FUSED_DEVICE Range KeyTiles(int64_t query_tile) const {
    if (HasExactRows(query_tile)) return TilesOf({0, in_->keys});
    return TilesOf(visibility_.KeysOf(Positions(query_tile), in_->keys));
  }
  TF_FUSED_DEVICE Range QueryTiles(int64_t key_tile) const {
    if (in_->deciding) return TilesOf({0, in_->queries});
    return TilesOf(visibility_.QueriesOf({key_tile * kTile, (key_tile + 1) * kTile}, in_->queries));
  }
  // The key tiles in which the window hides nothing from these queries, and no key is past the end.
  TF_FUSED_DEVICE Range KeyTilesInWindow(int64_t query_tile) const {
    const Range positions = Positions(query_tile);
    const Range keys = visibility_.KeysOf({positions.end - 1, positions.begin + 1}, in_->keys);
    return {CeilDiv(keys.begin, kTile), keys.end / kTile};
  }

  // How much of a key tile these queries see. The tile must be among KeyTiles(query_tile), and all
  // lanes of a warp must call this together.
  TF_FUSED_DEVICE Cover CoverOf(int64_t query_tile, int64_t key_tile) const {
    if (!in_->has_holes() && !in_->deciding) {
      const Range whole = KeyTilesInWindow(query_tile);
      return whole.begin <= key_tile && key_tile < whole.end ? Cover::kWhole : Cover::kPartial;
    }
    constexpr uint32_t kSomeSeen = 1, kSomeHidden = 2;
    uint32_t found = 0;
    TF_FUSED_UNROLL_BY(1)
    for (int i = Lane(); i < Min(kTile, in_->queries - query_tile * kTile); i += kWarpSize) {
      const int64_t query = query_tile * kTile + i;
      const uint64_t seen = VisibleKeys(query, key_tile);
      found |= (seen != 0 || IsExact(query)) * kSomeSeen | (seen != LowBits(kTile)) * kSomeHidden;
    }
    found = OrAcrossWarp(found);
    return found == kSomeSeen  ? Cover::kWhole
           : found & kSomeSeen ? Cover::kPartial
                               : Cover::kHidden;
  }
  // The first of the key tiles in `tiles` that is not wholly hidden.
  TF_FUSED_DEVICE TileStep FindKeyTile(int64_t query_tile, Range tiles) const {
    for (int64_t i = tiles.begin; i < tiles.end; ++i) {
      if (const TileStep step = {i, CoverOf(query_tile, i)}) return step;
    }
    return {};
  }

  // Returns a bit for each key of the tile, which is set if `query` sees that key. It accounts for
  // the mask, the window, the segment ids and the end of the keys.
  TF_FUSED_DEVICE uint64_t VisibleKeys(int64_t query, int64_t key_tile) const {
    const int64_t first = key_tile * kTile, position = PositionOf(query);
    const Range keys =
        Overlap(visibility_.KeysOf({position, position + 1}, in_->keys), {first, first + kTile});
    if (query >= in_->queries || keys.size() <= 0 || IsPadding(query)) return 0;
    uint64_t bits = LowBits(keys.size()) << (keys.begin - first);
    const LogitTerm& mask = in_->mask;
    if (mask.array.data)
      bits &= mask_[query * mask.query_stride + (first >> 6) * mask.key_stride] >> (first & 63);
    return in_->id_bounds ? bits & KeysOfSameId(position, first) : bits;
  }

  // Like VisibleKeys, for the keys whose values reach the row's output. In an exact row those can
  // include hidden keys.
  TF_FUSED_DEVICE uint64_t ValuedKeys(int64_t query, int64_t key_tile) const {
    return !in_->hiding.zeroes && IsExact(query) ? LowBits(Min(kTile, in_->keys - key_tile * kTile))
                                                 : VisibleKeys(query, key_tile);
  }

  // A set of this thread's elements of a tile, with one bit for each.
  struct Elements {
    TF_FUSED_DEVICE bool Has(int i, int j) const { return bits >> (16 * i + j) & 1; }
    TF_FUSED_DEVICE void Fill(Logits& tile, float value) const {
      tile.ForEach([&](int i, int j) { tile.own[i][j] = Has(i, j) ? value : tile.own[i][j]; });
    }
    uint32_t bits = 0;
  };
  TF_FUSED_DEVICE Elements Hidden(int64_t query_tile, int64_t key_tile) const {
    Elements hidden;
    TF_FUSED_UNROLL_BY(1)
    for (int i = 0; i < 2; ++i) {
      const uint64_t keys = ~VisibleKeys(OwnQuery(query_tile, i), key_tile) >> Logits::Column(0);
      TF_FUSED_UNROLL
      for (int j = 0; j < Logits::kOwnColumns; j += 2) {
        hidden.bits |= static_cast<uint32_t>(keys >> 4 * j & 3) << j << 16 * i;
      }
    }
    return hidden;
  }
  // Returns those of the `hidden` elements that are left out of the softmax. That is all of them,
  // except in exact rows.
  TF_FUSED_DEVICE Elements Removed(Elements hidden, int64_t query_tile, int64_t key_tile) const {
    TF_FUSED_UNROLL_BY(1)
    for (int i = 0; i < 2 && in_->deciding; ++i) {
      if (!IsExact(OwnQuery(query_tile, i))) continue;
      const int keys = Min(kTile, in_->keys - key_tile * kTile);
      TF_FUSED_UNROLL
      for (int j = 0; j < Logits::kOwnColumns; ++j) {
        hidden.bits &= ~(uint32_t{Logits::Column(j) < keys} << j << 16 * i);
      }
    }
    return hidden;
  }
  TF_FUSED_DEVICE Elements Dropped(int64_t query_tile, int64_t key_tile) const {
    const uint32_t seed = dropout::SeedState(in_->seed.Integer(0), in_->seed.Integer(1));
    Elements dropped;
    TF_FUSED_UNROLL_BY(1)
    for (int i = 0; i < 2; ++i) {
      const uint32_t state =
          dropout::Absorb(seed, Index() * in_->queries + OwnQuery(query_tile, i));
      TF_FUSED_UNROLL
      for (int j = 0; j < Logits::kOwnColumns; ++j) {
        const uint32_t key = static_cast<uint32_t>(key_tile * kTile + Logits::Column(j));
        dropped.bits |= uint32_t{dropout::Draw(state, key) < in_->dropout_threshold} << j << 16 * i;
      }
    }
    return dropped;
  }

 protected:
  TF_FUSED_DEVICE int64_t PositionOf(int64_t query) const { return in_->is_folded ? 0 : query; }
  // These give the index and the offset of the part of `term` that this slice reads.
  TF_FUSED_DEVICE int64_t EntryOf(const LogitTerm& term) const {
    return in_->axes.Project(Index(), term.own_axes);
  }
  TF_FUSED_DEVICE int64_t StartIn(const LogitTerm& term) const {
    return EntryOf(term) * term.slice_stride;
  }

  const AttentionInputs* in_;
  int64_t batch_;

 private:
  TF_FUSED_DEVICE static uint64_t LowBits(int64_t count) {
    return count >= 64 ? ~0ull : (1ull << count) - 1;
  }
  TF_FUSED_DEVICE static Range TilesOf(Range rows) {
    return rows.size() > 0 ? Range{rows.begin / kTile, CeilDiv(rows.end, kTile)} : Range{0, 0};
  }

  TF_FUSED_DEVICE int64_t Index() const { return batch_ * in_->heads + head_; }
  TF_FUSED_DEVICE Range Positions(int64_t query_tile) const {
    const int64_t first = query_tile * kTile;
    return {PositionOf(first), PositionOf(Min(first + kTile, in_->queries) - 1) + 1};
  }

  TF_FUSED_DEVICE bool IsPadding(int64_t query) const {
    const LogitTerm& mask = in_->query_mask;
    return mask.array.data && !mask.array.template As<uint8_t>()[StartIn(mask) + PositionOf(query)];
  }

  // Returns a bit for each key of the tile from `first` on, which is set if the key has the query's
  // segment id. It reads the keys' ids only where id_bounds shows that they differ.
  TF_FUSED_DEVICE uint64_t KeysOfSameId(int64_t position, int64_t first) const {
    const int64_t id = in_->query_ids.array.Integer(StartIn(in_->query_ids) + position);
    const int64_t entry = EntryOf(in_->key_ids);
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

  int64_t head_;
  attention::Visibility visibility_;
  const uint64_t* mask_;
};

}  // namespace tf_fused::cuda
