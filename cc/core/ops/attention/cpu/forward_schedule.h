// Cuts the forward pass into tasks. A task owns the same rows of several units, and one *span* of
// the keys. There is one span unless the call has too few rows to keep the threads busy.
//
// A row's result does not depend on its band, so the bands may follow the number of threads. Spans,
// blocks and tiles decide the order of a row's sums, so they must not.
#pragma once

#include "cc/core/ops/attention/cpu/rows.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Blocks start at multiples of this, which is a whole number of panels and of 64-bit words of a
// mask.
inline constexpr int64_t kBlockMultiple = 64;

// Estimates the cycles of the forward pass. Reading the keys costs as much as a few more rows.
inline double ForwardCycles(const Problem& p) {
  return static_cast<double>(UnitsOf(p)) * (RowsOf(p) + 8) * (p.keys + 16) *
         (p.key_size + p.value_size + 16) / kLanes<float>;
}

// Returns the indices of the blocks that overlap `keys`.
inline Range BlocksIn(const Partition& blocks, Range keys) {
  return keys.size() > 0 ? Range{keys.begin / blocks.step, CeilDiv(keys.end, blocks.step)}
                         : Range{};
}

// Whether the keys or the queries lie along the vectors of a tile.
enum class Lanes { kKeys, kQueries };

// Counts the biases that differ from row to row, and finds which units have the same ones.
struct RowBiases {
  explicit RowBiases(const Problem& p) {
    InlineVector<const LogitTerm*, kMaxBiases> biases;
    ForEachBias(p, Terms::kOwn, [&](const LogitTerm& bias, bool is_shared) {
      if (!is_shared) biases.push_back(&bias);
    });
    count = biases.size();
    const Shape strides = p.leading.Strides();
    for (int axis = 0; axis < p.leading.rank(); ++axis) {
      const bool differs = std::any_of(biases.begin(), biases.end(), [&](const LogitTerm* bias) {
        return bias->leading_strides[axis] != 0;
      });
      (differs ? own_axes : shared_axes)
          .push_back({p.leading[axis], {strides[axis] * p.key_heads}});
    }
  }

  int count;
  // The leading axes along which some such bias differs, and those along which all are the same.
  // Their strides count units.
  Axes own_axes, shared_axes;
};

// Whether the forward pass is faster with the queries along the vectors (forward/query_lanes.h).
// The shapes alone decide, because the two layouts round differently.
inline bool SuitsQueryLanes(const Problem& p) {
  constexpr int64_t kFewKeys = 64, kMinSharers = 4, kMaxKeysOfRowBias = 2048;
  if (IsDecoding(p) || p.keys == 0 || p.soft_cap > 0 || p.table_size > 0) return false;
  // With few rows, much of their last vector is idle, and that waste repeats for every key.
  if (RowsOf(p) < 128 && p.keys > 2 * RowsOf(p)) return false;
  // The other layout's cost is its set-up. That matters little with wide heads or many keys, and is
  // smaller with narrower vectors.
  const int64_t features = p.key_size + p.value_size;
  const bool is_small = features <= 96 || (features <= 128 && p.keys <= 2 * kFewKeys);
  if (kVectorBytes == 64 ? !is_small : p.keys > kFewKeys || features > 128) return false;
  const RowBiases biases(p);
  return biases.count == 0 ||
         (biases.shared_axes.extent() >= kMinSharers && p.keys <= kMaxKeysOfRowBias / biases.count);
}

class ForwardSchedule {
 public:
  struct Task {
    Range bands;  // The indices to pass to BandOf.
    Range rows;
    int64_t span;
  };

  // `bytes` is the size of the accumulator type.
  ForwardSchedule(const Problem& p, Lanes lanes, int64_t bytes, int workers) : problem_(p) {
    IsDecoding(p) ? CutForDecoding(workers) : CutForPacking(lanes, bytes, workers);
    if (order_.empty()) order_.push_back({p.batches * key_heads_.count(), {1}});
    // Each task transposes its biases anew, so there are fewer tasks if there are any to transpose.
    const int64_t tasks = run_ == kMaxSize ? kTasksPerWorker : kTasksPerWorker / 2;
    groups_ = Partition::Into(p.batches * key_heads_.count(), tasks * workers);
  }

  int64_t count() const { return groups_.count() * spans.count() * rows_.count(); }
  // Returns task i. The last rows come first, because under a causal mask they have the most work.
  Task operator[](int64_t i) const {
    const int64_t span = i % spans.count(), rest = i / spans.count();
    return {groups_[rest % groups_.count()], rows_[rows_.count() - 1 - rest / groups_.count()],
            span};
  }
  Band BandOf(const Task& task, int64_t index) const {
    const int64_t at = order_.OffsetAt(kA, index);
    return {at / key_heads_.count(), key_heads_[at % key_heads_.count()], task.rows};
  }
  // Whether a band starts a run, which is a series of bands that reuse the same transposed biases.
  // In a run, heads_in_turn() heads alternate through all the batch entries that share those
  // biases.
  bool StartsRun(const Task& task, int64_t index) const {
    return index == task.bands.begin || index % run_ == 0;
  }
  int64_t heads_in_turn() const { return heads_in_turn_; }

  int64_t max_rows() const { return key_heads_.step * rows_.step; }
  int64_t strip() const { return strip_; }

  Partition blocks, spans;

 private:
  static constexpr int64_t kTasksPerWorker = 16;
  // With fewer bands than this, the keys are cut into spans.
  static constexpr int64_t kEnoughBands = 128;

  void CutForPacking(Lanes lanes, int64_t bytes, int workers) {
    // A band has enough rows to repay packing a block of keys, and few enough to stay in L2 beside
    // it.
    constexpr int64_t kMinRows = RoundUp(48, kStripRows), kMaxRows = 512;
    // These limits keep a strip's logits in L1.
    constexpr int64_t kMostKeys = kUsesAmx ? 192 : 384, kMostLogits = 6 << 10;
    // A block is sized so that its packed keys and values take about 128 KB.
    const Problem& p = problem_;
    blocks = Partition::AtMost(p.keys,
                               Clamp((32 << 10) / Max(1, p.key_size + p.value_size), 64, kMostKeys),
                               kBlockMultiple);
    const int64_t most_bands = CeilDiv(RowsOf(p), kMinRows);
    CutSpans(kEnoughBands / 2 / (UnitsOf(p) * most_bands), 512);
    const int64_t wanted = workers > 1 ? CeilDiv(8 * workers, UnitsOf(p) * spans.count()) : 1;
    // A strip is tall enough to repay fetching a block's keys from L2, while its logits stay in L1.
    strip_ = lanes == Lanes::kKeys
                 ? kStripRows * Clamp(kMostLogits / kStripRows / blocks.step, 1, 4)
                 : kTileVectors * kVectorBytes / bytes;
    rows_ =
        Partition::Into(RowsOf(p), Clamp(wanted, CeilDiv(RowsOf(p), kMaxRows), most_bands), strip_);
    key_heads_ = {p.key_heads, 1};
    KeepBiasesInCache(lanes, bytes);
  }

  // Orders the units so that those which share a bias follow each other. It also shortens the bands
  // if a transposed bias would not fit in L2.
  void KeepBiasesInCache(Lanes lanes, int64_t bytes) {
    const Problem& p = problem_;
    const RowBiases biases(p);
    if (biases.count == 0 || p.keys == 0) return;
    const int64_t budget = MachineCaches().level2 / 2;
    const int64_t most_rows = budget / (biases.count * p.keys * bytes);
    if (lanes == Lanes::kQueries && rows_.step > most_rows)
      rows_ = Partition::AtMost(RowsOf(p), Max(1, most_rows / strip_) * strip_, strip_);
    // Several heads take turns, because neighbouring heads share pages, and narrow ones share cache
    // lines.
    heads_in_turn_ = Clamp(most_rows / rows_.step, 1, p.key_heads);
    while (p.key_heads % heads_in_turn_) --heads_in_turn_;
    order_ = biases.own_axes;
    order_.push_back({p.key_heads / heads_in_turn_, {heads_in_turn_}});
    for (const Axis& axis : biases.shared_axes) order_.push_back(axis);
    order_.push_back({heads_in_turn_, {1}});
    if (lanes == Lanes::kQueries) run_ = biases.shared_axes.extent() * heads_in_turn_;
  }

  void CutForDecoding(int workers) {
    constexpr int64_t kMaxRows = 64;
    const Problem& p = problem_;
    blocks = Partition::AtMost(p.keys, 128, kBlockMultiple);
    CutSpans(kEnoughBands / p.batches, 256);
    // A tile covers the keys that any of the band's heads sees. So if the heads have different
    // masks, the bands must not depend on the number of threads.
    if (p.mask.head_stride || p.faint.head_stride) workers = kEnoughBands / 16;
    const int64_t wanted = workers > 1 ? CeilDiv(2 * workers, p.batches * spans.count()) : 1;
    rows_ = Partition::Into(RowsOf(p), 1);
    key_heads_ =
        Partition::Into(p.key_heads, Max(wanted, CeilDiv(p.key_heads * RowsOf(p), kMaxRows)));
    strip_ = max_rows();
  }

  void CutSpans(int64_t wanted, int64_t min_keys) {
    spans =
        Partition::Into(Max(1, problem_.keys), Min(wanted, problem_.keys / min_keys), blocks.step);
  }

  const Problem& problem_;
  Partition key_heads_, rows_, groups_;
  int64_t strip_;
  // The order in which a task's bands take the units.
  Axes order_;
  int64_t heads_in_turn_ = 1, run_ = kMaxSize;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
