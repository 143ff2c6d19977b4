// The matrix product on AMX's tile registers, which the matrix engine and attention both use.
// matmul/microkernel.h defines word, strip and panel.
//
// A *block* of sums is a strip of 32 rows by a panel of 32 columns, and takes four tiles. A *step*
// adds 16 words of depth to it from two tiles of each operand, so that every load serves two
// products. A step uses all eight tiles, and should take 64 cycles. The strip stays in L1 while the
// panels are read one after another.
//
// Sums can leave the tiles only through memory, where vector code applies the epilogue to them. It
// does so for each block between the steps of the next block, so that the matrix unit and the
// vector unit work at the same time.
//
// Changing a tile's shape would clear all the tiles, so they always have their full size. Data that
// does not fill a tile is first copied into a square of zeros. A sum's bits do not depend on where
// it falls in a block.
#pragma once

#include "cc/core/cpu/extensions/amx/instructions.h"
#include "cc/core/cpu/matmul/microkernel.h"

namespace tf_fused::cpu::TF_FUSED_ISA::on_tiles {

using amx::kSide;
static_assert(kStripRows == 2 * kSide && kPanelWidth<PairMath> == 2 * kSide);

// The operands of a[rows, words] * b[words, columns], summed over the segments. One of a's two
// strides must be 1.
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

// Up to 32 rows of the result, and the two tiles that cover them. A tile that would pass the last
// row moves up, and overlaps another tile. So a tile is partly empty only in a product of under 16
// rows.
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

// Supplies the tiles of the left operand. They are loaded in place, or from a copy if the operand
// is transposed or does not fill the tile.
class LeftTiles {
 public:
  explicit LeftTiles(const Operands& p)
      : a_(p.a),
        rows_(Min(p.rows, kSide)),
        is_regular_(p.a.depth_stride == 1 && p.rows >= kSide),
        keeps_copies_(p.segments.count *
                          (is_regular_ ? p.words % kSide > 0 : CeilDiv(p.words, kSide)) <=
                      kMostCopies) {}

  // Starts a block. A strip's first block makes the copies, and its other blocks reuse them if they
  // all fitted.
  void StartBlock(bool is_first) { copies_ = is_first || !keeps_copies_, next_ = 0; }

  // Whether a full step of 16 words can load the operand in place.
  bool is_regular() const { return is_regular_; }

  TwoTiles InPlace(const Strip& strip, int64_t offset) const {
    const uint32_t* const start = a_.data + offset;
    return {start + strip.upper * a_.row_stride, start + strip.lower * a_.row_stride,
            a_.row_stride};
  }

  // Returns padded copies of the tiles at `place`, for a step of `words` that cannot load them in
  // place.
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

// Supplies the tiles of the right operand. They are loaded in place, except in a last step of under
// 16 words. That is padded with zeros here too, because the left's zeros times a stray NaN would be
// NaN.
class RightTiles {
 public:
  explicit RightTiles(const Operands& p) {
    for (int64_t i = p.words % kSide; i > 0 && i < kSide; ++i) {
      for (uint32_t* square : tail_) StoreBits(square + i * kSide, Words{});
    }
  }

  // Returns the tiles to load for a step of `words` at `place`.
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

// Runs one step. Tiles 0 to 3 hold the block's sums, row by row. Each load comes just before its
// first use, so that earlier products have the most time to finish reading that register.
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

// Holds a block's sums in memory, from when they leave the tiles until the epilogue has taken them.
template <class Epilogue>
class SavedSums {
 public:
  // The most rows that the epilogue takes at once.
  static constexpr int kGroup = 4;

  explicit SavedSums(const Epilogue& epilogue) : epilogue_(epilogue) {}

  // Stores the tiles of sums, and finishes the previous block while those stores are under way.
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

  // Passes up to `count` more rows of the saved block to the epilogue.
  TF_FUSED_INLINE void Finish(int64_t count) {
    if (rows_.size() == 0) return;
    const int64_t end = Min(rows_.begin + count, rows_.end);
    is_wide_ ? FinishUntil<2>(end) : FinishUntil<1>(end);
  }

 private:
  static constexpr int kStride = 2 * kSide;

  template <int kVectors>
  [[gnu::noinline]] void FinishUntil(int64_t end) {
    // These are local copies, because the compiler must assume that any store changes the members.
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
  // The part of the saved block that the epilogue has not yet taken.
  const float* next_ = nullptr;
  Range rows_ = {};
  int64_t column_ = 0;
  bool is_wide_ = false;
  int turn_ = 0;
  alignas(kCacheLine) float buffers_[2][kStripRows * kStride];
};

// Computes the product, and calls epilogue(sums[rows][vectors], row, column) on a few rows at a
// time. After each step it calls prefetch(work), where `work` is the number of vector multiply-adds
// that the step replaces.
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
      // The first step skips the epilogue, because the previous block's sums are still being
      // stored.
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
