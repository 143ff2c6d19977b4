// The product on AMX's tiles, under both the matrix engine and attention.
//
// A *block* of sums is a strip of 32 rows by a panel of 32 columns, in four tiles. A *step* adds 16
// words of depth to it from two tiles of each operand, so that every load serves two products. That
// takes all eight tiles, and 64 cycles. The strip stays in L1 while the panels stream past it.
//
// Sums leave the tiles only through memory, and vector code finishes them from there. It finishes
// each block between the steps of the next, so that the two units work at the same time.
//
// Changing a tile's shape would clear all the tiles, so they are always whole. What does not fill
// one is first copied into a square of zeros. A sum's bits do not depend on where it falls in a
// block.
#pragma once

#include "cc/core/cpu/extensions/amx/instructions.h"
#include "cc/core/cpu/matmul/microkernel.h"

namespace tf_fused::cpu::TF_FUSED_ISA::on_tiles {

using amx::kSide;
static_assert(kStripRows == 2 * kSide && kPanelWidth<PairMath> == 2 * kSide);

// a[rows, words] * b[words, columns], summed over the segments. One of a's two strides is 1.
struct Operands {
  Left<uint32_t> a;
  Panels<uint32_t> b;
  Segments segments;
  int64_t rows, columns, words;
};

// Where the two tiles of one operand lie for a step. The stride is in words.
struct TwoTiles {
  const uint32_t *first, *second;
  int64_t stride;

  void Advance(int64_t words) { first += words, second += words; }
};

// Some rows of the result, and the two tiles that cover them. At the last row a tile moves up, over
// rows that another tile has too, so only a product of under 16 rows leaves one partly empty.
struct Strip {
  Strip(int64_t row, int64_t total)
      : rows{row, Min(row + kStripRows, total)},
        upper(Clamp(row, 0, total - kSide)),
        lower(Clamp(row + kSide, 0, total - kSide)) {}

  bool has_two_tiles() const { return rows.size() > kSide; }

  Range rows;
  // The first row of each tile.
  int64_t upper, lower;
};

// The left operand. It is loaded in place, unless it is transposed or does not fill the tile.
class LeftTiles {
 public:
  explicit LeftTiles(const Operands& p)
      : a_(p.a),
        rows_(Min(p.rows, kSide)),
        is_regular_(p.a.depth_stride == 1 && p.rows >= kSide),
        keeps_copies_(p.segments.count *
                          (is_regular_ ? p.words % kSide > 0 : CeilDiv(p.words, kSide)) <=
                      kMostCopies) {}

  // The strip's first block makes the copies, and the others use them again if there was room.
  void StartBlock(bool is_first) { copies_ = is_first || !keeps_copies_, next_ = 0; }

  // Whether a step of 16 words can load it in place.
  bool is_regular() const { return is_regular_; }

  TwoTiles InPlace(const Strip& strip, int64_t offset) const {
    const uint32_t* const start = a_.data + offset;
    return {start + strip.upper * a_.row_stride, start + strip.lower * a_.row_stride,
            a_.row_stride};
  }

  // For any other step, of `words`.
  TF_FUSED_INLINE TwoTiles CopyOf(TwoTiles place, int64_t words, bool has_two_tiles) {
    auto& squares = squares_[next_++ % kMostCopies];
    if (copies_) Copy(place.first, words, squares[0]);
    if (copies_ && has_two_tiles) Copy(place.second, words, squares[1]);
    return {squares[0], squares[1], kSide};
  }

 private:
  static constexpr int kMostCopies = 8;

  [[gnu::noinline]] void Copy(const uint32_t* from, int64_t words, uint32_t* to) const {
    const bool transposes = a_.depth_stride != 1;
    const int64_t lines = transposes ? words : rows_, length = transposes ? rows_ : words;
    const int64_t stride = transposes ? a_.depth_stride : a_.row_stride;
    Words square[kSide];
    TF_FUSED_UNROLL
    for (int i = 0; i < kSide; ++i) {
      square[i] = i < lines ? LoadBits<Words>(from + i * stride, length) : Words{};
    }
    if (transposes) Transpose(square);
    TF_FUSED_UNROLL
    for (int i = 0; i < kSide; ++i) StoreBits(to + i * kSide, square[i]);
  }

  const Left<uint32_t> a_;
  const int64_t rows_;
  const bool is_regular_, keeps_copies_;
  bool copies_ = true;
  unsigned next_ = 0;
  alignas(kCacheLine) uint32_t squares_[kMostCopies][2][kSide * kSide];
};

// The right operand. It is loaded in place, but for the last words of a depth that does not fill
// its last step. Those get zeros after them as the left's do, because zero times a NaN is NaN.
class RightTiles {
 public:
  explicit RightTiles(const Operands& p) {
    for (int64_t i = p.words % kSide; i > 0 && i < kSide; ++i) {
      for (uint32_t* square : tail_) StoreBits(square + i * kSide, Words{});
    }
  }

  // For a step of `words`.
  TF_FUSED_INLINE TwoTiles For(TwoTiles place, int64_t words, bool has_two_tiles) {
    if (words == kSide) return place;
    for (int64_t i = 0; i < words; ++i, place.Advance(place.stride)) {
      StoreBits(tail_[0] + i * kSide, LoadBits<Words>(place.first));
      if (has_two_tiles) StoreBits(tail_[1] + i * kSide, LoadBits<Words>(place.second));
    }
    return {tail_[0], tail_[1], kSide};
  }

 private:
  alignas(kCacheLine) uint32_t tail_[2][kSide * kSide];
};

// Tiles 0 to 3 are the sums, row by row. Each load comes just before its first use, which gives the
// products that still read the register's old contents the most time.
TF_FUSED_INLINE void AddStep(TwoTiles a, TwoTiles b, bool is_tall, bool is_wide) {
  amx::LoadTile<4>(a.first, a.stride);
  amx::StreamTile<6>(b.first, b.stride);
  amx::AddProduct<0, 4, 6>();
  if (is_wide) {
    amx::StreamTile<7>(b.second, b.stride);
    amx::AddProduct<1, 4, 7>();
  }
  if (is_tall) {
    amx::LoadTile<5>(a.second, a.stride);
    amx::AddProduct<2, 5, 6>();
    if (is_wide) amx::AddProduct<3, 5, 7>();
  }
}

// The sums of a block on their way from the tiles to the epilogue.
template <class Epilogue>
class SavedSums {
 public:
  // The most rows that the epilogue takes at once.
  static constexpr int kGroup = 4;

  explicit SavedSums(const Epilogue& epilogue) : epilogue_(epilogue) {}

  // Saves the tiles, and finishes the block before theirs while those stores are under way.
  TF_FUSED_INLINE void Save(const Strip& strip, int64_t column, bool is_wide) {
    float* const upper = buffers_[turn_ ^= 1];
    float* const lower = upper + (strip.lower - strip.upper) * kStride;
    amx::SaveTile<0>(upper, kStride);
    if (is_wide) amx::SaveTile<1>(upper + kSide, kStride);
    if (strip.has_two_tiles()) amx::SaveTile<2>(lower, kStride);
    if (strip.has_two_tiles() && is_wide) amx::SaveTile<3>(lower + kSide, kStride);
    Finish(kStripRows);
    next_ = upper + (strip.rows.begin - strip.upper) * kStride;
    rows_ = strip.rows, column_ = column, is_wide_ = is_wide;
  }

  // Finishes up to `count` more rows.
  TF_FUSED_INLINE void Finish(int64_t count) {
    if (rows_.size() == 0) return;
    const int64_t end = Min(rows_.begin + count, rows_.end);
    is_wide_ ? FinishUntil<2>(end) : FinishUntil<1>(end);
  }

 private:
  static constexpr int kStride = 2 * kSide;

  template <int kVectors>
  [[gnu::noinline]] void FinishUntil(int64_t end) {
    // A store might change the originals, for all that the compiler knows.
    const Epilogue epilogue = epilogue_;
    const int64_t column = column_;
    const float* from = next_;
    int64_t row = rows_.begin;
    const auto finish = [&](auto height) TF_FUSED_LAMBDA {
      for (; row + height <= end; row += height, from += height * kStride) {
        Vec<float> sums[height.value][kVectors];
        TF_FUSED_UNROLL
        for (int r = 0; r < height.value; ++r) {
          TF_FUSED_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[r][v] = Load(from + r * kStride + v * kSide);
        }
        epilogue(sums, row, column);
      }
    };
    finish(std::integral_constant<int, kGroup>());
    finish(std::integral_constant<int, 1>());
    next_ = from, rows_.begin = end;
  }

  const Epilogue& epilogue_;
  // What is still to be finished.
  const float* next_ = nullptr;
  Range rows_ = {};
  int64_t column_ = 0;
  bool is_wide_ = false;
  int turn_ = 0;
  alignas(kCacheLine) float buffers_[2][kStripRows * kStride];
};

// Calls epilogue(sums[rows][vectors], row, column) for all of the product, a few rows at a time.
// Calls prefetch(work) at each step, with the multiply-adds of vectors that the step stands for.
template <class Epilogue, class Prefetch>
void Multiply(const Operands p, const Epilogue& epilogue, const Prefetch& prefetch) {
  LeftTiles left(p);
  RightTiles right(p);
  SavedSums<Epilogue> saved(epilogue);
  const int64_t steps = Max(1, p.segments.count * CeilDiv(p.words, kSide));
  const int64_t rows_per_step = RoundUp(CeilDiv(kStripRows, steps), saved.kGroup);
  for (int64_t row = 0; row < p.rows; row += kStripRows) {
    const Strip strip(row, p.rows);
    const uint32_t* panel = p.b.data;
    for (int64_t column = 0; column < p.columns; column += 2 * kSide, panel += p.b.panel_stride) {
      const bool is_tall = strip.has_two_tiles(), is_wide = p.columns - column > kSide;
      // At the first step, the block before this one is still on its way out of the tiles.
      bool is_first = true;
      const auto step = [&](TwoTiles a, TwoTiles b, int64_t words) TF_FUSED_LAMBDA {
        AddStep(a, b, is_tall, is_wide);
        prefetch(words * strip.rows.size() * (1 + is_wide));
        if (!std::exchange(is_first, false)) saved.Finish(rows_per_step);
      };
      amx::Clear<0>(), amx::Clear<1>(), amx::Clear<2>(), amx::Clear<3>();
      left.StartBlock(column == 0);
      for (int64_t segment = 0; segment < p.segments.count; ++segment) {
        const Segments::Start start = p.segments.starts[segment];
        TwoTiles a = left.InPlace(strip, start.a);
        TwoTiles b = {panel + start.b, panel + start.b + kSide, p.b.depth_stride};
        int64_t rest = p.words;
        for (; left.is_regular() && rest >= kSide; rest -= kSide) {
          step(a, b, kSide);
          a.Advance(kSide), b.Advance(kSide * b.stride);
        }
        for (; rest > 0; rest -= kSide) {
          const int64_t words = Min(rest, kSide);
          step(left.CopyOf(a, words, is_tall), right.For(b, words, is_wide), words);
          a.Advance(words * p.a.depth_stride), b.Advance(words * b.stride);
        }
      }
      saved.Save(strip, column, is_wide);
    }
  }
  saved.Finish(kStripRows);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::on_tiles
