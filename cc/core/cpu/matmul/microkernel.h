// The microkernel, which multiplies packed operands in registers, and the types that describe those
// operands. The matrix engine and the other CPU kernels share these terms:
//
//   depth   The dimension that a product sums over.
//   word    One lane of a packed operand. It holds one number, or two bfloat16 that are
//           neighbours along the depth.
//   strip   A few rows of the left operand, a.
//   panel   A few vectors' worth of columns of the right operand, b.
//   tile    The sums of some rows and one panel, which stay in registers along the depth.
#pragma once

#include "cc/core/base/arithmetic.h"
#include "cc/core/cpu/context.h"
#include "cc/core/cpu/simd/storage.h"
#include "cc/core/cpu/simd/transcendental.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A Math says how operands are packed and multiplied. Its Word is as wide as its Sum, and holds
// kDepthPerWord consecutive terms of the depth. In PlainMath, a word is one float or double.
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
// The Math with two bfloat16 in a word, which the dot-product instruction multiplies. It is the
// only Math in the build of an extension (see extensions/hand_over.h).
struct PairMath {
  using Sum = float;
  using Word = uint32_t;
  static constexpr int kDepthPerWord = 2;
  static constexpr Precision kPrecision = Precision::kHalf;

  TF_FUSED_INLINE static Words Broadcast(const Word* word) { return Splat(*word); }
  TF_FUSED_INLINE static Vec<float> MultiplyAdd(Words a, Words b, Vec<float> sum) {
    return _mm512_dpbf16_ps(sum, BitCast<__m512bh>(a), BitCast<__m512bh>(b));
  }
  // Rounds two vectors to bfloat16. Word i holds lanes 2i and 2i + 1 of the two laid end to end.
  TF_FUSED_INLINE static Words PairNeighbours(Vec<float> low, Vec<float> high) {
    return BitCast<Words>(_mm512_cvtne2ps_pbh(high, low));
  }
  // Rounds two vectors to bfloat16. Word i holds lane i of each.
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

// The number of words that `depth` terms take.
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

// A tile is 6 rows by 4 vectors with 32 registers (24 hold sums, 4 hold b and 1 holds a), and 6 by
// 2 with 16. A tile that is at most half as wide is twice as tall, so a strip of kStripRows suits
// both shapes. With AMX, a strip has 32 rows and a panel 32 columns.
inline constexpr int kTileRows = 6;
inline constexpr int kStripRows = kUsesAmx ? 32 : 2 * kTileRows;
inline constexpr int kTileVectors = kUsesAmx ? 2 : kRegisters / 8;
template <class Math>
inline constexpr int kPanelWidth = kTileVectors * kLanes<typename Math::Sum>;

// The left operand of the microkernel. Its words are broadcast one at a time, so it may have any
// strides. AMX needs one of the two strides to be 1, and is fastest if that is `depth_stride`.
template <class Word>
struct Left {
  const Word* data;
  int64_t row_stride;
  int64_t depth_stride;
};

// The right operand of the microkernel, cut into panels of kPanelWidth columns. Within a panel, the
// columns of each word of depth are adjacent. Columns are padded to whole vectors.
template <class Word>
struct Panels {
  Word* data;
  int64_t panel_stride;
  int64_t depth_stride;
};

// A view of a row-major matrix, whose rows are padded to whole vectors.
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

// Returns a row stride for `columns` elements. Long rows get an odd number of cache lines, so that
// the elements of a column spread over all the cache's sets.
template <class T>
constexpr int64_t PaddedStride(int64_t columns) {
  constexpr int64_t kPerLine = 64 / sizeof(T);
  return columns <= 4 * kPerLine ? RoundUp(columns, kLanes<T>)
                                 : (CeilDiv(columns, kPerLine) | 1) * kPerLine;
}

// Takes an uninitialised matrix from the arena.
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

// A list of cache lines that are needed soon (see wanted_lines.h). The microkernel prefetches one
// for every word or two that it multiplies, and moves `next` past it.
struct Wanted {
  const uintptr_t* next = nullptr;
  const uintptr_t* end = nullptr;
};

// The pieces of a sum whose terms are scattered in memory. Each gives its start in a and in b, in
// words.
struct Segments {
  struct Start {
    int64_t a, b;
  };
  const Start* starts;
  int64_t count;
};

// Whether a product overwrites its result or adds to it.
enum class Into { kOverwrite, kAdd };

// Stores a tile of sums in c, or adds it to c.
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

// Adds the contents of c to a tile of sums.
template <class V, int kRows, int kVectors, class T>
TF_FUSED_INLINE void AddToTile(V (&sums)[kRows][kVectors], const Matrix<T> c) {
  TF_FUSED_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TF_FUSED_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] += Load(c.row(r) + v * kLanes<T>);
  }
}

struct Destination;

// Sets c[rows, columns] to a * b, or adds a * b to it. Each sum starts from zero and runs through
// the segments in order, `words` of each, in a register. So its bits do not depend on where it
// falls in a tile. If `to` is given, the result goes through the epilogue into `to`, instead of
// into c.
template <class Math>
void MultiplySegments(Left<typename Math::Word> a, Panels<typename Math::Word> b, Segments segments,
                      Matrix<typename Math::Sum> c, int64_t rows, int64_t columns, int64_t words,
                      Into into, Wanted* wanted = nullptr, const Destination* to = nullptr);

// MultiplySegments for a depth that is all in one piece.
template <class Math>
TF_FUSED_INLINE void MultiplyPacked(Left<typename Math::Word> a, Panels<typename Math::Word> b,
                                    Matrix<typename Math::Sum> c, int64_t rows, int64_t columns,
                                    int64_t words, Into into, Wanted* wanted = nullptr,
                                    const Destination* to = nullptr) {
  static constexpr Segments::Start kWhole = {0, 0};
  MultiplySegments<Math>(a, b, {&kWhole, 1}, c, rows, columns, words, into, wanted, to);
}

// The most words that are summed in a register, because long chains of additions lose accuracy.
// With AMX, a strip of this depth also stays in L1.
inline constexpr int64_t kChainWords = kUsesAmx ? 256 : 512;

// MultiplyPacked for any depth. It sums kChainWords at a time, and adds those sums up in c.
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
