// The tiles of the attention kernels, and how they move between memory and a block.
#pragma once

#include "cc/core/cuda/tile.cuh"
#include "cc/core/ops/attention/cuda/inputs.cuh"

namespace tf_fused::cuda {

// Starts a copy of the first `count` elements of a vector. The others become zeros.
template <class T>
TF_FUSED_DEVICE void StartCopy(T* shared, const T* from, int count) {
  if (count >= kVectorSize<T> && Vector<T>::IsAligned(from)) {
    CopyAsync(shared, from);
  } else {
    Vector<T>::Load(from, count).StoreAligned(shared);
  }
}

// The tile sizes for one type and head size. Heads are padded with zeros to kHeadSize. A tile has
// from 16 to 64 rows, and as many as fit in kTileBytes.
template <class Element, int kPaddedHeadSize, int kTileBytes>
struct AttentionTiling {
  using T = Element;
  static constexpr int kHeadSize = kPaddedHeadSize;
  static constexpr int kTile = Clamp(kTileBytes / (kHeadSize * sizeof(T)), 16, 64);
  static constexpr int kThreads = kTile / 16 * kWarpSize;
  using Logits = WarpTile<16, kTile>;
  template <int kCount>
  using Heads = SharedTiles<T, kTile, kHeadSize, kCount>;

  // Starts loading a tile, and pads it with zeros.
  TF_FUSED_DEVICE static void Load(Tile<T> tile, HeadRows<T> rows) {
    ForEachVector<T, kTile, kHeadSize, kThreads>([&](int row, int column) {
      StartCopy(tile.At(row, column), rows.data + row * rows.stride + column,
                row < rows.count ? rows.size - column : 0);
    });
  }
  // A faster Load, for aligned rows that fill the whole tile.
  TF_FUSED_DEVICE static void LoadFull(Tile<T> tile, HeadRows<T> rows) {
    constexpr unsigned kPerRow = kHeadSize / kVectorSize<T>, kRowsAtOnce = kThreads / kPerRow;
    const int row = ThreadIndex() / kPerRow, column = ThreadIndex() % kPerRow * kVectorSize<T>;
    const T* from = rows.data + row * rows.stride + column;
    TF_FUSED_UNROLL
    for (int first = 0; first < kTile; first += kRowsAtOnce, from += kRowsAtOnce * rows.stride) {
      CopyAsync(tile.At(first + row, column), from);
    }
  }

  // Stores each warp's 16 rows of a tile, times `factor`, from `first_column` on.
  template <class Stored, int kColumns>
  TF_FUSED_DEVICE static void Store(HeadRows<Stored> rows, const WarpTile<16, kColumns>& sums,
                                    float factor, int first_column = 0) {
    sums.template ForEach<2>([&](int i, int j) {
      const int row = 16 * Warp() + sums.Row(i), column = first_column + sums.Column(j);
      if (row >= rows.count) return;
      sums.template Rounded<Stored>(i, j, factor)
          .Store(rows.data + row * rows.stride + column, rows.size - column);
    });
  }

  // Like Store, but it adds to float32 rows, which must be padded to an even length. The same
  // thread always adds to the same element.
  template <int kColumns>
  TF_FUSED_DEVICE static void AddTo(HeadRows<float> rows, WarpTile<16, kColumns> sums,
                                    int first_column = 0) {
    const auto for_each_pair = [&](const auto& visit) {
      sums.template ForEach<2>([&](int i, int j) {
        const int row = 16 * Warp() + sums.Row(i), column = first_column + sums.Column(j);
        if (row < rows.count && column < rows.size)
          visit(i, j, rows.data + row * rows.stride + column);
      });
    };
    // All loads come first, because the compiler may not move a load ahead of a store.
    for_each_pair([&](int i, int j, const float* at) {
      const auto pair = Pair<float>::LoadAligned(at);
      sums.own[i][j] += pair[0];
      sums.own[i][j + 1] += pair[1];
    });
    for_each_pair(
        [&](int i, int j, float* at) { sums.template Rounded<float>(i, j).StoreAligned(at); });
  }
};

// A kernel's shared memory: its tiles, and in the room that is left, the pipeline's two buffers for
// biases.
template <class Tiles>
struct WithBiasStages : Tiles {
  static constexpr int kRoom = kMaxSharedBytes - sizeof(Tiles);

  TF_FUSED_DEVICE char* Biases(const AttentionInputs& in, int stage) {
    return room + stage * in.stage_bytes;
  }

  alignas(16) char room[kRoom];
};

// Launches a kernel whose shared memory is a WithBiasStages. It asks only for as much of the room
// as the call's biases take.
template <class Kernel>
void LaunchWithBiasStages(Kernel kernel, int64_t blocks, Context& context) {
  using Shared = typename Kernel::Shared;
  kernel.in.StageBiases(Kernel::kTile, Shared::kRoom);
  Launch(kernel, blocks, context, sizeof(Shared) - Shared::kRoom + 2 * kernel.in.stage_bytes);
}

// Calls visit(tiling) with the AttentionTiling that fits the call's type and head sizes.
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

}  // namespace tf_fused::cuda
