// What the threads share while they work on a chunk of tokens, and how that work is cut.
//
// A chunk is a run of tokens, and a block is a run of words of the vocabulary. A slab is a run of
// blocks, which share one partial sum of the gradient of `hidden`. These three cuts decide the
// order of sums, so none of them depends on the thread count.
#pragma once

#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/ops/linear_cross_entropy/cpu/softmax.h"
#include "cc/core/ops/linear_cross_entropy/cpu/tokens.h"

namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy {

// The most tokens in a chunk. Each chunk reads the kernel twice and passes once over its gradient,
// so chunks should be long. At this length a chunk's scratch (the padded logits, their summaries
// and the slabs' sums) is just under the size of the plain logits of 512 tokens.
inline constexpr int64_t kChunkTokens = 432 / kStripRows * kStripRows;
// The most words in a block. The microkernel sums this many terms in one chain (kChainWords).
inline constexpr int64_t kBlockWords = 512;
// Slabs average at least this many words for each channel. So the slabs' sums are at most an eighth
// as large as the logits, unless there is only one slab.
inline constexpr int64_t kSlabWordsPerChannel = 8;
// The longest side of anything that is packed at once.
inline constexpr int64_t kLongestSide = 2 * kChainWords;

// The array in which a gradient is summed. `data` is null if the gradient is not wanted.
template <class T>
struct Target {
  bool wanted = false;
  T* data = nullptr;
};

// A table of the offsets 0, stride, 2 * stride and so on, in the form that packing takes.
class Strided {
 public:
  Strided(int64_t stride, Context& context) : offsets_(context.arena.Take<int64_t>(kLongestSide)) {
    context.Once([&] {
      for (int64_t i = 0; i < kLongestSide; ++i) offsets_[i] = i * stride;
    });
  }
  Positions First(int64_t count) const { return {count, offsets_}; }

 private:
  int64_t* offsets_;
};

// Gives blocks of the kernel as the right operand of a product, whether it is [C, V] or [V, C].
class KernelView {
 public:
  KernelView(const Tensor& kernel, bool transposed, Context& context)
      : kernel_(kernel), transposed_(transposed), rows_(kernel.shape.dim(1), context) {}

  Block ColumnsOfWords(Range channels, Range words) const {
    return transposed_ ? ColumnsAreRows(words, channels) : AsItLies(channels, words);
  }
  Block ColumnsOfChannels(Range channels, Range words) const {
    return transposed_ ? AsItLies(words, channels) : ColumnsAreRows(channels, words);
  }

 private:
  const void* Corner(Range rows, Range columns) const {
    return ElementAt(kernel_.data, kernel_.dtype,
                     rows.begin * kernel_.shape.dim(1) + columns.begin);
  }
  Block AsItLies(Range rows, Range columns) const {
    return {Corner(rows, columns),
            kernel_.dtype,
            {columns.size()},
            rows_.First(rows.size()),
            Along::kLines};
  }
  Block ColumnsAreRows(Range rows, Range columns) const {
    return {Corner(rows, columns),
            kernel_.dtype,
            rows_.First(rows.size()),
            {columns.size()},
            Along::kDepth};
  }

  const Tensor& kernel_;
  bool transposed_;
  Strided rows_;
};

// How many columns of a right operand of this depth to pack at once, so that they stay in L2.
template <class Math>
int64_t ColumnsInCache(int64_t depth) {
  const int64_t bytes = Max(1, WordsFor<Math>(depth)) * sizeof(typename Math::Word);
  constexpr int64_t kPanel = kPanelWidth<Math>;
  return Clamp(BytesForPackedB() / bytes / kPanel * kPanel, kPanel, kBlockWords);
}

// Cuts `range` into pieces of `step`, of which the last may be shorter, and calls visit(piece).
template <class Visit>
TF_FUSED_INLINE void ForEachStep(Range range, int64_t step, const Visit& visit) {
  for (int64_t begin = range.begin; begin < range.end; begin += step) {
    visit(Range{begin, Min(begin + step, range.end)});
  }
}

// Prefetches the rows that a product is about to write, so that they arrive while it is computed.
template <class T>
TF_FUSED_INLINE void PrefetchRows(Matrix<T> matrix, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kCacheLine / sizeof(T)) {
      __builtin_prefetch(matrix.row(i) + j, 0, 2);
    }
  }
}

template <class Math>
Panels<typename Math::Word> PanelsOfDepth(typename Math::Word* data, int64_t depth) {
  return {data, WordsFor<Math>(depth) * kPanelWidth<Math>, kPanelWidth<Math>};
}

template <class Math>
struct Chunk {
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  Chunk(const Call& call, const Problem& problem, const Tokens<T>& tokens, Context& context)
      : problem(problem),
        tokens(tokens),
        hidden(call.input(kHidden)),
        bias(call.optional_input(kBias)),
        kernel(call.input(kKernel), problem.transposed, context),
        softmax(problem),
        capacity(Min(problem.tokens, kChunkTokens)),
        blocks{problem.words, Min(kBlockWords, RoundUp(problem.words, kPanelWidth<Math>))},
        row_stride(PaddedStride<T>(blocks.step)),
        workers(context.WorkersFor(static_cast<double>(capacity + 8) * problem.words *
                                   (problem.channels + 16) / kLanes<T>)),
        offsets(context.arena.Take<int64_t>(capacity)) {}

  // These give parts of the chunk's `hidden` for packing: some tokens with the channels as the
  // depth of the sum, or some channels with the tokens as the depth.
  Block LinesOfTokens(Range rows) const {
    return {hidden.data,
            hidden.dtype,
            {rows.size(), offsets + rows.begin},
            {problem.channels},
            Along::kDepth};
  }
  Block LinesOfChannels(Range channels) const {
    return {ElementAt(hidden.data, hidden.dtype, channels.begin),
            hidden.dtype,
            {channels.size()},
            {size(), offsets},
            Along::kLines};
  }

  int64_t size() const { return places.size(); }
  int64_t token(int64_t row) const { return tokens.At(places.begin + row); }
  // The logits of one block of words. `logits` holds the blocks one after another.
  Matrix<T> BlockIn(T* logits, int64_t block) const {
    return {logits + block * capacity * row_stride, row_stride};
  }

  const Problem& problem;
  const Tokens<T>& tokens;
  const Tensor& hidden;
  const Tensor* bias;
  KernelView kernel;
  Softmax<T> softmax;
  // The most tokens that a chunk has. All scratch is sized by this, and not by `places`.
  int64_t capacity;
  Partition blocks;
  int64_t row_stride;
  int workers;

  // The current chunk's places in the order of Tokens, and each of its tokens' offsets in `hidden`.
  Range places = {};
  int64_t* offsets;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy
