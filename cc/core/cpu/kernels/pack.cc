#include "cc/core/cpu/kernels/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// Reads a block as vectors of words. `inner` runs along the vectors and `outer` across them.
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

  // Calls use(read), where read(outer) is the vector that starts at word `inner`. Deciding how to
  // load out here keeps that decision out of the caller's loop.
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

  // Rows are short and far apart, which the hardware prefetchers do not follow.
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

  template <class LoadAt>
  TF_FUSED_INLINE V Read(int64_t outer, const LoadAt& load_at) const {
    const auto load = [&](int64_t o) TF_FUSED_LAMBDA {
      const int64_t offset = o < outer_.count ? outer_.offset(o) : kAbsent;
      return offset == kAbsent ? Bits{} : load_at(offset);
    };
    if constexpr (kOuterPerWord == 2) {
      return ZeroExtend(load(2 * outer)) | ZeroExtend(load(2 * outer + 1)) << 16;
    } else if constexpr (kInnerPerWord == 2) {
      return BitCast<V>(load(outer));
    } else {
      return Widen<typename Math::Sum, S>(load(outer));
    }
  }

  const S* data_;
  Positions inner_;
  Positions outer_;
};

// Where the vector of words (row, column...) goes. A matrix is panels that lie side by side.
template <class Word>
TF_FUSED_INLINE Word* Address(const Panels<Word>& to, int64_t row, int64_t column) {
  constexpr uint64_t kWidth = kTileVectors * kLanes<Word>;
  return to.data + row * to.depth_stride + column / kWidth * to.panel_stride + column % kWidth;
}

template <class Reader, class Word>
void Copy(const Reader reader, const Panels<Word> to) {
  // A few rows at a time: few enough for the cache's ways if they are a power of two apart.
  constexpr int kRows = 4;
  const int64_t rows = reader.outer_words();
  for (int64_t first = 0; first < rows; first += kRows) {
    const int64_t end = Min(rows, first + kRows);
    for (int64_t inner = 0; inner < reader.inner_words(); inner += Reader::kCount) {
      reader.WithColumn(inner, [&](const auto& read) TF_FUSED_LAMBDA {
        for (int64_t outer = first; outer < end; ++outer) {
          reader.Prefetch(outer + 2 * kRows, inner);
          StoreBits(Address(to, outer, inner), read(outer));
        }
      });
    }
  }
}

template <class Reader, class Word>
void CopyTransposed(const Reader reader, const Panels<Word> to) {
  constexpr int kCount = Reader::kCount;
  for (int64_t outer = 0; outer < reader.outer_words(); outer += kCount) {
    for (int64_t inner = 0; inner < reader.inner_words(); inner += kCount) {
      typename Reader::V square[kCount];
      reader.WithColumn(inner, [&](const auto& read) TF_FUSED_LAMBDA {
        for (int i = 0; i < kCount; ++i) {
          reader.Prefetch(outer + kCount + i, inner);
          square[i] = read(outer + i);
        }
      });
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
      block.along == direction ? Copy(reader, to) : CopyTransposed(reader, to);
    };
    // Only pairs make the two directions differ in more than their names.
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

}  // namespace tf_fused::cpu::TF_FUSED_ISA
