// The two products that give the gradients of `hidden` and of the kernel. A task takes a slab (see
// chunk.h), one block of words at a time. It turns the block's logits into their gradients, and
// uses those in both products while they are in the cache.
#pragma once

#include "cc/core/ops/linear_cross_entropy/cpu/logits.h"

namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy {

template <class Math>
class GradientSums {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  // `dkernel` and `dbias` are summed over all chunks. Each chunk writes its own rows of `dhidden`,
  // which may be of a half type.
  GradientSums(const Chunk<Math>& chunk, const Logits<Math>& logits, const Tensor* dhidden,
               Target<T> dkernel, Target<T> dbias, Context& context)
      : chunk_(chunk),
        logits_(logits),
        dhidden_(dhidden),
        dkernel_(dkernel),
        dbias_(dbias),
        channels_(chunk.problem.channels),
        slabs_(Partition::Into(chunk.blocks.count(),
                               chunk.blocks.count() * kBlockWords /
                                   Max(kBlockWords, kSlabWordsPerChannel * channels_))),
        groups_(ChooseGroups()),
        gradient_rows_(PaddedStride<Operand>(chunk.blocks.step), context),
        rows_(context.arena.Take<RowGradient<T>>(chunk.capacity)),
        hidden_(TakeMatrix<Word>(context.arena,
                                 dkernel.wanted ? RoundUp(channels_, kPanelWidth<Math>) : 0,
                                 WordsFor<Math>(chunk.capacity))),
        slab_sums_(TakeMatrix<T>(context.arena, dhidden ? slabs_.count() * chunk.capacity : 0,
                                 channels_)) {}

  void SetRow(int64_t row, RowGradient<T> gradient) const { rows_[row] = gradient; }

  // Adds the current chunk's share to the gradients. Logits::Make must have run, and SetRow for
  // each row.
  void AddChunk(Context& context) const {
    const Chunk<Math>& c = chunk_;
    if (dkernel_.wanted) PackHidden(context);
    const int64_t groups = Max(1, groups_.count());
    context.ParallelForWithScratch(slabs_.count() * groups, c.workers, [&](Arena& arena) {
      return Task{[this, groups, room = TakeRoom(arena)](int64_t task) {
        AddSlab(task / groups, groups_[task % groups], room);
      }};
    });
    if (dhidden_) WriteHiddenGradient(context);
  }

 private:
  // The type in which the gradients of the logits are multiplied.
  using Operand = std::conditional_t<Math::kDepthPerWord == 2, BFloat16, T>;
  static constexpr DType kOperandType = Math::kDepthPerWord == 2 ? DType::kBFloat16
                                        : sizeof(T) == 8         ? DType::kFloat64
                                                                 : DType::kFloat32;

  // One thread's scratch.
  struct Room {
    // The gradients of one block of hidden * kernel + bias, before the soft cap.
    Matrix<Operand> gradients;
    Matrix<Word> transposed;
    Word* panels;
    Matrix<T> strip;
    T* bias_sums;
  };

  Room TakeRoom(Arena& arena) const {
    const Chunk<Math>& c = chunk_;
    const bool transposes = dkernel_.wanted && c.problem.transposed;
    const int64_t depth = Max(c.capacity, c.blocks.step);
    return {TakeMatrix<Operand>(arena, c.capacity, c.blocks.step),
            TakeMatrix<Word>(arena, transposes ? c.blocks.step : 0, WordsFor<Math>(c.capacity)),
            arena.Take<Word>(columns(), WordsFor<Math>(depth)),
            TakeMatrix<T>(arena, kStripRows, columns()), arena.Take<T>(c.blocks.step)};
  }
  int64_t columns() const { return ColumnsInCache<Math>(Max(chunk_.capacity, chunk_.blocks.step)); }

  // Cuts the channels into groups, so that several threads can share a slab. Each of them computes
  // the gradients of the logits again, so this picks the cut that should finish first.
  Partition ChooseGroups() const {
    // Computing those gradients takes about as long as multiplying them for this many channels.
    constexpr double kOverhead = 32;
    const int workers = chunk_.workers;
    Partition best = Partition::Into(channels_, 1, kPanelWidth<Math>);
    if (workers == 1 || (!dhidden_ && !dkernel_.wanted)) return best;
    const auto time = [&](Partition groups) {
      return (CeilDiv(slabs_.count() * groups.count(), workers) + 0.25) * (groups.step + kOverhead);
    };
    for (int count = 2; count <= 4 * workers; ++count) {
      const Partition groups = Partition::Into(channels_, count, kPanelWidth<Math>);
      if (time(groups) < time(best)) best = groups;
    }
    return best;
  }

  // Packs the chunk's `hidden` for the kernel's gradient, which sums over tokens. It is the right
  // operand if the kernel is transposed, and otherwise the left.
  void PackHidden(Context& context) const {
    const Partition pieces = {channels_, kPanelWidth<Math>};
    context.ParallelFor(pieces.count(), chunk_.workers, [&](int64_t task) {
      const Block block = chunk_.LinesOfChannels(pieces[task]);
      chunk_.problem.transposed ? PackPanels<Math>(block, HiddenPanels(pieces[task].begin))
                                : PackRows<Math>(block, hidden_.From(pieces[task].begin));
    });
  }
  Panels<Word> HiddenPanels(int64_t channel) const {
    return PanelsOfDepth<Math>(hidden_.data + channel * WordsFor<Math>(chunk_.size()),
                               chunk_.size());
  }

  void AddSlab(int64_t slab, Range channels, const Room& room) const {
    for (int64_t block = slabs_[slab].begin; block < slabs_[slab].end; ++block) {
      const Range words = chunk_.blocks[block];
      Differentiate(block, room);
      if (dbias_.wanted && channels.begin == 0) {
        AddRow(room.bias_sums, dbias_.data + words.begin, words.size());
      }
      if (dhidden_) {
        const Into into = block == slabs_[slab].begin ? Into::kOverwrite : Into::kAdd;
        AddToHidden(words, channels, room, slab_sums_.From(slab * chunk_.capacity), into);
      }
      if (!dkernel_.wanted) continue;
      chunk_.problem.transposed ? AddToTransposedKernel(words, channels, room)
                                : AddToKernel(words, channels, room);
    }
  }

  void Differentiate(int64_t block, const Room& room) const {
    const Chunk<Math>& c = chunk_;
    const Range words = c.blocks[block];
    std::fill_n(room.bias_sums, c.blocks.step, T{0});
    for (int64_t row = 0; row < c.size(); ++row) {
      c.softmax.Differentiate(logits_.Kept(block).row(row), words.size(), rows_[row],
                              c.tokens.label(c.token(row)) - words.begin, room.gradients.row(row),
                              room.bias_sums);
    }
  }

  // sums[tokens, channels] += gradients[tokens, words] * kernel[words, channels]
  void AddToHidden(Range words, Range channels, const Room& room, Matrix<T> sums, Into into) const {
    // The rows of gradients need no packing, because the microkernel reads them as they are.
    const Matrix<Word> left = {reinterpret_cast<Word*>(room.gradients.data),
                               room.gradients.row_stride / Math::kDepthPerWord};
    const Panels<Word> panels = PanelsOfDepth<Math>(room.panels, words.size());
    ForEachStep(channels, columns(), [&](Range some) {
      PackPanels<Math>(chunk_.kernel.ColumnsOfChannels(some, words), panels);
      ForEachStep({0, chunk_.size()}, kStripRows, [&](Range strip) {
        const Matrix<T> to = sums.From(strip.begin, some.begin);
        PrefetchRows(to, strip.size(), some.size());
        MultiplyPacked<Math>(left.From(strip.begin).AsLeft(), panels, to, strip.size(), some.size(),
                             WordsFor<Math>(words.size()), into);
      });
    });
  }

  // dkernel[channels, words] += hidden[channels, tokens] * gradients[tokens, words]
  void AddToKernel(Range words, Range channels, const Room& room) const {
    const Matrix<T> dkernel = {dkernel_.data, chunk_.problem.words};
    const Panels<Word> panels = PanelsOfDepth<Math>(room.panels, chunk_.size());
    ForEachStep({0, words.size()}, columns(), [&](Range some) {
      PackPanels<Math>(LinesOfWords(some, room), panels);
      AddOverTokens(hidden_.From(channels.begin), panels, channels.size(), some.size(),
                    dkernel.From(channels.begin, words.begin + some.begin), room.strip);
    });
  }

  // dkernel[words, channels] += gradients[words, tokens] * hidden[tokens, channels]
  void AddToTransposedKernel(Range words, Range channels, const Room& room) const {
    const Matrix<T> dkernel = {dkernel_.data, channels_};
    PackRows<Math>(LinesOfWords({0, words.size()}, room), room.transposed);
    ForEachStep(channels, columns(), [&](Range some) {
      AddOverTokens(room.transposed, HiddenPanels(some.begin), words.size(), some.size(),
                    dkernel.From(words.begin, some.begin), room.strip);
    });
  }

  Block LinesOfWords(Range words, const Room& room) const {
    return {room.gradients.data + words.begin,
            kOperandType,
            {words.size()},
            gradient_rows_.First(chunk_.size()),
            Along::kLines};
  }

  // target += left * right, summed over the chunk's tokens. The microkernel needs padded rows and
  // the target's are not, so each strip of rows goes through `sums`.
  void AddOverTokens(Matrix<Word> left, Panels<Word> right, int64_t rows, int64_t columns,
                     Matrix<T> target, Matrix<T> sums) const {
    ForEachStep({0, rows}, kStripRows, [&](Range strip) {
      PrefetchRows(target.From(strip.begin), strip.size(), columns);
      MultiplyPacked<Math>(left.From(strip.begin).AsLeft(), right, sums, strip.size(), columns,
                           WordsFor<Math>(chunk_.size()), Into::kOverwrite);
      for (int64_t i = 0; i < strip.size(); ++i) {
        AddRow(sums.row(i), target.row(strip.begin + i), columns);
      }
    });
  }

  // Adds `from` to `to`, or for the first chunk overwrites `to`.
  TF_FUSED_INLINE void AddRow(const T* from, T* to, int64_t size) const {
    const bool adds = chunk_.places.begin > 0;
    ForEachVector<T>(size, [&](int64_t j, int64_t count) TF_FUSED_LAMBDA {
      Store(to + j, adds ? Load(from + j) + Load(to + j, count) : Load(from + j), count);
    });
  }

  // Adds up the slabs' sums, in order, into the chunk's rows of dhidden.
  void WriteHiddenGradient(Context& context) const {
    const Chunk<Math>& c = chunk_;
    const Partition strips = {c.size(), kStripRows};
    context.ParallelFor(strips.count(), c.workers, [&](int64_t task) {
      WithStorageTypeOf<T>(dhidden_->dtype, [&](auto tag) {
        for (int64_t row = strips[task].begin; row < strips[task].end; ++row) {
          auto* to = dhidden_->as<TF_FUSED_TYPE_OF(tag)>() + c.offsets[row];
          ForEachVector<T>(channels_, [&](int64_t j, int64_t count) TF_FUSED_LAMBDA {
            Vec<T> sum = {};
            for (int64_t slab = 0; slab < slabs_.count(); ++slab) {
              sum += Load(slab_sums_.row(slab * c.capacity + row) + j);
            }
            Store(to + j, sum, count);
          });
        }
      });
    });
  }

  const Chunk<Math>& chunk_;
  const Logits<Math>& logits_;
  const Tensor* dhidden_;
  Target<T> dkernel_, dbias_;
  int64_t channels_;
  // `slabs_` cuts the blocks of words, and `groups_` cuts the channels.
  Partition slabs_, groups_;
  Strided gradient_rows_;
  RowGradient<T>* rows_;
  Matrix<Word> hidden_;
  Matrix<T> slab_sums_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::cross_entropy
