// Computes a chunk's logits, hidden * kernel + bias, and the summaries of them that the loss needs.
#pragma once

#include "cc/core/cpu/matmul/route.h"
#include "cc/core/cpu/matmul/thin/streamed_sums.h"
#include "cc/core/ops/linear_cross_entropy/cpu/chunk.h"

namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy {

template <class Math>
class Logits {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  // `keeps` says whether the logits are kept for the gradients. If not, each block of them is
  // overwritten once it is summarized.
  Logits(const Chunk<Math>& chunk, bool keeps, Arena& arena)
      : chunk_(chunk),
        keeps_(keeps),
        depths_(Partition::AtMost(chunk.problem.channels, kChainWords * Math::kDepthPerWord,
                                  kLanes<T> * Math::kDepthPerWord)),
        columns_(Min(ColumnsInCache<Math>(depths_.step), chunk.blocks.step)),
        hidden_(TakeMatrix<Word>(arena, chunk.capacity, WordsFor<Math>(chunk.problem.channels))),
        kept_(arena.Take<T>(keeps ? chunk.blocks.count() : 0, chunk.capacity * chunk.row_stride)),
        summaries_(arena.Take<Summary<T>>(chunk.blocks.count(), chunk.capacity)),
        label_logits_(arena.Take<T>(chunk.capacity)) {}

  void Make(Context& context) const {
    const Chunk<Math>& c = chunk_;
    const Partition strips = {c.size(), 4 * kStripRows};
    context.ParallelFor(strips.count(), c.workers, [&](int64_t task) {
      PackRows<Math>(c.LinesOfTokens(strips[task]), hidden_.From(strips[task].begin));
    });
    // Tasks divide the tokens too, but only if there are too few blocks of words for the threads.
    const int64_t cuts = Min(CeilDiv(4 * c.workers - 3, c.blocks.count()), CeilDiv(c.capacity, 48));
    const Partition rows = Partition::Into(c.size(), cuts, kStripRows);
    context.ParallelForWithScratch(c.blocks.count() * cuts, c.workers, [&](Arena& arena) {
      const Room room = {arena.Take<Word>(columns_, WordsFor<Math>(depths_.step)),
                         arena.Take<T>(c.blocks.step),
                         arena.Take<T>(keeps_ ? 0 : c.capacity, c.row_stride),
                         {kMostStreamedRows, c.blocks.step, arena}};
      return Task{[this, room, rows, cuts](int64_t task) {
        if (task % cuts < rows.count()) MakeBlock(task / cuts, rows[task % cuts], room);
      }};
    });
  }

  // These three give the results of Make. Only an active token is sure to have a label_logit.
  RowSummary SummaryOf(int64_t row) const {
    return chunk_.softmax.Merge(summaries_ + row, chunk_.capacity, chunk_.blocks);
  }
  T label_logit(int64_t row) const { return label_logits_[row]; }
  Matrix<T> Kept(int64_t block) const { return chunk_.BlockIn(kept_, block); }

 private:
  // One thread's scratch.
  struct Room {
    Word* panels;
    T* bias;
    T* logits;
    StreamedSums<T> streamed;
  };

  void MakeBlock(int64_t block, Range rows, const Room& room) const {
    const Chunk<Math>& c = chunk_;
    const Range words = c.blocks[block];
    const Matrix<T> logits = keeps_ ? Kept(block) : c.BlockIn(room.logits, 0);
    if (Streams()) {
      Stream(rows, words, room.streamed, logits);
    } else {
      ForEachStep(words, columns_, [&](Range some) {
        Multiply(rows, some, room.panels, logits.From(0, some.begin - words.begin));
      });
    }
    WidenBias(words, room.bias);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      summaries_[block * c.capacity + row] =
          c.softmax.Summarize(logits.row(row), room.bias, words.size());
      const int64_t label = c.tokens.label(c.token(row));
      if (words.begin <= label && label < words.end) {
        label_logits_[row] = logits.row(row)[label - words.begin];
      }
    }
  }

  void Multiply(Range rows, Range words, Word* room, Matrix<T> products) const {
    // Without channels there is one empty sum, which writes zeros.
    for (int64_t i = 0; i < Max(1, depths_.count()); ++i) {
      const Range channels = depths_[i];
      const Panels<Word> panels = PanelsOfDepth<Math>(room, channels.size());
      if (channels.size() > 0) {
        PackPanels<Math>(chunk_.kernel.ColumnsOfWords(channels, words), panels);
      }
      ForEachStep(rows, kStripRows, [&](Range strip) {
        PrefetchRows(products.From(strip.begin), strip.size(), words.size());
        MultiplyPacked<Math>(hidden_.From(strip.begin, WordsFor<Math>(channels.begin)).AsLeft(),
                             panels, products.From(strip.begin), strip.size(), words.size(),
                             WordsFor<Math>(channels.size()), i ? Into::kAdd : Into::kOverwrite);
      });
    }
  }

  // Whether to read the kernel in place. For a few tokens, packing it costs more than it saves.
  bool Streams() const {
    return chunk_.size() <= kMostStreamedRows && !chunk_.problem.transposed &&
           SizeOf(chunk_.hidden.dtype) == sizeof(T);
  }

  void Stream(Range rows, Range words, StreamedSums<T> sums, Matrix<T> products) const {
    Report(Route::kStreaming);
    sums.Start(rows.size(), words.size());
    ForEachStep({0, chunk_.problem.channels}, kStreamedChain, [&](Range channels) {
      Block tokens = chunk_.LinesOfTokens(rows);
      tokens.data = static_cast<const T*>(tokens.data) + channels.begin;
      tokens.depth = {channels.size()};
      const Block kernel = chunk_.kernel.ColumnsOfWords(channels, words);
      sums.AddChain(tokens, {static_cast<const T*>(kernel.data), kernel.depth.offsets,
                             chunk_.problem.words, words.size()});
    });
    for (int64_t i = 0; i < rows.size(); ++i) {
      std::copy_n(sums.totals().row(i), RoundUp(words.size(), kLanes<T>),
                  products.row(rows.begin + i));
    }
  }

  void WidenBias(Range words, T* to) const {
    const Tensor* bias = chunk_.bias;
    WithOperandType<Math>(chunk_.hidden.dtype, [&](auto tag) {
      using S = TF_FUSED_TYPE_OF(tag);
      ForEachVector<T>(words.size(), [&](int64_t j, int64_t count) TF_FUSED_LAMBDA {
        Store(to + j, bias ? Load(bias->as<S>() + words.begin + j, count) : Vec<T>{});
      });
    });
  }

  const Chunk<Math>& chunk_;
  bool keeps_;
  Partition depths_;
  int64_t columns_;
  Matrix<Word> hidden_;
  T* kept_;
  Summary<T>* summaries_;
  T* label_logits_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy
