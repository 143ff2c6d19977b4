// The building blocks of the matrix kernels: tiles in shared memory, tiles in a warp's registers,
// and their products. Half types multiply on the tensor cores. Float32 multiplies with FMAs into
// the same register layout, so a kernel is written once for both.
#pragma once

#include "cc/core/cuda/storage.cuh"
#include "cc/core/cuda/warp.cuh"

namespace tf_fused::cuda {

// A view of a matrix in shared memory.
template <class T>
struct Tile {
  TF_FUSED_DEVICE T* At(int row, int column) const {
    return data + (transposed ? column * pitch + row : row * pitch + column);
  }
  TF_FUSED_DEVICE Tile From(int row, int column) const {
    return {At(row, column), pitch, transposed};
  }
  TF_FUSED_DEVICE Tile Transposed() const { return {data, pitch, !transposed}; }

  T* data;
  int pitch;
  bool transposed = false;
};

// Shared memory for kCount matrices side by side. Each row is padded by one vector, which puts
// eight consecutive rows into different memory banks.
template <class T, int kRows, int kColumns, int kCount = 1, bool kPadded = true>
struct alignas(16) SharedTiles {
  static constexpr int kPitch = kCount * kColumns + kPadded * kVectorSize<T>;

  TF_FUSED_DEVICE Tile<T> operator[](int i) { return {elements + i * kColumns, kPitch}; }

  T elements[kRows * kPitch];
};

// Shares a tile's vectors out among a block's threads, and calls visit(row, column) for each.
template <class T, int kRows, int kColumns, int kThreads, class Visit>
TF_FUSED_DEVICE void ForEachVector(const Visit& visit) {
  constexpr unsigned kPerRow = kColumns / kVectorSize<T>;
  TF_FUSED_UNROLL_BY(1)
  for (unsigned i = ThreadIndex(); i < kRows * kPerRow; i += kThreads) {
    visit(static_cast<int>(i / kPerRow), static_cast<int>(i % kPerRow * kVectorSize<T>));
  }
}

// A float32 matrix spread over a warp as the tensor cores leave it: four neighbouring lanes share
// a row, and each has two of every eight columns.
template <int kRows, int kColumns>
struct WarpTile {
  static constexpr int kLanesPerRow = 4;
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnColumns = kColumns / kLanesPerRow;

  // The row and the column in the matrix of own[i][j], one of the elements that this lane holds.
  TF_FUSED_DEVICE static int Row(int i) { return 8 * i + Lane() / kLanesPerRow; }
  TF_FUSED_DEVICE static int Column(int j) {
    return 8 * (j / 2) + j % 2 + 2 * (Lane() % kLanesPerRow);
  }

  // Calls visit(i, j) for each element that this lane holds, or if kStep is 2, for the first of
  // each pair.
  template <int kStep = 1, class Visit>
  TF_FUSED_DEVICE static void ForEach(const Visit& visit) {
    TF_FUSED_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      TF_FUSED_UNROLL
      for (int j = 0; j < kOwnColumns; j += kStep) visit(i, j);
    }
  }

  template <class T>
  TF_FUSED_DEVICE Pair<T> Rounded(int i, int j, float factor = 1) const {
    return Pair<T>::Of([&](int k) { return own[i][j + k] * factor; });
  }
  // Rounds the matrix to T and stores it in `tile`, which must not be transposed.
  template <class T>
  TF_FUSED_DEVICE void Store(Tile<T> tile) const {
    ForEach<2>([&](int i, int j) { Rounded<T>(i, j).StoreAligned(tile.At(Row(i), Column(j))); });
  }

  float own[kOwnRows][kOwnColumns] = {};
};

// The registers for one step of a product of a half type. A step multiplies 16 rows of a by 16 rows
// of b, over kDepth of their columns.
template <class T>
struct Fragments {
  static constexpr int kDepth = 16;
  // A 16x16 matrix as four 8x8 quarters, which are in column-major order for a and in row-major
  // order for b.
  struct A {
    uint32_t quarters[4];
  };
  using B = A;

  TF_FUSED_DEVICE static A Load(Tile<T> tile, int row, int column) {
    A fragment;
    if (tile.transposed) {
      LoadMatricesTransposed(fragment.quarters, tile.At(row, column + Lane() % 8));
    } else {
      LoadMatrices(fragment.quarters, tile.At(row + Lane() % 8, column));
    }
    return fragment;
  }
  TF_FUSED_DEVICE static A LoadA(Tile<T> a) { return Load(a, Lane() & 8, Lane() / 16 * 8); }
  TF_FUSED_DEVICE static B LoadB(Tile<T> b) { return Load(b, Lane() / 16 * 8, Lane() & 8); }

  // Takes a from an earlier result. The two have the same layout, so each lane only rounds the
  // elements that it already holds.
  template <int kColumns>
  TF_FUSED_DEVICE static A TakeA(const WarpTile<16, kColumns>& a, int column) {
    const auto quarter = [&](int i, int j) {
      return a.template Rounded<T>(i, column / 4 + j).words[0];
    };
    return {{quarter(0, 0), quarter(1, 0), quarter(0, 2), quarter(1, 2)}};
  }

  TF_FUSED_DEVICE static void MultiplyAdd(float* upper, float* lower, const A& a, const B& b) {
    TF_FUSED_UNROLL
    for (int j = 0; j < 4; j += 2) {
      MultiplyMatrices(T(), upper[j], upper[j + 1], lower[j], lower[j + 1], a.quarters,
                       b.quarters[j], b.quarters[j + 1]);
    }
  }
};

// The same step in float32. Each lane loads all the operands that its own 2x4 results need.
template <>
struct Fragments<float> {
  static constexpr int kDepth = 4;
  using Layout = WarpTile<16, 16>;
  struct A {
    Vector<float> rows[2];
  };
  struct B {
    Vector<float> rows[4];
  };

  TF_FUSED_DEVICE static A LoadA(Tile<float> a) {
    const auto load = [&](int row) {
      if (!a.transposed) return Vector<float>::LoadAligned(a.At(row, 0));
      return Vector<float>::Of([&](int k) { return *a.At(row, k); });
    };
    return {{load(Layout::Row(0)), load(Layout::Row(1))}};
  }
  TF_FUSED_DEVICE static B LoadB(Tile<float> b) {
    const auto load = [&](int j) {
      if (!b.transposed) return Vector<float>::LoadAligned(b.At(Layout::Column(j), 0));
      // The calls for j and j ^ 1 load the same pair, and the compiler merges the two loads.
      return Vector<float>::Of(
          [&](int k) { return Pair<float>::LoadAligned(b.At(Layout::Column(j & 2), k))[j % 2]; });
    };
    return {{load(0), load(1), load(2), load(3)}};
  }

  template <int kColumns>
  TF_FUSED_DEVICE static A TakeA(const WarpTile<16, kColumns>& a, int column) {
    const int owner = Lane() / 4 * 4 + column % 8 / 2;
    const auto row = [&](int i) {
      return Vector<float>::Of(
          [&](int k) { return Shuffle(a.own[i][column / 8 * 2 + k % 2], owner + k / 2); });
    };
    return {{row(0), row(1)}};
  }

  TF_FUSED_DEVICE static void MultiplyAdd(float* upper, float* lower, const A& a, const B& b) {
    TF_FUSED_UNROLL
    for (int k = 0; k < kDepth; ++k) {
      TF_FUSED_UNROLL
      for (int j = 0; j < 4; ++j) {
        upper[j] = fmaf(a.rows[0][k], b.rows[j][k], upper[j]);
        lower[j] = fmaf(a.rows[1][k], b.rows[j][k], lower[j]);
      }
    }
  }
};

// sums += a[kRows, kDepth] * transpose(b[kColumns, kDepth])
template <int kDepth, class T, int kRows, int kColumns>
TF_FUSED_DEVICE void MultiplyAdd(WarpTile<kRows, kColumns>& sums, Tile<T> a, Tile<T> b) {
  using Step = Fragments<T>;
  TF_FUSED_UNROLL_BY(kIsHalf<T> ? 4 : 1)
  for (int k = 0; k < kDepth; k += Step::kDepth) {
    typename Step::A left[kRows / 16];
    TF_FUSED_UNROLL
    for (int m = 0; m < kRows / 16; ++m) left[m] = Step::LoadA(a.From(16 * m, k));
    TF_FUSED_UNROLL
    for (int n = 0; n < kColumns / 16; ++n) {
      const typename Step::B right = Step::LoadB(b.From(16 * n, k));
      TF_FUSED_UNROLL
      for (int m = 0; m < kRows / 16; ++m) {
        Step::MultiplyAdd(sums.own[2 * m] + 4 * n, sums.own[2 * m + 1] + 4 * n, left[m], right);
      }
    }
  }
}

// The same product, where a is an earlier result in registers. It is rounded to T first.
template <int kDepth, class T, int kColumns>
TF_FUSED_DEVICE void MultiplyAdd(WarpTile<16, kColumns>& sums, const WarpTile<16, kDepth>& a,
                                 Tile<T> b) {
  using Step = Fragments<T>;
  TF_FUSED_UNROLL
  for (int k = 0; k < kDepth; k += Step::kDepth) {
    const typename Step::A left = Step::TakeA(a, k);
    TF_FUSED_UNROLL
    for (int n = 0; n < kColumns / 16; ++n) {
      Step::MultiplyAdd(sums.own[0] + 4 * n, sums.own[1] + 4 * n, left,
                        Step::LoadB(b.From(16 * n, k)));
    }
  }
}

}  // namespace tf_fused::cuda
