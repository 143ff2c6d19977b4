// Runs some steps of token_steps.h over all tokens. One thread takes a *chunk* of tokens through
// all the steps, so that each step finds its input in the L2 cache, and no thread waits between
// steps. A task is a *slab*: consecutive chunks that share one partial sum of each weight gradient.
// The shapes alone decide both cuts, so the results do not depend on the number of threads.
#pragma once

#include "cc/core/cpu/matmul/microkernel.h"
#include "cc/core/cpu/token_steps.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

struct Chunk {
  Range tokens;
  int64_t slab;
  bool starts_slab;
};

template <class T>
class TokenSweep {
 public:
  // A gradient of an affine map, with one partial sum for each slab.
  class MapGradient {
   public:
    // If the gradient is not `wanted`, this takes no memory and its methods do nothing.
    MapGradient(const TokenSweep& sweep, Rows total, bool wanted)
        : sweep_(sweep),
          wanted_(wanted),
          total_(total),
          sums_(TokenSteps<T>(sweep.context_)
                    .Take(wanted * sweep.slabs_.count() * total.count, total.width)) {}

    // Adds x^T * dy to the partial sum of the chunk's slab.
    void Add(const TokenSteps<T>& steps, const Chunk& chunk, Rows x, Rows dy) const {
      if (!wanted_) return;
      const int64_t first = chunk.slab * total_.count;
      steps.MapGradient(x, dy, sums_[{first, first + total_.count}], !chunk.starts_slab);
    }

    // Adds up the slabs' sums into the total. Call it after a sweep that has added every chunk.
    void Finish() const {
      if (wanted_) TokenSteps<T>(sweep_.context_).SumBlocks(sums_, total_);
    }

   private:
    const TokenSweep& sweep_;
    bool wanted_;
    Rows total_, sums_;
  };

  // `width` is the number of channels of the widest tensor.
  TokenSweep(Context& context, int64_t tokens, int64_t width)
      : context_(context),
        width_(Max(1, width)),
        // A slab has at least 4 tokens for each channel, so its partial sums take less memory than
        // its tokens.
        slabs_(Partition::Into(tokens, Clamp(tokens / Max(4 * width_, kChunkTokens), 1, 64))) {}

  // Calls body(steps, chunk) for every chunk. Scratch that `body` takes is freed when it returns.
  template <class Body>
  void Run(const Body& body) const {
    const int workers = context_.WorkersFor(1.0 * slabs_.total * width_ * width_ / kLanes<T>);
    if (2 * slabs_.count() <= workers) {
      // Most threads would be idle, so all of them share each step instead.
      return context_.ForEachPiece(
          slabs_, [&](Range slab) { RunSlab(context_, slab.begin / slabs_.step, body); });
    }
    Context counting(1);
    for (int64_t slab : {int64_t{0}, slabs_.count() - 1}) RunSlab(counting, slab, body);
    context_.ParallelForWithScratch(slabs_.count(), workers, [&](Arena& arena) {
      return Task{[&, scratch = arena.Take<char>(counting.arena.peak())](int64_t slab) {
        Context own = context_.OnThisThread(scratch);
        RunSlab(own, slab, body);
      }};
    });
  }

 private:
  // The most tokens in a chunk, unless they have few channels. It is enough to repay packing a map.
  // At 128 channels, a chunk's buffers then take about 1 MB.
  static constexpr int64_t kChunkTokens = 384;

  template <class Body>
  void RunSlab(Context& context, int64_t slab, const Body& body) const {
    const Range tokens = slabs_[slab];
    const Partition chunks =
        Partition::AtMost(tokens.size(), kChunkTokens * Max(1, 128 / width_), kStripRows);
    context.ForEachPiece(chunks, [&](Range chunk) {
      const Arena::Scope scope(context.arena);
      body(TokenSteps<T>(context),
           Chunk{{tokens.begin + chunk.begin, tokens.begin + chunk.end}, slab, chunk.begin == 0});
    });
  }

  Context& context_;
  int64_t width_;
  Partition slabs_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
