// Schedule, forward: a task owns one band of some units, and one *span* of the keys.
//
// A row's result does not depend on the band that it is in, so bands follow the thread count.
// Spans, blocks and tiles order its sums, and do not.
#pragma once

#include "cc/core/ops/attention/cpu/rows.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Blocks start at multiples of this, which is a whole number of panels and of words of a mask.
inline constexpr int64_t kBlockMultiple = 64;

// Roughly what the forward pass takes. Reading the keys costs as much as a few more rows.
inline double ForwardCycles(const Problem& p) {
  return static_cast<double>(UnitsOf(p)) * (RowsOf(p) + 8) * (p.keys + 16) *
         (p.key_size + p.value_size + 16) / kLanes<float>;
}

// The blocks that overlap `keys`, by their indices.
inline Range BlocksIn(const Partition& blocks, Range keys) {
  return keys.size() > 0 ? Range{keys.begin / blocks.step, CeilDiv(keys.end, blocks.step)}
                         : Range{};
}

class ForwardSchedule {
 public:
  struct Task {
    Range bands;  // See BandOf.
    Range rows;
    int64_t span;
  };

  ForwardSchedule(const Problem& p, int workers) : problem_(p) {
    IsDecoding(p) ? CutForDecoding(workers) : CutForPacking(workers);
    groups_ = Partition::Into(p.batches * key_heads_.count(), kTasksPerWorker * workers);
  }

  int64_t count() const { return groups_.count() * spans.count() * rows_.count(); }
  // Last rows first: under a causal mask they have the most to do.
  Task operator[](int64_t i) const {
    const int64_t span = i % spans.count(), rest = i / spans.count();
    return {groups_[rest % groups_.count()], rows_[rows_.count() - 1 - rest / groups_.count()],
            span};
  }
  Band BandOf(const Task& task, int64_t index) const {
    return {index / key_heads_.count(), key_heads_[index % key_heads_.count()], task.rows};
  }

  int64_t max_rows() const { return key_heads_.step * rows_.step; }
  // Tall enough to repay fetching a block's keys from L2, while its logits stay in L1.
  int64_t strip() const {
    return IsDecoding(problem_) ? max_rows() : kStripRows * Clamp(512 / blocks.step, 1, 4);
  }

  Partition blocks, spans;

 private:
  static constexpr int64_t kTasksPerWorker = 16;
  // With fewer bands than this, the keys are cut into spans.
  static constexpr int64_t kEnoughBands = 128;

  void CutForPacking(int workers) {
    // Enough rows to repay packing a block of keys, and few enough to stay in L2 beside it.
    constexpr int64_t kMinRows = 4 * kStripRows, kMaxRows = 512;
    // A block's packed keys and values take 128 KB.
    const Problem& p = problem_;
    blocks = Partition::AtMost(
        p.keys, Clamp((32 << 10) / Max(1, p.key_size + p.value_size), 64, 384), kBlockMultiple);
    const int64_t most_bands = CeilDiv(RowsOf(p), kMinRows);
    CutSpans(kEnoughBands / 2 / (UnitsOf(p) * most_bands), 512);
    const int64_t wanted = workers > 1 ? CeilDiv(8 * workers, UnitsOf(p) * spans.count()) : 1;
    rows_ = Partition::Into(RowsOf(p), Clamp(wanted, CeilDiv(RowsOf(p), kMaxRows), most_bands),
                            strip());
    key_heads_ = {p.key_heads, 1};
  }

  void CutForDecoding(int workers) {
    constexpr int64_t kMaxRows = 64;
    const Problem& p = problem_;
    blocks = Partition::AtMost(p.keys, 128, kBlockMultiple);
    CutSpans(kEnoughBands / p.batches, 256);
    // A tile spans what all the band's heads see, so heads that differ must not follow the threads.
    if (p.mask.head_stride || p.faint.head_stride) workers = kEnoughBands / 16;
    const int64_t wanted = workers > 1 ? CeilDiv(2 * workers, p.batches * spans.count()) : 1;
    rows_ = Partition::Into(RowsOf(p), 1);
    key_heads_ =
        Partition::Into(p.key_heads, Max(wanted, CeilDiv(p.key_heads * RowsOf(p), kMaxRows)));
  }

  void CutSpans(int64_t wanted, int64_t min_keys) {
    spans =
        Partition::Into(Max(1, problem_.keys), Min(wanted, problem_.keys / min_keys), blocks.step);
  }

  const Problem& problem_;
  Partition key_heads_, rows_, groups_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
