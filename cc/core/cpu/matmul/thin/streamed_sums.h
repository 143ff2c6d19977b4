// The inner loops of the streaming route, which multiplies a few rows of a by a large b. Here b
// goes from memory straight to the registers. Unlike in the microkernel, a tile of b stays in the
// registers, while the sums of each row are loaded, updated and stored.
#pragma once

#include "cc/core/cpu/matmul/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// How many terms make a chain. A chain's part of a is packed at once, and its products are summed
// before they are added to the total.
inline constexpr int kStreamedChain = 40 * kTileRows;

// The columns are cut into stretches of at most this many. Long stretches read memory fastest, but
// the sums of all rows should stay in L1.
inline constexpr int64_t kLongestStreamed = 2048;
inline Partition StreamedStretches(int64_t rows, int64_t width) {
  return Partition::AtMost(width, Min(kLongestStreamed, 8192 / rows), kCacheLine);
}

// Some rows of b. Row k has `width` adjacent elements from data[offsets[k]] on.
template <class S>
struct StreamedRows {
  const S* data;
  const int64_t* offsets;
  // The usual distance from one row to the next, which is used to prefetch later rows.
  int64_t stride;
  int64_t width;
};

// Accumulates a * b for one stretch of columns. Call Start, then AddChain for each chain of terms,
// and then read totals().
template <class S>
class StreamedSums {
 public:
  using T = ComputeType<S>;

  StreamedSums(int64_t most_rows, int64_t most_columns, Arena& arena)
      : factors_(TakeMatrix<T>(arena, most_rows, kStreamedChain)),
        sums_(TakeMatrix<T>(arena, most_rows, RoundUp(most_columns, kPanel))),
        totals_(TakeMatrix<T>(arena, most_rows, RoundUp(most_columns, kPanel))) {}

  void Start(int64_t rows, int64_t width) {
    sums_.row_stride = totals_.row_stride = PaddedStride<T>(RoundUp(width, kPanel));
    Zero(totals_, rows);
  }

  // Adds a * b to the totals, for at most kStreamedChain terms.
  void AddChain(const Block& a, const StreamedRows<S>& b) const {
    const int64_t rows = a.lines.count, terms = a.depth.count;
    PackRows<PlainMath<T>>(a, factors_);
    Zero(sums_, rows);
    // If b's rows follow each other in memory, they arrive fastest when read one at a time. But the
    // sums are then loaded and stored for every term, which is affordable only for a row or two of
    // a.
    const bool in_order = b.stride == b.width && rows <= 2;
    const int64_t ahead = in_order ? kBytesAhead / sizeof(S) : kTerms * b.stride;
    int64_t k = 0;
    for (; !in_order && k + kTerms <= terms; k += kTerms) AddTerms<kTerms>(b, k, rows, ahead);
    for (; k < terms; ++k) AddTerms<1>(b, k, rows, ahead);
    for (int64_t i = 0; i < rows * sums_.row_stride; i += kLanes<T>) {
      Store(totals_.data + i, Load(totals_.data + i) + Load(sums_.data + i));
    }
  }

  Matrix<T> totals() const { return totals_; }

 private:
  // A tile of b is 6 terms by 2 vectors with 16 registers, and by 4 with 32.
  static constexpr int kTerms = kTileRows;
  static constexpr int64_t kBytesAhead = 8192;
  static constexpr int kPanel = kTileVectors * kLanes<T>;

  // Adds the kCount terms from term k on to the sums of every row.
  template <int kCount>
  [[gnu::noinline]] void AddTerms(const StreamedRows<S>& b, int64_t k, int64_t rows,
                                  int64_t ahead) const {
    const S* from[kCount];
    TF_FUSED_UNROLL
    for (int t = 0; t < kCount; ++t) from[t] = b.data + b.offsets[k + t];
    const int64_t width = b.width;
    const Matrix<T> factors = factors_.From(0, k), sums = sums_;
    const auto add_panel = [&](int64_t j, int64_t count) TF_FUSED_LAMBDA {
      Vec<T> tile[kCount][kTileVectors];
      TF_FUSED_UNROLL
      for (int t = 0; t < kCount; ++t) {
        TF_FUSED_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          if (v * kLanes<T> * sizeof(S) % kCacheLine == 0)
            __builtin_prefetch(from[t] + j + v * kLanes<T> + ahead, 0, 2);
          tile[t][v] = Load(from[t] + j + v * kLanes<T>, count - v * kLanes<T>);
          KeepInRegister(tile[t][v]);
        }
      }
      for (int64_t i = 0; i < rows; ++i) {
        T* const to = sums.row(i) + j;
        Vec<T> own[kTileVectors];
        TF_FUSED_UNROLL
        for (int v = 0; v < kTileVectors; ++v) own[v] = Load(to + v * kLanes<T>);
        TF_FUSED_UNROLL
        for (int t = 0; t < kCount; ++t) {
          const Vec<T> factor = Splat(factors.row(i)[t]);
          TF_FUSED_UNROLL
          for (int v = 0; v < kTileVectors; ++v) own[v] = Accumulate(factor, tile[t][v], own[v]);
        }
        TF_FUSED_UNROLL
        for (int v = 0; v < kTileVectors; ++v) Store(to + v * kLanes<T>, own[v]);
      }
    };
    int64_t j = 0;
    for (; j + kPanel <= width; j += kPanel) add_panel(j, kPanel);
    if (j < width) add_panel(j, width - j);
  }

  Matrix<T> factors_, sums_, totals_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
