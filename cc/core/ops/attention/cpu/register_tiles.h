// The inner loops of attention's products. They compute one register tile of sums at a time, and
// pass it to an epilogue that the caller supplies. In this file, a tile is such a register tile, as
// in cpu/matmul/microkernel.h.
//
// Each epilogue takes seconds to compile, so include this only from source files.
#pragma once

#include "cc/core/ops/attention/cpu/tile_product.h"

#if defined(TF_FUSED_AMX)
#include "cc/core/cpu/extensions/amx/product.h"
#endif

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Adds `words` terms of left * b to a tile of sums.
template <class Math, int kRows, int kVectors>
TF_FUSED_INLINE void SumTile(Left<typename Math::Word> left, const typename Math::Word* b,
                             int64_t b_step, int64_t words,
                             Vec<typename Math::Sum> (&sums)[kRows][kVectors]) {
  using Word = typename Math::Word;
  // One pointer serves three rows, because x86 can address 0, 1 and 2 strides from it for free.
  const Word* a[CeilDiv(kRows, 3)];
  TF_FUSED_UNROLL
  for (int r = 0; r < kRows; r += 3) a[r / 3] = left.data + r * left.row_stride;
  int64_t row_bytes = left.row_stride * sizeof(Word);
  const auto add_term = [&]() TF_FUSED_LAMBDA {
    Vec<Word> columns[kVectors];
    TF_FUSED_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = LoadBits<Vec<Word>>(b + v * kLanes<Word>);
    TF_FUSED_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const char* row = reinterpret_cast<const char*>(a[r / 3]) + r % 3 * row_bytes;
      const Vec<Word> factor = Math::Broadcast(reinterpret_cast<const Word*>(row));
      TF_FUSED_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = Math::MultiplyAdd(factor, columns[v], sums[r][v]);
    }
    b += b_step;
    // The empty asm statements keep the optimiser from replacing these few pointers by one for each
    // row and term.
    asm("" : "+r"(b), "+r"(row_bytes));
    TF_FUSED_UNROLL
    for (const Word*& pointer : a) {
      pointer += left.depth_stride;
      asm("" : "+r"(pointer));
    }
  };
  // With 16 registers a term is so little work that the loop's overhead matters, so it is unrolled.
  for (; kRegisters == 16 && kRows * kVectors >= 8 && words >= 2; words -= 2)
    add_term(), add_term();
  for (; words > 0; --words) add_term();
}

// Computes `count` tiles, one below the other, in each panel of `columns`.
template <class Math, int kRows, int kVectors, class Epilogue>
[[gnu::noinline]] void MultiplyTiles(const Factors<Math>& factors, const Epilogue& given,
                                     int64_t first_row, int64_t count, Range columns,
                                     Lookahead& lookahead) {
  // These are local copies, because the compiler must assume that any store changes the originals.
  const Factors<Math> p = factors;
  const Epilogue epilogue = given;
  const auto* panel = p.b.data + columns.begin / kPanelWidth<Math> * p.b.panel_stride;
  for (int64_t column = columns.begin; column < columns.end; column += kPanelWidth<Math>) {
    for (int64_t row = first_row; row < first_row + count * kRows; row += kRows) {
      lookahead.Step(p.words * kRows * kVectors);
      Vec<typename Math::Sum> sums[kRows][kVectors] = {};
      SumTile<Math>({p.a.data + row * p.a.row_stride, p.a.row_stride, p.a.depth_stride}, panel,
                    p.b.depth_stride, p.words, sums);
      epilogue(sums, row, column);
    }
    panel += p.b.panel_stride;
  }
}

// Covers the rows from `row` on with tiles of height kRows, and what is left with the heights
// kLower.
template <class Math, int kVectors, int kRows, int... kLower, class Epilogue>
TF_FUSED_INLINE void CoverRows(const Factors<Math>& p, const Epilogue& epilogue, int64_t row,
                               Range columns, Lookahead& lookahead) {
  int64_t count = (p.rows - row) / kRows;
  // Two tiles of 4 keep the multipliers busy, where one of 6 and one of 2 would not.
  if (kRows == kTileRows && count > 0 && (p.rows - row) % kRows == 2) --count;
  if (count > 0) MultiplyTiles<Math, kRows, kVectors>(p, epilogue, row, count, columns, lookahead);
  if constexpr (sizeof...(kLower) > 0) {
    CoverRows<Math, kVectors, kLower...>(p, epilogue, row + count * kRows, columns, lookahead);
  }
}

// Covers `columns` with tiles. They must be whole panels, or a single narrower panel.
template <class Math, int kVectors = kTileVectors, class Epilogue>
TF_FUSED_INLINE void CoverColumns(const Factors<Math>& p, const Epilogue& epilogue, Range columns,
                                  Lookahead& lookahead) {
  if constexpr (kVectors > 1) {
    if (columns.size() <= (kVectors - 1) * kLanes<typename Math::Sum>) {
      return CoverColumns<Math, kVectors - 1>(p, epilogue, columns, lookahead);
    }
  }
  if constexpr (!Epilogue::kIsShort) {
    CoverRows<Math, kVectors, kTileRows, 4, 1>(p, epilogue, 0, columns, lookahead);
  } else if constexpr (2 * kVectors <= kTileVectors) {
    CoverRows<Math, kVectors, kStripRows, 8, 4, 1>(p, epilogue, 0, columns, lookahead);
  } else {
    CoverRows<Math, kVectors, kTileRows, 4, 2, 1>(p, epilogue, 0, columns, lookahead);
  }
}

// Computes a product, and calls epilogue(sums, row, column) for each tile. An epilogue whose
// `kIsShort` is false is compiled for fewer shapes of tile, which keeps the code small.
template <class Math, class Epilogue>
TF_FUSED_INLINE void MultiplyInTiles(const Factors<Math>& p, const Epilogue& epilogue,
                                     Lookahead& lookahead) {
#if defined(TF_FUSED_AMX)
  static constexpr TF_FUSED_ISA::Segments::Start kWhole = {0, 0};
  on_tiles::Multiply({p.a, p.b, {&kWhole, 1}, p.rows, p.columns, p.words}, epilogue,
                     [&](int64_t work) TF_FUSED_LAMBDA { lookahead.Step(work); });
#else
  const int64_t padded = RoundUp(p.columns, kLanes<typename Math::Sum>);
  const int64_t in_panels = padded - padded % kPanelWidth<Math>;
  for (Range part : {Range{0, in_panels}, Range{in_panels, padded}}) {
    if (part.size() > 0) CoverColumns<Math>(p, epilogue, part, lookahead);
  }
#endif
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
