// Cuts the backward pass into tasks. It fixes which task adds to which gradient and in what order,
// so that no sum needs an atomic, and no result depends on the number of threads.
//
// A *step* is one band of one unit, and owns that band's dquery. Steps that add to the same dkey,
// dvalue or bias gradient form a *chain*. For each block of keys, they take *turns* in a fixed
// order. If there are enough chains, a thread runs whole chains and never waits. Otherwise threads
// run the steps of a chain *side by side*, and a step waits only to add a block's finished sums.
//
// Two cuts, which depend only on the shapes, make more chains. Their price is copies of a gradient,
// which are added up at the end:
//
//   chunks  cut the units that share a trained bias. Each has a copy of the bias's gradient.
//   spans   cut the keys, if the call has few rows. Each has a copy of dquery.
#pragma once

#include <thread>
#include "cc/core/ops/attention/cpu/forward_schedule.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// The most rows in a strip. They are the depth of the dkey and dvalue products, so they must be
// enough to repay loading those sums.
inline constexpr int64_t kMaxBackwardStrip = RoundUp(60, kStripRows);

class BackwardSchedule {
 public:
  struct Step {
    int64_t chain;
    int64_t position;  // The step's index in its chain.
    int64_t chunk;
    int64_t span;
    Band band;
    // Whether this is the first, and whether the last, of its unit's bands to run.
    bool first, last;
  };

  // `trained` are the biases whose gradients are summed.
  BackwardSchedule(const Problem& p, Span<const LogitTerm* const> trained, DType dtype, int workers)
      : problem_(p) {
    blocks = Partition::AtMost(p.keys, MaxBlock(p), kBlockMultiple);
    CutBands();
    CutChunks(trained, SizeOf(AccumulatorOf(dtype)));
    const int64_t wanted = kEnoughSteps / (UnitsOf(p) * bands.count());
    spans = Partition::Into(p.keys, Min(wanted, p.keys / Max(512, 4 * RowsOf(p))), blocks.step);

    most_blocks = MostBlocks();
    const int64_t logits = SaturatingMul(bands.step, Min(p.keys, most_blocks * blocks.step));
    means_from_weights = SizeOf(dtype) == 2 || logits <= kLogitsInCache;
    keeps_weights = means_from_weights && spans.count() == 1 && logits <= kMaxKeptLogits;

    const bool idles = 10 * chains() < 9 * RoundUp(chains(), workers);
    side_by_side = idles && steps_per_chain() > 1;
    if (!side_by_side) in_turn_ = HeadsInTurn(trained, SizeOf(AccumulatorOf(dtype)), workers);
    groups_ = Partition::Into(chains(), side_by_side ? chains() : 32 * workers, in_turn_);
    strip = Partition::AtMost(bands.step, kMaxBackwardStrip, kStripRows).step;
  }

  int64_t chains() const { return own_axes_.extent() * chunks.count() * spans.count(); }
  int64_t count() const { return groups_.count() * (side_by_side ? steps_per_chain() : 1); }

  // Calls visit(step, next) for each step of a task, where `next` is the following step or null. A
  // step waits only for steps of earlier tasks.
  template <class Visit>
  void ForEachStep(int64_t task, const Visit& visit) const {
    const Range chains = groups_[task % groups_.count()];
    const int64_t start = task / groups_.count();
    const Range positions = {start, side_by_side ? start + 1 : steps_per_chain()};
    // When a task alternates between chains, it runs all bands of a unit together, because a thread
    // has room for the unfinished dkey and dvalue of only one unit.
    const int64_t turn = side_by_side ? 1 : bands.count();
    Step step = {}, next = {};
    bool pending = false;
    for (int64_t first = chains.begin; first < chains.end; first += in_turn_) {
      for (int64_t position = positions.begin; position < positions.end; position += turn) {
        for (int64_t i = 0; i < in_turn_ * turn; ++i) {
          if (!FindStep(first + i / turn, position + i % turn, next)) continue;
          if (pending) visit(step, &next);
          step = next, pending = true;
        }
      }
    }
    if (pending) visit(step, nullptr);
  }

  // Whether different chunks add to the same elements of this bias's gradient.
  bool IsShared(const LogitTerm& bias) const {
    for (int axis = 0; axis <= problem_.leading.rank(); ++axis) {
      if (IsSharedOver(bias, axis)) return true;
    }
    return false;
  }

  Partition blocks, bands, chunks, spans;
  // Whether a first sweep over the keys sums the rows' means (see softmax_gradient.h), and whether
  // it keeps its weights and dweights for the second sweep. Without that sweep the means come from
  // the saved output, which in a half type is too coarsely rounded.
  bool means_from_weights, keeps_weights;
  // Whether different threads run the steps of one chain.
  bool side_by_side;
  // The most blocks that one band can see.
  int64_t most_blocks;
  // The most rows of a tile.
  int64_t strip;

 private:
  // The most keys in a block. Its three packed operands and two sums must stay in L2, beside the
  // band's queries, upstream gradient and dquery. Narrow heads leave room for more keys, which
  // spreads each strip's set-up over more work.
  static int64_t MaxBlock(const Problem& p) {
    return Clamp((8 << 10) / Max(1, p.key_size + p.value_size), 128, 384);
  }

  static constexpr int64_t kEnoughSteps = 64;
  static constexpr int64_t kLogitsInCache = 1 << 15;
  static constexpr int64_t kMaxKeptLogits = 1 << 20;
  // The most bytes that the copies of one bias may take, unless there is only one.
  static constexpr int64_t kCopyBudget = 64 << 20;

  int64_t steps_per_chain() const { return chunks.step * bands.count(); }

  // Sets `step` to the one at `position` in a chain, or returns false if the chain is shorter. A
  // unit's last rows come first: under a causal mask they have the most work, and so are never
  // waited for.
  bool FindStep(int64_t chain, int64_t position, Step& step) const {
    const int64_t span = chain % spans.count(), own = chain / spans.count() % own_axes_.extent();
    const int64_t chunk = chain / spans.count() / own_axes_.extent();
    const int64_t member = chunks[chunk].begin + position / bands.count();
    if (member >= chunks[chunk].end) return false;
    const int64_t unit = own_axes_.OffsetAt(kA, own) + shared_axes_.OffsetAt(kA, member);
    const int64_t band = bands.count() - 1 - position % bands.count();
    step = {chain,
            position,
            chunk,
            span,
            Band::OfUnit(problem_, unit, bands[band]),
            band == bands.count() - 1,
            band == 0};
    return true;
  }

  // Returns how many heads a task alternates between, if each head has its own chain. It is as many
  // as have room in L2 for their biases and those biases' gradients. The task then reads the tokens
  // more nearly in the order of memory.
  int64_t HeadsInTurn(Span<const LogitTerm* const> trained, int64_t sum_bytes, int workers) const {
    const Problem& p = problem_;
    if (shared_axes_.empty() || spans.count() > 1 || own_axes_.InnerStride(kA) != 1) return 1;
    const int64_t bytes =
        SaturatingMul(2 * trained.size() * sum_bytes, SaturatingMul(p.keys, RowsOf(p)));
    int64_t heads =
        Clamp(Min(MachineCaches().level2 / 2 / bytes, chains() / (4 * workers)), 1, p.key_heads);
    while (p.key_heads % heads) --heads;
    return heads;
  }

  int64_t MostBlocks() const {
    const auto [left, right] = problem_.window;
    if (left == kUnbounded || right == kUnbounded) return blocks.count();
    const int64_t keys = Min(SaturatingAdd(left, right), problem_.keys) + bands.step;
    return Min(blocks.count(), keys / blocks.step + 2);
  }

  void CutBands() {
    constexpr int64_t kMinRows = 96, kMaxRows = 288;
    const int64_t rows = RowsOf(problem_);
    const int64_t wanted = CeilDiv(kEnoughSteps, UnitsOf(problem_));
    bands =
        Partition::Into(rows, Clamp(wanted, CeilDiv(rows, kMaxRows), rows / kMinRows), kStripRows);
    // A band holds whole queries, because the heads of a group may share a row of a bias.
    bands.step = Min(rows, RoundUp(bands.step, problem_.group));
  }

  // The axes of the units are the leading ones and then the key heads.
  Shape UnitShape() const { return problem_.leading.Append({problem_.key_heads}); }
  bool IsSharedOver(const LogitTerm& bias, int axis) const {
    return UnitShape()[axis] > 1 && bias.leading_strides.Append({bias.head_stride})[axis] == 0;
  }

  void CutChunks(Span<const LogitTerm* const> trained, int64_t sum_bytes) {
    const Shape sizes = UnitShape();
    for (int axis = 0; axis < sizes.rank(); ++axis) {
      const bool shared = std::any_of(trained.begin(), trained.end(), [&](const LogitTerm* bias) {
        return IsSharedOver(*bias, axis);
      });
      (shared ? shared_axes_ : own_axes_).push_back({sizes[axis], {sizes.Strides()[axis]}});
    }
    // A chunk has about this many units at least, so that zeroing and adding up its copy stays
    // cheap beside its work.
    constexpr int64_t kMinMembers = 8;
    int64_t count = Min(CeilDiv(kEnoughSteps, own_axes_.extent() * bands.count()),
                        CeilDiv(shared_axes_.extent(), kMinMembers));
    for (const LogitTerm* bias : trained) {
      if (IsShared(*bias))
        count = Min(count, kCopyBudget / sum_bytes / bias->tensor->shape.elements());
    }
    chunks = Partition::Into(shared_axes_.extent(), count);
  }

  const Problem& problem_;
  Axes own_axes_, shared_axes_;
  Partition groups_;
  int64_t in_turn_ = 1;
};

// Makes the steps of a chain take their turns in order, by counting for each chain and block how
// many have had theirs. An extra block after the last stands for the end of a step. This does
// nothing unless steps run side by side.
class Turns {
 public:
  Turns(const BackwardSchedule& schedule, Context& context)
      : per_chain_(schedule.blocks.count() + 1),
        counts_(schedule.side_by_side ? context.arena.Take<int64_t>(schedule.chains(), per_chain_)
                                      : nullptr) {
    if (counts_) context.Once([&] { std::fill_n(counts_, schedule.chains() * per_chain_, 0); });
  }

  // Waits until the chain's earlier steps, except the last `leeway` of them, have had their turn at
  // `block`.
  void Await(const BackwardSchedule::Step& step, int64_t block, int64_t leeway = 0) const {
    if (!counts_) return;
    Report(Route::kStepsSideBySide);
    while (__atomic_load_n(Count(step, block), __ATOMIC_ACQUIRE) < step.position - leeway) {
      std::this_thread::yield();
    }
  }
  // Ends the step's turn at `block`.
  void Pass(const BackwardSchedule::Step& step, int64_t block) const {
    if (counts_) __atomic_store_n(Count(step, block), step.position + 1, __ATOMIC_RELEASE);
  }

 private:
  int64_t* Count(const BackwardSchedule::Step& step, int64_t block) const {
    return counts_ + step.chain * per_chain_ + block;
  }

  int64_t per_chain_;
  int64_t* counts_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
