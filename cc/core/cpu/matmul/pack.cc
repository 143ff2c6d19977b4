// The loops that pack a block: two that copy it, and one that transposes it.
#include "cc/core/cpu/matmul/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// How many rows ahead packing prefetches.
constexpr int kRowsAhead = 8;

// Reads a block as vectors of words. The inner direction runs along the vectors, and the outer one
// across them. A row here is all the words at one outer position.
template <class Math, class S, Along kAlong>
class Reader {
 public:
  using V = Vec<typename Math::Word>;
  static constexpr int kCount = kLanesOf<V>;

  explicit Reader(const Block& block)
      : data_(static_cast<const S*>(block.data)),
        inner_(kAlong == Along::kDepth ? block.depth : block.lines),
        outer_(kAlong == Along::kDepth ? block.lines : block.depth) {}

  int64_t inner_words() const { return CeilDiv(inner_.count, kInnerPerWord); }
  int64_t outer_words() const { return CeilDiv(outer_.count, kOuterPerWord); }

  // Calls use(read), where read(outer) returns the vector that starts at word `inner` of that row.
  // The choice between loading and gathering is made here, outside the caller's loop.
  template <class Use>
  TF_FUSED_INLINE void WithColumn(int64_t inner, const Use& use) const {
    const int64_t i = inner * kInnerPerWord;
    if (inner_.Adjacent(i, kLanesOf<Bits>)) {
      const S* start = data_ + inner_.offset(i);
      const int64_t count = inner_.count - i;
      use([&](int64_t outer) TF_FUSED_LAMBDA {
        return Read(outer, [&](int64_t offset)
                               TF_FUSED_LAMBDA { return LoadBits<Bits>(start + offset, count); });
      });
    } else {
      use([&](int64_t outer) {
        return Read(outer,
                    [&](int64_t offset) { return GatherBits<Bits>(data_ + offset, inner_, i); });
      });
    }
  }

  bool inner_is_contiguous() const { return !inner_.offsets || inner_.Adjacent(0, inner_.count); }

  // Calls use(vector) for each vector of row `outer`. The inner direction must be contiguous.
  template <class Use>
  TF_FUSED_INLINE void ForEachInRow(int64_t outer, const Use& use) const {
    const S* rows[kOuterPerWord];
    const S* ahead[kOuterPerWord];
    int64_t counts[kOuterPerWord];
    bool all_present = true;
    TF_FUSED_UNROLL
    for (int i = 0; i < kOuterPerWord; ++i) {
      const int64_t offset = OuterOffset(outer * kOuterPerWord + i);
      all_present &= offset != kAbsent;
      rows[i] = data_ + (offset == kAbsent ? 0 : offset + inner_.offset(0));
      ahead[i] = data_ + inner_.offset(0) +
                 outer_.offset(Min((outer + kRowsAhead) * kOuterPerWord + i, outer_.count - 1));
      counts[i] = offset == kAbsent ? 0 : inner_.count;
    }
    int64_t at = 0;
    for (; all_present && at + kLanesOf<Bits> <= inner_.count; at += kLanesOf<Bits>) {
      use(Assemble([&](int i) TF_FUSED_LAMBDA {
        __builtin_prefetch(ahead[i] + at);
        return LoadBits<Bits>(rows[i] + at);
      }));
    }
    for (; at < inner_.count; at += kLanesOf<Bits>) {
      use(Assemble([&](int i)
                       TF_FUSED_LAMBDA { return LoadBits<Bits>(rows[i] + at, counts[i] - at); }));
    }
  }

  // Calls use(outer, vectors) for each row of the whole panel that starts at word `inner`. The
  // inner direction must be contiguous.
  template <class Use>
  TF_FUSED_INLINE void ForEachRowOfPanel(int64_t inner, const Use& use) const {
    const S* start = data_ + inner_.offset(inner * kInnerPerWord);
    for (int64_t outer = 0; outer < outer_words(); ++outer) {
      V vectors[kTileVectors];
      TF_FUSED_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        vectors[v] = Read(outer, [&](int64_t offset) TF_FUSED_LAMBDA {
          return LoadBits<Bits>(start + offset + v * kLanesOf<Bits>);
        });
      }
      use(outer, vectors);
    }
  }
  int64_t whole_words() const { return inner_.count / kInnerPerWord; }

  // Whether the vector at word `inner` is full, and contiguous in memory.
  bool IsWhole(int64_t inner) const {
    const int64_t i = inner * kInnerPerWord;
    return i + kLanesOf<Bits> <= inner_.count && inner_.Adjacent(i, kLanesOf<Bits>);
  }
  // Whether the kCount rows from `outer` on all exist and have entries in the table of offsets.
  bool HasSquareOfRows(int64_t outer) const {
    const int64_t first = outer * kOuterPerWord;
    if (!outer_.offsets || first + kCount * kOuterPerWord > outer_.count) return false;
    int64_t any = 0;
    for (int i = 0; i < kCount * kOuterPerWord; ++i) any |= outer_.offsets[first + i];
    return any >= 0;
  }

  // Reads kCount vectors to be transposed. IsWhole and HasSquareOfRows must both hold.
  TF_FUSED_INLINE void ReadSquare(int64_t outer, int64_t inner, V (&square)[kCount]) const {
    constexpr int kRows = kCount * kOuterPerWord;
    const S* start = data_ + inner_.offset(inner * kInnerPerWord);
    const int64_t* rows = outer_.offsets + outer * kOuterPerWord;
    const int64_t* ahead =
        outer_.offsets + Min(outer * kOuterPerWord + kRows, outer_.count - kRows);
    TF_FUSED_UNROLL
    for (int row = 0; row < kRows; row += kOuterPerWord) {
      square[row / kOuterPerWord] = Assemble([&](int i) TF_FUSED_LAMBDA {
        __builtin_prefetch(start + ahead[row + i]);
        return LoadBits<Bits>(start + rows[row + i]);
      });
    }
  }

  // Prefetches the vector at (outer, inner). The hardware prefetchers do not follow rows that are
  // short and far apart.
  TF_FUSED_INLINE void Prefetch(int64_t outer, int64_t inner) const {
    TF_FUSED_UNROLL
    for (int64_t o = outer * kOuterPerWord; o < (outer + 1) * kOuterPerWord; ++o) {
      if (o < outer_.count) {
        __builtin_prefetch(data_ + outer_.offset(o) + inner_.offset(inner * kInnerPerWord));
      }
    }
  }

 private:
  static constexpr int kInnerPerWord = kAlong == Along::kDepth ? Math::kDepthPerWord : 1;
  static constexpr int kOuterPerWord = Math::kDepthPerWord / kInnerPerWord;
  using Bits = std::conditional_t<kInnerPerWord == 2, Vec<uint16_t>, Stored<typename Math::Sum, S>>;

  int64_t OuterOffset(int64_t o) const { return o < outer_.count ? outer_.offset(o) : kAbsent; }

  // Builds a vector of words. load(i) must return the stored bits of source row i, of which there
  // are two if each word pairs two rows, and otherwise one.
  template <class LoadRow>
  TF_FUSED_INLINE static V Assemble(const LoadRow& load) {
    if constexpr (kOuterPerWord == 2) {
      return ZeroExtend(load(0)) | ZeroExtend(load(1)) << 16;
    } else if constexpr (kInnerPerWord == 2) {
      return BitCast<V>(load(0));
    } else {
      return Widen<typename Math::Sum, S>(load(0));
    }
  }

  template <class LoadAt>
  TF_FUSED_INLINE V Read(int64_t outer, const LoadAt& load_at) const {
    return Assemble([&](int i) TF_FUSED_LAMBDA {
      const int64_t offset = OuterOffset(outer * kOuterPerWord + i);
      return offset == kAbsent ? Bits{} : load_at(offset);
    });
  }

  const S* data_;
  Positions inner_;
  Positions outer_;
};

// The address of word (row, column) in `to`. A Matrix can be written this way too, as panels that
// lie side by side.
template <class Word>
TF_FUSED_INLINE Word* Address(const Panels<Word>& to, int64_t row, int64_t column) {
  constexpr uint64_t kWidth = kTileVectors * kLanes<Word>;
  return to.data + row * to.depth_stride + column / kWidth * to.panel_stride + column % kWidth;
}

// Packs without transposing. It reads row by row, and prefetches the rows ahead.
template <class Reader, class Word>
void Copy(const Reader reader, const Panels<Word> to) {
  const int64_t rows = reader.outer_words();
  if (reader.inner_words() == 0) return;
  if (reader.inner_is_contiguous()) {
    for (int64_t outer = 0; outer < rows; ++outer) {
      Word* panel = to.data + outer * to.depth_stride;
      int vector = 0;
      reader.ForEachInRow(outer, [&](typename Reader::V words) TF_FUSED_LAMBDA {
        StoreBits(panel + vector * Reader::kCount, words);
        if (++vector == kTileVectors) vector = 0, panel += to.panel_stride;
      });
    }
    return;
  }
  for (int64_t first = 0; first < rows; first += kRowsAhead) {
    for (int64_t inner = 0; inner < reader.inner_words(); inner += Reader::kCount) {
      reader.WithColumn(inner, [&](const auto& read) TF_FUSED_LAMBDA {
        for (int64_t outer = first; outer < Min(rows, first + kRowsAhead); ++outer) {
          reader.Prefetch(outer + kRowsAhead, inner);
          StoreBits(Address(to, outer, inner), read(outer));
        }
      });
    }
  }
}

// Like Copy, for a block that is already in the cache. It goes panel by panel, so that the long
// loop is the inner one.
template <class Reader, class Word>
void CopyFetched(const Reader reader, const Panels<Word> to) {
  constexpr int kWidth = kTileVectors * Reader::kCount;
  int64_t inner = 0;
  for (; inner + kWidth <= reader.whole_words(); inner += kWidth) {
    Word* const panel = Address(to, 0, inner);
    reader.ForEachRowOfPanel(inner, [&](int64_t outer, const auto& vectors) TF_FUSED_LAMBDA {
      TF_FUSED_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        StoreBits(panel + outer * to.depth_stride + v * Reader::kCount, vectors[v]);
      }
    });
  }
  for (; inner < reader.inner_words(); inner += Reader::kCount) {
    Word* const column = Address(to, 0, inner);
    reader.WithColumn(inner, [&](const auto& read) TF_FUSED_LAMBDA {
      for (int64_t outer = 0; outer < reader.outer_words(); ++outer) {
        StoreBits(column + outer * to.depth_stride, read(outer));
      }
    });
  }
}

// Packs and transposes, one square of vectors at a time.
template <class Reader, class Word>
void CopyTransposed(const Reader reader, const Panels<Word> to) {
  constexpr int kCount = Reader::kCount;
  for (int64_t outer = 0; outer < reader.outer_words(); outer += kCount) {
    const bool rows_are_whole = reader.HasSquareOfRows(outer);
    for (int64_t inner = 0; inner < reader.inner_words(); inner += kCount) {
      typename Reader::V square[kCount];
      if (rows_are_whole && reader.IsWhole(inner)) {
        reader.ReadSquare(outer, inner, square);
      } else {
        // The loop below indexes this array, which forces it into memory. `square` is a separate
        // array so that it can stay in registers.
        typename Reader::V staged[kCount];
        reader.WithColumn(inner, [&](const auto& read) TF_FUSED_LAMBDA {
          for (int i = 0; i < kCount; ++i) {
            reader.Prefetch(outer + kCount + i, inner);
            staged[i] = read(outer + i);
          }
        });
        TF_FUSED_UNROLL
        for (int i = 0; i < kCount; ++i) square[i] = staged[i];
      }
      Transpose(square);
      Word* corner = Address(to, inner, outer);
      const int64_t rows = reader.inner_words() - inner;
      TF_FUSED_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (i < rows) StoreBits(corner + i * to.depth_stride, square[i]);
      }
    }
  }
}

// Packs so that vectors in the result run along `direction`.
template <class Math>
void Pack(const Block& block, Along direction, const Panels<typename Math::Word>& to) {
  WithOperandType<Math>(block.dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    const auto pack = [&](const auto& reader) {
      if (block.along != direction) return CopyTransposed(reader, to);
      block.fetched&& reader.inner_is_contiguous() ? CopyFetched(reader, to) : Copy(reader, to);
    };
    // With one number in a word, both directions are read alike. So one Reader serves both, with
    // the lines and the depth exchanged.
    if (block.along == Along::kDepth) {
      pack(Reader<Math, S, Along::kDepth>(block));
    } else if constexpr (Math::kDepthPerWord == 2) {
      pack(Reader<Math, S, Along::kLines>(block));
    } else {
      pack(Reader<Math, S, Along::kDepth>(
          {block.data, block.dtype, block.depth, block.lines, Along::kDepth}));
    }
  });
}

}  // namespace

template <class Math>
void PackRows(const Block& block, Matrix<typename Math::Word> to) {
  Pack<Math>(block, Along::kDepth, to.AsPanels());
}

template <class Math>
void PackPanels(const Block& block, Panels<typename Math::Word> to) {
  Pack<Math>(block, Along::kLines, to);
}

#define TF_FUSED_INSTANTIATE(Math)                                \
  template void PackRows<Math>(const Block&, Matrix<Math::Word>); \
  template void PackPanels<Math>(const Block&, Panels<Math::Word>);
TF_FUSED_FOR_EACH_MATH(TF_FUSED_INSTANTIATE)
#if defined(TF_FUSED_EXTENDS)
// An extension also packs plain floats, for decoding attention and for transposing sums.
TF_FUSED_INSTANTIATE(PlainMath<float>)
#endif

}  // namespace tf_fused::cpu::TF_FUSED_ISA
