// Sorts the positions of an index tensor into groups, one for each value of the index. Each group
// is cut into pieces of at most `step` entries, so that all pieces take about the same time.
//
// Only the device knows how long a group is, but the host must size the launch. So the pieces are
// numbered with gaps, which are numbers that no piece has. The count of numbers then follows from
// shapes alone, and a block finds its own piece without a list of them.
#pragma once

#include "cc/core/cuda/hardware.cuh"
#include "cc/core/cuda/indices/inverse_index.cuh"

namespace tf_fused::cuda {

struct Groups {
  struct Piece {
    int64_t group;
    // The piece's entries in `inverse`. For a gap, the size of this range is 0 or less.
    Range entries;
    // Whether this is the first piece of its group. Even an empty group has one.
    bool is_first;
  };

  // Launches the kernels that sort the index. A value outside [0, count) belongs to no group.
  static Groups Of(const Tensor& index, int64_t count, Context& context) {
    return {InverseIndex::Build(index, count, context), count, index.shape.elements()};
  }

  TF_FUSED_DEVICE int64_t GroupAt(int64_t entry) const { return inverse.entries[entry].row; }
  TF_FUSED_DEVICE int64_t PositionAt(int64_t entry) const {
    return inverse.entries[entry].position;
  }

  // The count of pieces and gaps together. The pieces of a group whose first entry is `start` are
  // numbered from start / step + group on, which leaves room for all of them.
  constexpr int64_t pieces() const { return positions / step + count; }
  TF_FUSED_DEVICE Piece PieceAt(int64_t piece) const {
    int64_t group = 0;
    for (int64_t end = count; end - group > 1;) {
      const int64_t middle = (group + end) / 2;
      (inverse.starts[middle] < (piece - middle + 1) * step ? group : end) = middle;
    }
    const Range whole = inverse.EntriesOf(group);
    const int64_t begin = whole.begin + (piece - group - whole.begin / step) * step;
    return {group, Overlap(whole, {begin, begin + step}), begin == whole.begin};
  }

  // A span is `step` consecutive entries, counted from entry 0. A long group is one with several
  // pieces. It covers the end of the span in which it starts, so no two start in the same span, and
  // none in the last. This returns the number of spans in which one can start.
  constexpr int64_t spans() const { return (positions - 1) / step; }
  TF_FUSED_DEVICE bool IsLong(int64_t group) const {
    return 0 <= group && group < count && inverse.EntriesOf(group).size() > step;
  }
  // The long group that starts in a span, or -1.
  TF_FUSED_DEVICE int64_t LongGroupIn(int64_t span) const {
    const int64_t group = GroupAt((span + 1) * step - 1);
    return IsLong(group) && inverse.starts[group] >= span * step ? group : -1;
  }

  // The pieces of long groups also have a second numbering, whose size does not grow with the
  // number of groups. This returns that size. A long group has at most two pieces for each end of a
  // span that it crosses.
  constexpr int64_t long_pieces() const { return 2 * spans(); }
  // The second number of the piece that holds `entry`.
  TF_FUSED_DEVICE int64_t LongPieceAt(int64_t entry) const {
    const int64_t start = inverse.starts[GroupAt(entry)];
    return 2 * (start / step) + (entry - start) / step;
  }

  InverseIndex inverse = {};
  // The number of groups, and that of the elements of the index.
  int64_t count = 0;
  int64_t positions = 0;
  // The most entries in a piece.
  int64_t step = 1;
};

}  // namespace tf_fused::cuda
