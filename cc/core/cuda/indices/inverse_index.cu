// Builds an InverseIndex with a stable merge sort by row, in which each entry finds its own place
// by binary search.
#include "cc/core/cuda/indices/inverse_index.cuh"

#include <utility>

#include "cc/core/cuda/launch.cuh"
#include "cc/core/cuda/storage.cuh"

namespace tf_fused::cuda {
namespace {

using Entry = InverseIndex::Entry;

// How many of the sorted entries in `range` have a row below `row`.
TF_FUSED_DEVICE int64_t CountBelow(const Entry* entries, Range range, int64_t row) {
  const int64_t first = range.begin;
  while (range.size() > 0) {
    const int64_t middle = range.begin + range.size() / 2;
    range = entries[middle].row < row ? Range{middle + 1, range.end} : Range{range.begin, middle};
  }
  return range.begin - first;
}

// Moves entry i to its place in one round of the sort. The round merges pairs of sorted runs of
// length `run`, which is a power of two.
TF_FUSED_DEVICE void Merge(const Entry* from, Entry* to, int64_t count, int64_t run, int64_t i) {
  const int64_t own = i & -run, other = own ^ run;
  // Among entries with the same row, those of the earlier run go first.
  const int64_t ahead =
      CountBelow(from, {other, Min(other + run, count)}, from[i].row + (other < own));
  to[Min(own, other) + (i - own) + ahead] = from[i];
}

// The kernel for the first rounds of the sort, which run in shared memory.
struct SortRuns {
  static constexpr int kThreads = 512;
  static constexpr int kMinBlocks = 1;
  struct Shared {
    Entry entries[2][kThreads];
  };

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const int64_t first = block * kThreads, size = Min(count - first, kThreads);
    const int i = ThreadIndex();
    // Indices that are out of range sort to either end, where they belong to no row.
    if (i < size) shared.entries[0][i] = {Clamp(index.Integer(first + i), -1, rows), first + i};
    int side = 0;
    for (int run = 1; run < size; run *= 2, side ^= 1) {
      SyncBlock();
      if (i < size) Merge(shared.entries[side], shared.entries[side ^ 1], size, run, i);
    }
    SyncBlock();
    if (i < size) sorted[first + i] = shared.entries[side][i];
  }

  AnyArray index;
  int64_t count, rows;
  Entry* sorted;
};

}  // namespace

InverseIndex InverseIndex::Build(const Tensor& index, int64_t rows, Context& context) {
  const int64_t count = index.shape.elements();
  int64_t* starts = context.arena.Take<int64_t>(rows + 1);
  Entry* sorted = context.arena.Take<Entry>(count);
  Entry* spare = context.arena.Take<Entry>(count);
  Launch(SortRuns{AnyArray::Of(&index), count, rows, sorted}, CeilDiv(count, SortRuns::kThreads),
         context);
  for (int64_t run = SortRuns::kThreads; run < count; run *= 2) {
    LaunchThreads(count, context,
                  [=] __device__(int64_t i) { Merge(sorted, spare, count, run, i); });
    std::swap(sorted, spare);
  }
  LaunchThreads(rows + 1, context,
                [=] __device__(int64_t row) { starts[row] = CountBelow(sorted, {0, count}, row); });
  return {starts, sorted};
}

}  // namespace tf_fused::cuda
