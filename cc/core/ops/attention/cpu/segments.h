// Finds the keys that have a given segment id. Ids mark sequences that are packed into one batch
// entry, and a query sees only the keys with its own id.
#pragma once

#include "cc/core/ops/attention/cpu/rows.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

class Segments {
 public:
  // Where the keys of one id lie. `hull` is the smallest range that holds them all, and has holes
  // if other ids come between them.
  struct Place {
    Range hull;
    bool has_holes;
  };

  // Finds the runs of keys with equal ids and sorts them by id, once for all heads.
  Segments(const Problem& p, Context& context)
      : problem_(p),
        ids_(p.keys > 0 ? p.key_ids.tensor : nullptr),
        entries_(ids_ ? ids_->shape.elements() / p.keys : 0),
        starts_(context.arena.Take<int64_t>(entries_, p.keys)),
        counts_(context.arena.Take<int64_t>(entries_)) {
    context.ParallelFor(entries_, context.WorkersFor(4.0 * entries_ * p.keys), [&](int64_t entry) {
      const int64_t first = entry * p.keys;
      int64_t* end = starts_ + first;
      for (int64_t i = first; i < first + p.keys; ++i) {
        if (i == first || Id(i) != Id(i - 1)) *end++ = i;
      }
      std::sort(starts_ + first, end,
                [&](int64_t a, int64_t b) { return std::pair(Id(a), a) < std::pair(Id(b), b); });
      counts_[entry] = end - (starts_ + first);
    });
  }

  bool given() const { return ids_; }

  Place Find(int64_t batch, int64_t id) const {
    const int64_t first = problem_.BatchOffset(problem_.key_ids, batch);
    const int64_t *runs = starts_ + first, *end = runs + counts_[first / problem_.keys];
    runs = std::partition_point(runs, end, [&](int64_t start) { return Id(start) < id; });
    end = std::partition_point(runs, end, [&](int64_t start) { return Id(start) == id; });
    if (runs == end) return {};
    int64_t stop = end[-1] + 1;
    while (stop < first + problem_.keys && Id(stop) == id) ++stop;
    return {{runs[0] - first, stop - first}, end - runs > 1};
  }

  // Sets bit i of `bits` if key i of `keys` has this id, and clears it otherwise.
  void Match(int64_t batch, int64_t id, Range keys, uint64_t* bits) const {
    const int64_t first = problem_.BatchOffset(problem_.key_ids, batch) + keys.begin;
    ids_->dtype == DType::kInt32
        ? Match(ids_->as<int32_t>() + first, keys.size(), static_cast<int32_t>(id), bits)
        : Match(ids_->as<int64_t>() + first, keys.size(), id, bits);
  }

 private:
  int64_t Id(int64_t i) const { return ids_->IntegerAt(i); }

  template <class Integer>
  static void Match(const Integer* ids, int64_t count, Integer id, uint64_t* bits) {
    using V = Vec<Integer>;
    const V lane_bits = (V{} + 1) << LaneIndices<V>();
    std::fill_n(bits, CeilDiv(count, 64), 0);
    for (int64_t i = 0; i < count; i += kLanesOf<V>) {
      const V matches = (LoadBits<V>(ids + i, count - i) == id) & lane_bits;
      bits[i / 64] |= (SumOfLanes(matches) & LowBits(count - i)) << i % 64;
    }
  }

  const Problem& problem_;
  const Tensor* ids_;
  int64_t entries_;
  // For each row of the key ids: where its runs start, sorted by id, and how many runs it has.
  int64_t *starts_, *counts_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
