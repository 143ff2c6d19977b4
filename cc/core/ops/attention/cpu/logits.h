// How products become logits, and which weights dropout keeps. Both directions use this same code,
// so the backward pass recomputes the forward's logits bit for bit.
#pragma once

#include "cc/core/ops/attention/cpu/window.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// The logits that are worked on at a time, in registers.
inline constexpr int kChunkVectors = 4;
template <class T>
inline constexpr int kChunkKeys = kChunkVectors * kLanes<T>;
template <class T>
using Chunk = Vec<T>[kChunkVectors];

// Calls step(v, lanes) for each vector of a chunk that has `count` keys left. Only a partial chunk
// pays for partial loads and stores.
template <class T, class Step>
TF_FUSED_INLINE void ForEachVectorOfChunk(int64_t count, const Step& step) {
  const auto run = [&](int64_t keys) TF_FUSED_LAMBDA {
    TF_FUSED_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) step(v, keys - v * kLanes<T>);
  };
  __builtin_expect(count >= kChunkKeys<T>, 1) ? run(kChunkKeys<T>) : run(count);
}

// One row of a window. Its first kLeading biases vary along the keys and have type S, so they are
// added without looking anything up. It is a small value that lives in registers.
template <class T, class S, int kLeading>
class RowLogits {
 public:
  TF_FUSED_INLINE RowLogits(const Window<T>& window, int64_t row)
      : window_(window),
        row_(row),
        visible_(window.VisibleTiles(row)),
        keys_(window.keys().size()),
        has_more_(window.problem().biases.size() > kLeading),
        scale_(Splat(window.scale())) {
    TF_FUSED_UNROLL
    for (int b = 0; b < kLeading; ++b) {
      leading_[b] = window.problem().biases[b].tensor->template as<S>() + window.BiasOffset(row, b);
    }
  }

  // The logits from `key` of the block on, given the row's products with those keys. Hidden ones,
  // and those past the last key, are -inf.
  TF_FUSED_INLINE void Compute(int64_t key, const T* products, Chunk<T>& logits) const {
    ForEachVectorOfChunk<T>(keys_ - key, [&](int v, int64_t lanes) TF_FUSED_LAMBDA {
      const int64_t at = key + v * kLanes<T>;
      const Vec<T> product = Load(products + v * kLanes<T>);
      logits[v] =
          kLeading ? Fma(product, scale_, LoadAs<T>(leading_[0] + at, lanes)) : product * scale_;
      TF_FUSED_UNROLL
      for (int b = 1; b < kLeading; ++b) logits[v] += LoadAs<T>(leading_[b] + at, lanes);
    });
    if (__builtin_expect(has_more_, 0)) {
      for (int b = kLeading; b < window_.problem().biases.size(); ++b) AddBias(b, key, logits);
    }
    Hide(key, -kInfinity<T>, logits);
  }

  // Puts `value` where the row sees no key.
  TF_FUSED_INLINE void Hide(int64_t key, T value, Chunk<T>& chunk) const {
    const uint64_t position = key;
    const uint64_t bits = visible_[position / kKeyTile] >> position % kKeyTile;
    if (__builtin_expect((~bits & LowBits(kChunkKeys<T>)) == 0, 1)) return;
    TF_FUSED_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) {
      chunk[v] = SelectByBits(bits >> v * kLanes<T>, chunk[v], Splat(value));
    }
  }

 private:
  TF_FUSED_INLINE void AddBias(int b, int64_t key, Chunk<T>& logits) const {
    const attention::LogitTerm& bias = window_.problem().biases[b];
    WithStorageTypeOf<T>(bias.tensor->dtype, [&](auto tag) TF_FUSED_LAMBDA {
      const auto* from = bias.tensor->as<TF_FUSED_TYPE_OF(tag)>() + window_.BiasOffset(row_, b);
      TF_FUSED_UNROLL
      for (int v = 0; v < kChunkVectors; ++v) {
        const int64_t at = key + v * kLanes<T>;
        logits[v] += bias.key_stride ? LoadAs<T>(from + at, keys_ - at)
                                     : Splat(LoadScalar<T>(from - window_.keys().begin));
      }
    });
  }

  const Window<T>& window_;
  int64_t row_;
  const uint64_t* visible_;
  int64_t keys_;
  bool has_more_;
  Vec<T> scale_;
  const S* leading_[kLeading + 1];
};

// Calls use(TypeTag<RowLogits<...>>) with the one that takes the most of the problem's biases as
// leading ones, up to two.
template <class Math, class Use>
TF_FUSED_INLINE void WithRowLogits(const Problem& problem, const Use& use) {
  using T = typename Math::Sum;
  const auto leads = [&](int b) {
    return b < problem.biases.size() && problem.biases[b].key_stride != 0 &&
           problem.biases[b].tensor->dtype == problem.biases[0].tensor->dtype;
  };
  // Float64 is for checking gradients, and not worth the compile time.
  if constexpr (std::is_same_v<T, float>) {
    if (leads(0)) {
      Report(leads(1) ? Route::kTwoLeadingBiases : Route::kOneLeadingBias);
      return WithStorageTypeOf<T>(problem.biases[0].tensor->dtype, [&](auto tag) {
        using S = TF_FUSED_TYPE_OF(tag);
        if constexpr (Math::kDepthPerWord == 1 || !std::is_same_v<S, Float16>) {
          leads(1) ? use(TypeTag<RowLogits<T, S, 2>>()) : use(TypeTag<RowLogits<T, S, 1>>());
        }
      });
    }
  }
  use(TypeTag<RowLogits<T, T, 0>>());
}

// Prefetches a later row of the last bias that differs from row to row. Such a bias is as large as
// a unit's logits, and is seldom still in L2 from the unit before.
template <class T>
class BiasAhead {
 public:
  TF_FUSED_INLINE BiasAhead(const Window<T>& window, int64_t row, int64_t key) {
    const int b = window.full_bias();
    if (b < 0 || row >= window.rows()) return;
    const Tensor& bias = *window.problem().biases[b].tensor;
    element_size_ = SizeOf(bias.dtype);
    start_ = bias.as<char>() + (window.BiasOffset(row, b) + key) * element_size_;
  }

  // The chunk that lies `key` keys on.
  TF_FUSED_INLINE void Prefetch(int64_t key) const {
    if (!start_) return;
    TF_FUSED_UNROLL
    for (int i = 0; i < kChunkKeys<T>; i += kCacheLine / sizeof(T)) {
      __builtin_prefetch(start_ + (key + i) * element_size_, 0, 2);
    }
  }

 private:
  const char* start_ = nullptr;
  int64_t element_size_ = 0;
};

// All ones in the lanes, from `key` of the block on, that dropout keeps.
template <class T>
TF_FUSED_INLINE MaskOf<Vec<T>> KeptByDropout(const Window<T>& window, int64_t row, int64_t key) {
  using Bits = Vec<uint32_t, kLanes<T>>;
  const Bits keys = LaneIndices<Bits>() + static_cast<uint32_t>(window.keys().begin + key);
  const Bits draws = dropout::Draw(window.DropoutState(row), keys);
  return __builtin_convertvector(draws >= window.dropout_threshold(), MaskOf<Vec<T>>);
}

// Stores a chunk as part of a row of a left operand, whose depth is the keys.
template <class Math>
TF_FUSED_INLINE void StoreAlongKeys(typename Math::Word* row, int64_t key,
                                    const Chunk<typename Math::Sum>& chunk) {
  constexpr int kStep = Math::kDepthPerWord;
  TF_FUSED_UNROLL
  for (int v = 0; v < kChunkVectors; v += kStep) {
    auto* to = row + static_cast<uint64_t>(key) / kStep + v / kStep * kLanes<typename Math::Sum>;
    if constexpr (kStep == 2) {
      StoreBits(to, Math::PairNeighbours(chunk[v], chunk[v + 1]));
    } else {
      StoreBits(to, chunk[v]);
    }
  }
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
