// Which slots each expert serves, and how that work is shared among tasks.
//
// The slots are sorted by expert, stably. A place is a position in that order.
#pragma once

#include <algorithm>
#include <cmath>

#include "cc/core/cpu/matmul/positions.h"
#include "cc/core/ops/expert_matmul/expert_matmul.h"

namespace tf_fused::cpu::TF_FUSED_ISA::experts {

using namespace expert_matmul;

// The part of one expert's work that a task does, from 0 to 1.
struct Share {
  double begin, end;

  // Returns that part of `whole`, cut at multiples of `multiple`. The shares of neighbouring tasks
  // give neighbouring ranges.
  Range Of(Range whole, int64_t multiple) const {
    const int64_t units = CeilDiv(whole.size(), multiple);
    const auto at = [&](double part) {
      return Min(whole.begin + std::llround(part * units) * multiple, whole.end);
    };
    return {at(begin), at(end)};
  }
};

// Whether a pass skips or visits the experts that have no slot.
enum class Idle { kSkipped, kVisited };

class Routing {
 public:
  // Reading or writing an expert's kernel takes about as long as multiplying this many rows by it.
  static constexpr int64_t kRowsPerKernel = 16;

  // Sorts the slots. Every entry of `index` must name an expert.
  Routing(const Problem& problem, const Tensor& index, Context& context)
      : problem_(problem),
        starts_(context.arena.Take<int64_t>(problem.experts + 2)),
        in_x_(context.arena.Take<int64_t>(problem.slots)),
        in_y_(context.arena.Take<int64_t>(problem.slots)) {
    context.Once([&] { Sort(index); });
  }

  Range PlacesOf(int64_t expert) const { return {starts_[expert], starts_[expert + 1]}; }

  // The places of those of an expert's slots that read these rows of x. x must have channels.
  Range PlacesOf(int64_t expert, Range rows) const {
    const auto first_of = [&](int64_t row) {
      const int64_t *begin = in_x_ + starts_[expert], *end = in_x_ + starts_[expert + 1];
      return std::lower_bound(begin, end, row * problem_.channels) - in_x_;
    };
    return {first_of(rows.begin), first_of(rows.end)};
  }

  // For each place, the offset of its row in x or in y.
  Positions RowsOfX() const { return {problem_.slots, in_x_}; }
  Positions RowsOfY() const { return {problem_.slots, in_y_}; }

  // Lays the experts' work end to end, and cuts it into `parts` even parts. Then it calls
  // visit(expert, share) for each expert with work in `part`. So tasks are even, however uneven the
  // routing is.
  template <class Visit>
  void ForEachShare(int64_t part, int64_t parts, Idle idle, const Visit& visit) const {
    const int64_t visited = idle == Idle::kVisited ? problem_.experts : busy_experts_;
    const Range own = Partition::Into(problem_.slots + kRowsPerKernel * visited, parts)[part];
    for (int64_t expert = 0, start = 0; expert < problem_.experts && start < own.end; ++expert) {
      const int64_t rows = PlacesOf(expert).size();
      if (rows == 0 && idle == Idle::kSkipped) continue;
      const int64_t work = rows + kRowsPerKernel;
      const Range common = Overlap({own.begin - start, own.end - start}, {0, work});
      if (common.size() > 0)
        visit(expert, Share{1.0 * common.begin / work, 1.0 * common.end / work});
      start += work;
    }
  }

 private:
  // Sorts the slots by counting. While they are placed, starts_[expert + 1] is that expert's next
  // free place, and so it ends as the start of the next expert.
  void Sort(const Tensor& index) {
    std::fill_n(starts_, problem_.experts + 2, 0);
    for (int64_t slot = 0; slot < problem_.slots; ++slot) ++starts_[index.IntegerAt(slot) + 2];
    for (int64_t i = 2; i < problem_.experts + 2; ++i) {
      busy_experts_ += starts_[i] > 0;
      starts_[i] += starts_[i - 1];
    }
    for (int64_t slot = 0; slot < problem_.slots; ++slot) {
      const int64_t place = starts_[index.IntegerAt(slot) + 1]++;
      in_x_[place] = slot / problem_.slots_per_row * problem_.channels;
      in_y_[place] = slot * problem_.outputs;
    }
  }

  const Problem& problem_;
  int64_t *starts_, *in_x_, *in_y_;
  int64_t busy_experts_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::experts
