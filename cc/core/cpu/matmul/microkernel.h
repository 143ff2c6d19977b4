// The register-tiled product under the matrix engine and attention.
#pragma once

#include "cc/core/base/arithmetic.h"
#include "cc/core/cpu/context.h"
#include "cc/core/cpu/simd/storage.h"
#include "cc/core/cpu/simd/transcendental.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A Math says how operands are packed and multiplied. A Word is as wide as a Sum, and holds
// kDepthPerWord consecutive terms of the sum.
template <class T>
struct PlainMath {
  using Sum = T;
  using Word = T;
  static constexpr int kDepthPerWord = 1;
  static constexpr Precision kPrecision = Precision::kFull;

  TF_FUSED_INLINE static Vec<T> Broadcast(const T* word) { return Splat(*word); }
  TF_FUSED_INLINE static Vec<T> MultiplyAdd(Vec<T> a, Vec<T> b, Vec<T> sum) {
    return Accumulate(a, b, sum);
  }
};

#if defined(TF_FUSED_EXTENDS)
// Two bfloat16 in a word, multiplied by the dot-product instruction. It is an extension's only
// Math: see extensions/hand_over.h.
struct PairMath {
  using Sum = float;
  using Word = uint32_t;
  static constexpr int kDepthPerWord = 2;
  static constexpr Precision kPrecision = Precision::kHalf;

  TF_FUSED_INLINE static Words Broadcast(const Word* word) { return Splat(*word); }
  TF_FUSED_INLINE static Vec<float> MultiplyAdd(Words a, Words b, Vec<float> sum) {
    return _mm512_dpbf16_ps(sum, BitCast<__m512bh>(a), BitCast<__m512bh>(b));
  }
  // Word i pairs lanes 2i and 2i + 1 of the two vectors laid end to end.
  TF_FUSED_INLINE static Words PairNeighbours(Vec<float> low, Vec<float> high) {
    return BitCast<Words>(_mm512_cvtne2ps_pbh(high, low));
  }
  // Word i pairs lane i of each.
  TF_FUSED_INLINE static Words PairAcross(Vec<float> first, Vec<float> second) {
    const auto halves = BitCast<Vec<uint16_t>>(PairNeighbours(first, second));
    return BitCast<Words>(Shuffle<Zip<kLanes<float>, 0>>(halves, halves));
  }
};
#define TF_FUSED_FOR_EACH_MATH(X) X(PairMath)
#else
#define TF_FUSED_FOR_EACH_MATH(X) X(PlainMath<float>) X(PlainMath<double>)
#endif

// Calls function(Math()) with this build's Math for inputs of `dtype`.
template <class Function>
auto WithMath([[maybe_unused]] DType dtype, const Function& function) {
#if defined(TF_FUSED_EXTENDS)
  return function(PairMath());
#else
  return dtype == DType::kFloat64 ? function(PlainMath<double>()) : function(PlainMath<float>());
#endif
}

// Calls function(TypeTag<S>) for the storage type of an operand that Math multiplies.
template <class Math, class Function>
TF_FUSED_INLINE void WithOperandType(DType dtype, const Function& function) {
  if constexpr (Math::kDepthPerWord == 2) {
    function(TypeTag<BFloat16>());
  } else if constexpr (std::is_same_v<typename Math::Sum, double>) {
    function(TypeTag<double>());
  } else {
    WithStorageTypeOf<float>(dtype, function);
  }
}

template <class Math>
constexpr int64_t WordsFor(int64_t depth) {
  return CeilDiv(depth, Math::kDepthPerWord);
}

// Whether the packed products run on AMX: see extensions/amx/product.h.
#if defined(TF_FUSED_AMX)
inline constexpr bool kUsesAmx = true;
#else
inline constexpr bool kUsesAmx = false;
#endif

// A tile is 6 rows by 4 vectors with 32 registers (24 sums, 4 of b, 1 of a), and 6 by 2 with 16.
// A tile at most half as wide is twice as tall, so strips of kStripRows suit both. AMX takes
// strips of 32 rows and panels of 32 columns.
inline constexpr int kTileRows = 6;
inline constexpr int kStripRows = kUsesAmx ? 32 : 2 * kTileRows;
inline constexpr int kTileVectors = kUsesAmx ? 2 : kRegisters / 8;
template <class Math>
inline constexpr int kPanelWidth = kTileVectors * kLanes<typename Math::Sum>;

// The left operand. Its words are broadcast one at a time, so any strides will do. AMX needs one
// of the two to be 1, and is fastest if that is the depth's.
template <class Word>
struct Left {
  const Word* data;
  int64_t row_stride;
  int64_t depth_stride;
};

// The right operand, in panels of kPanelWidth columns: panel by panel, one word of depth after
// another. Columns are padded to whole vectors.
template <class Word>
struct Panels {
  Word* data;
  int64_t panel_stride;
  int64_t depth_stride;
};

// Row-major, with columns padded to whole vectors.
template <class T>
struct Matrix {
  T* data;
  int64_t row_stride;

  T* row(int64_t i) const { return data + i * row_stride; }
  Matrix From(int64_t first_row, int64_t first_column = 0) const {
    return {row(first_row) + first_column, row_stride};
  }
  Left<T> AsLeft() const { return {data, row_stride, 1}; }
  Left<T> AsLeftTransposed() const { return {data, 1, row_stride}; }
  Panels<T> AsPanels() const { return {data, kTileVectors * kLanes<T>, row_stride}; }
};

// A row stride for `columns` elements. Long rows get an odd number of cache lines, so that a
// column does not fall into a few cache sets.
template <class T>
constexpr int64_t PaddedStride(int64_t columns) {
  constexpr int64_t kPerLine = 64 / sizeof(T);
  return columns <= 4 * kPerLine ? RoundUp(columns, kLanes<T>)
                                 : (CeilDiv(columns, kPerLine) | 1) * kPerLine;
}

template <class Element>
Matrix<Element> TakeMatrix(Arena& arena, int64_t rows, int64_t columns) {
  const int64_t stride = PaddedStride<Element>(columns);
  return {arena.Take<Element>(rows, stride), stride};
}

template <class T>
void Zero(Matrix<T> matrix, int64_t rows) {
  for (int64_t i = 0; i < rows * matrix.row_stride; i += kLanes<T>) {
    StoreBits(matrix.data + i, Vec<T>{});
  }
}

// A list of the addresses of cache lines. The microkernel prefetches one for every word or two that
// it multiplies, and moves `next` past it.
struct Wanted {
  const uintptr_t* next = nullptr;
  const uintptr_t* end = nullptr;
};

// Where the pieces of a sum lie, in words from the start of each operand.
struct Segments {
  struct Start {
    int64_t a, b;
  };
  const Start* starts;
  int64_t count;
};

enum class Into { kOverwrite, kAdd };

template <class V, int kRows, int kVectors, class T>
TF_FUSED_INLINE void StoreTile(const V (&sums)[kRows][kVectors], const Matrix<T> c, Into into) {
  const auto store = [&](bool add) TF_FUSED_LAMBDA {
    TF_FUSED_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TF_FUSED_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        T* to = c.row(r) + v * kLanes<T>;
        Store(to, add ? sums[r][v] + Load(to) : sums[r][v]);
      }
    }
  };
  into == Into::kAdd ? store(true) : store(false);
}

template <class V, int kRows, int kVectors, class T>
TF_FUSED_INLINE void AddToTile(V (&sums)[kRows][kVectors], const Matrix<T> c) {
  TF_FUSED_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TF_FUSED_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] += Load(c.row(r) + v * kLanes<T>);
  }
}

struct Destination;

// c[rows, columns] = or += a * b. Each sum runs over the segments, of `words` each, in order and
// from zero, so its bits do not depend on where it falls in a tile. It stays in a register
// throughout. With a destination, what c would receive goes through the epilogue to there instead.
template <class Math>
void MultiplySegments(Left<typename Math::Word> a, Panels<typename Math::Word> b, Segments segments,
                      Matrix<typename Math::Sum> c, int64_t rows, int64_t columns, int64_t words,
                      Into into, Wanted* wanted = nullptr, const Destination* to = nullptr);

template <class Math>
TF_FUSED_INLINE void MultiplyPacked(Left<typename Math::Word> a, Panels<typename Math::Word> b,
                                    Matrix<typename Math::Sum> c, int64_t rows, int64_t columns,
                                    int64_t words, Into into, Wanted* wanted = nullptr,
                                    const Destination* to = nullptr) {
  static constexpr Segments::Start kWhole = {0, 0};
  MultiplySegments<Math>(a, b, {&kWhole, 1}, c, rows, columns, words, into, wanted, to);
}

// Long chains of additions lose accuracy. With AMX, a strip of this depth stays in L1.
inline constexpr int64_t kChainWords = kUsesAmx ? 256 : 512;

// MultiplyPacked for any depth, which it cuts into such chains.
template <class Math>
TF_FUSED_INLINE void MultiplyInChains(Left<typename Math::Word> a, Panels<typename Math::Word> b,
                                      Matrix<typename Math::Sum> c, int64_t rows, int64_t columns,
                                      int64_t words, Into into, Wanted* wanted = nullptr,
                                      const Destination* to = nullptr) {
  for (; words > kChainWords; words -= kChainWords, into = Into::kAdd) {
    MultiplyPacked<Math>(a, b, c, rows, columns, kChainWords, into, wanted);
    a.data += kChainWords * a.depth_stride;
    b.data += kChainWords * b.depth_stride;
  }
  MultiplyPacked<Math>(a, b, c, rows, columns, words, into, wanted, to);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
