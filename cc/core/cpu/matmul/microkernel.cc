// The microkernel on vector registers. It covers the result with tiles of a few fixed shapes.
#include "cc/core/cpu/matmul/microkernel.h"

#include "cc/core/cpu/matmul/epilogue.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// The arguments of MultiplySegments, for one panel.
template <class Math>
struct TileOperands {
  Left<typename Math::Word> a;
  Panels<typename Math::Word> b;
  Matrix<typename Math::Sum> c;
  int64_t words;
  Into into;
  Wanted& wanted;
  Segments segments;
  const Destination* to;
  // The position of the next tile in `to`.
  int64_t column, row = 0;
};

// Computes `tiles` tiles, one below the other, and moves `operands` past them.
template <class Math, int kRows, int kVectors>
[[gnu::noinline]] void MultiplyTiles(TileOperands<Math>& operands, int64_t tiles) {
  using T = typename Math::Sum;
  using Word = typename Math::Word;
  const int64_t row_stride = operands.a.row_stride;
  int64_t row_bytes = row_stride * sizeof(Word);
  const int64_t a_step = operands.a.depth_stride;
  const int64_t b_step = operands.b.depth_stride;
  for (; tiles > 0; --tiles) {
    Vec<T> sums[kRows][kVectors] = {};
    // One pointer serves three rows of a, because x86 can address 0, 1 and 2 strides from it for
    // free.
    const Word* a[CeilDiv(kRows, 3)];
    const Word* b;
    // `ahead` indexes the list of wanted lines from its last entry, and counts up to 0. At the end
    // of the list, or without one, the loop prefetches the same line again and again, which is
    // cheaper than a branch.
    Wanted& wanted = operands.wanted;
    const bool wants = wanted.next < wanted.end;
    const uintptr_t cached = reinterpret_cast<uintptr_t>(&operands);
    const uintptr_t* const last = wants ? wanted.end - 1 : &cached;
    int64_t ahead = wants ? wanted.next - last : 0;
    const auto add_term = [&](int word) TF_FUSED_LAMBDA {
      Vec<Word> columns[kVectors];
      TF_FUSED_UNROLL
      for (int v = 0; v < kVectors; ++v) columns[v] = LoadBits<Vec<Word>>(b + v * kLanes<T>);
      b += b_step;
      // Keeps the optimiser from holding an offset for each unrolled term.
      asm("" : "+r"(b), "+r"(row_bytes));
      TF_FUSED_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const char* row = reinterpret_cast<const char*>(a[r / 3]) + r % 3 * row_bytes;
        const Vec<Word> factor = Math::Broadcast(reinterpret_cast<const Word*>(row) + word);
        TF_FUSED_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Math::MultiplyAdd(factor, columns[v], sums[r][v]);
        }
      }
    };
    const auto prefetch = [&]() TF_FUSED_LAMBDA {
      __builtin_prefetch(reinterpret_cast<const void*>(last[ahead]), 0, 2);
      ahead += ahead < 0;
    };
    const auto advance = [&](int64_t step) TF_FUSED_LAMBDA {
      TF_FUSED_UNROLL
      for (const Word*& pointer : a) {
        pointer += step;
        // Keeps the optimiser from trading these few pointers for one per row.
        asm("" : "+r"(pointer));
      }
    };
    for (int64_t segment = 0; segment < operands.segments.count; ++segment) {
      const Segments::Start start = operands.segments.starts[segment];
      TF_FUSED_UNROLL
      for (int r = 0; r < kRows; r += 3) a[r / 3] = operands.a.data + start.a + r * row_stride;
      b = operands.b.data + start.b;
      int64_t left = operands.words;
      // Unrolls by four where the loop's overhead matters: with AVX2, and with AVX-512 on a core
      // that runs two threads. With AVX-512, only a long sum repays the unrolling.
      if (kVectorBytes >= 32 && a_step == 1 && (kVectorBytes == 32 || left >= 256)) {
        for (; left >= 4; left -= 4) {
          TF_FUSED_UNROLL
          for (int word = 0; word < 4; ++word) add_term(word);
          prefetch();
          prefetch();
          advance(4);
        }
      }
      for (; left > 0; --left) {
        add_term(0);
        prefetch();
        advance(a_step);
      }
    }
    if (wants) wanted.next = ahead < 0 ? last + ahead : wanted.end;
    if (operands.to) {
      if (operands.into == Into::kAdd) AddToTile(sums, operands.c);
      WriteTile<Math, kLanes<T>>(sums, *operands.to, operands.row, operands.column);
    } else {
      StoreTile(sums, operands.c, operands.into);
    }
    operands.row += kRows;
    operands.a.data += kRows * row_stride;
    operands.c = operands.c.From(kRows);
  }
}

// Covers the rows of one panel with tiles, the tallest first.
template <class Math, int kVectors>
void MultiplyPanel(TileOperands<Math> operands, int64_t rows) {
  if constexpr (2 * kVectors <= kTileVectors) {
    if (rows >= kStripRows) MultiplyTiles<Math, kStripRows, kVectors>(operands, rows / kStripRows);
    rows %= kStripRows;
    if (rows >= 8) MultiplyTiles<Math, 8, kVectors>(operands, 1);
    rows %= 8;
  }
  // Two tiles of 4 keep the multipliers busy, where one of 6 and one of 2 would not.
  const int64_t fours = rows % kTileRows == 2 && rows > 2 ? 2 : rows % kTileRows / 4;
  const int64_t full = (rows - 4 * fours) / kTileRows;
  const int64_t rest = rows - 4 * fours - kTileRows * full;
  if (full > 0) MultiplyTiles<Math, kTileRows, kVectors>(operands, full);
  if (fours > 0) MultiplyTiles<Math, 4, kVectors>(operands, fours);
  if (rest == 3) MultiplyTiles<Math, 3, kVectors>(operands, 1);
  if (rest == 2) MultiplyTiles<Math, 2, kVectors>(operands, 1);
  if (rest == 1) MultiplyTiles<Math, 1, kVectors>(operands, 1);
}

// Calls MultiplyPanel with the fewest vectors that hold `columns`.
template <class Math, int kVectors = kTileVectors>
TF_FUSED_INLINE void MultiplyPanelOfWidth(const TileOperands<Math>& operands, int64_t rows,
                                          int64_t columns) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes<typename Math::Sum>) {
      return MultiplyPanelOfWidth<Math, kVectors - 1>(operands, rows, columns);
    }
  }
  MultiplyPanel<Math, kVectors>(operands, rows);
}

}  // namespace

template <class Math>
void MultiplySegments(Left<typename Math::Word> a, Panels<typename Math::Word> b, Segments segments,
                      Matrix<typename Math::Sum> c, int64_t rows, int64_t columns, int64_t words,
                      Into into, Wanted* wanted, const Destination* to) {
  Wanted nothing;
  for (int64_t column = 0; column < columns; column += kPanelWidth<Math>) {
    MultiplyPanelOfWidth<Math>(
        {a, b, c, words, into, wanted ? *wanted : nothing, segments, to, column}, rows,
        columns - column);
    b.data += b.panel_stride;
    c.data += kPanelWidth<Math>;
  }
}

#define TF_FUSED_INSTANTIATE(Math)                                                         \
  template void MultiplySegments<Math>(Left<Math::Word>, Panels<Math::Word>, Segments,     \
                                       Matrix<Math::Sum>, int64_t, int64_t, int64_t, Into, \
                                       Wanted*, const Destination*);
TF_FUSED_FOR_EACH_MATH(TF_FUSED_INSTANTIATE)

}  // namespace tf_fused::cpu::TF_FUSED_ISA
