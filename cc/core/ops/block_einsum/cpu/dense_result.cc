// Computes a dense c from a block-sparse a and a dense b. Vectors run along the columns of b and c,
// so any block size fills them. A task owns one panel of c's columns and some lines of blocks (see
// block_index.h), and does this:
//
//   for each term of the other summed labels:  pack the panel of b
//     for each line:                           sums += each kept block * its rows of the panel
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/wanted_lines.h"
#include "cc/core/ops/block_einsum/cpu/kept_blocks.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// How the product is cut into tasks, for each batch entry.
struct Tasks {
  Partition panels;
  // The lines are cut into this many pieces of about equal work.
  int64_t pieces;
};

// One thread's buffers, and the code that runs a task in them.
template <class Math>
class Worker {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  Worker(const BlockProduct& product, const KeptBlocks<Math>& blocks, const Tasks& tasks,
         Arena& arena)
      : p_(product),
        tasks_(tasks),
        size_(product.size()),
        words_(WordsFor<Math>(size_)),
        terms_(product.plan.depth.extent()),
        run_(Max(1, kRunElements / size_)),
        blocks_(blocks, arena),
        next_(WantedLines::ForWords<Word>(arena, Min(size_, kSegmentWords) * kSegmentWords)),
        column_table_(arena, kPanel),
        blocked_table_(arena, kRunsPerPack * run_ * size_),
        sums_table_(arena, run_ * size_),
        panel_(arena.Take<Word>(p_.index.width() * words_, kPanel)),
        sums_(TakeMatrix<T>(arena, (keeps_sums() ? p_.index.lines() : run_) * size_, kPanel)),
        transposed_(TakeMatrix<T>(arena, kPanel, run_ * size_)) {}

  void Run(int64_t task) {
    const Range lines = p_.index.BalancedLines(task % tasks_.pieces, tasks_.pieces);
    if (lines.size() == 0) return;
    task /= tasks_.pieces;
    columns_ = tasks_.panels[task % tasks_.panels.count()];
    batch_ = task / tasks_.panels.count();
    for (int64_t term = 0; term < terms_; ++term) {
      PackPanel(term);
      for (int64_t first = lines.begin; first < lines.end; first += run_) {
        const Range run = {first, Min(first + run_, lines.end)};
        const Matrix<T> sums = sums_.From(keeps_sums() ? first * size_ : 0);
        for (int64_t line = run.begin; line < run.end; ++line) {
          AddLine(term, line, sums.From((line - first) * size_));
        }
        if (term + 1 == terms_) Write(sums, ElementsOf(run));
      }
    }
    FinishStreaming();
  }

 private:
  static constexpr int kPanel = kPanelWidth<Math>;
  // Lines are written to c in runs, each of which has about this many rows.
  static constexpr int64_t kRunElements = 256;
  static constexpr int64_t kRunsPerPack = 4;
  // The most words, and the most blocks, of a line that one call of the microkernel sums in
  // registers. The panel's rows for that many words stay in L1.
  static constexpr int64_t kSegmentWords = 256, kMostSegments = 64;

  // Adds the products of one line's kept blocks with the packed panel of b to `sums`.
  void AddLine(int64_t term, int64_t line, Matrix<T> sums) {
    const int64_t first_block = StartOf(kA, term) / (size_ * size_);
    const Range entries = p_.index.EntriesOf(line);
    Into into = term == 0 ? Into::kOverwrite : Into::kAdd;
    const int64_t at_once =
        blocks_.keeps_all() ? Clamp(kSegmentWords / words_, 1, kMostSegments) : 1;
    for (int64_t first = entries.begin; first < entries.end; first += at_once, into = Into::kAdd) {
      const Left<Word> left = blocks_[first_block + p_.index[first].block];
      const int64_t count = Min(at_once, entries.end - first);
      if (count == 1) {
        MultiplyInChains<Math>(left, PanelFrom(p_.index[first].across), sums, size_,
                               columns_.size(), words_, into);
        continue;
      }
      Segments::Start starts[kMostSegments];
      for (int64_t i = 0; i < count; ++i) {
        const auto [block, across] = p_.index[first + i];
        starts[i] = {blocks_[first_block + block].data - left.data,
                     PanelFrom(across).data - panel_};
      }
      // If lines are rows of blocks, the next blocks follow these in memory, and are prefetched.
      next_.Clear();
      if (!p_.plan.transposed) {
        next_.Append(left.data + count * starts[1].a, count * starts[1].a * sizeof(Word));
      }
      MultiplySegments<Math>(left, PanelFrom(0), {starts, count}, sums, size_, columns_.size(),
                             words_, into, &next_.wanted);
    }
    if (into == Into::kOverwrite) Zero(sums, size_);
  }

  // Packs the task's panel of b, but skips rows that no kept block multiplies.
  void PackPanel(int64_t term) {
    const void* b = ElementAt(p_.b.data, p_.b.dtype, StartOf(kB, term));
    const Positions columns = column_table_.Fill(p_.plan.columns, kB, columns_);
    const Along along = ChooseDirection(p_.plan.columns, p_.Blocked(), kB);
    // Each block's rows must start a new word, so blocks of an odd size are packed one by one.
    const Partition packs = {p_.index.width(),
                             size_ % Math::kDepthPerWord ? 1 : kRunsPerPack * run_};
    for (int64_t i = 0; i < packs.count(); ++i) {
      if (!p_.index.UsesAny(packs[i])) continue;
      const Positions rows = blocked_table_.Fill(p_.Blocked(), kB, ElementsOf(packs[i]));
      PackPanels<Math>({b, p_.b.dtype, columns, rows, along}, PanelFrom(packs[i].begin));
    }
  }

  void Write(Matrix<T> sums, Range rows) {
    Destination to = {ElementAt(p_.c.data, p_.c.dtype, p_.plan.batch.OffsetAt(kC, batch_)),
                      p_.c.dtype, blocked_table_.Fill(p_.Blocked(), kC, rows),
                      column_table_.Fill(p_.plan.columns, kC, columns_)};
    to.stream = WorthStreaming(p_.c);
    p_.plan.blocked_stride[kC] == 1 ? WriteTransposed(sums, to) : WriteSums(sums, to);
  }

  // Transposes the sums and writes them, for a result in which the blocked label is innermost.
  void WriteTransposed(Matrix<T> sums, Destination to) {
    Report(Route::kBlocksIntoTransposed);
    const Positions rows =
        sums_table_.Fill({{kMaxSize, {sums.row_stride}}}, kA, {0, to.rows.count});
    PackPanels<PlainMath<T>>(
        {sums.data, AccumulatorOf(to.dtype), rows, {to.columns.count}, Along::kDepth},
        transposed_.AsPanels());
    const Positions columns = std::exchange(to.columns, to.rows);
    // The columns are written one at a time, because each is a long run in c, far from the next.
    for (int64_t i = 0; i < columns.count; ++i) {
      to.rows = columns.Slice({i, i + 1});
      WriteSums(transposed_.From(i), to);
    }
  }

  // Whether b is packed for several terms, so that all lines must keep their sums between them.
  bool keeps_sums() const { return terms_ > 1; }
  Range ElementsOf(Range blocks) const { return {blocks.begin * size_, blocks.end * size_}; }
  int64_t StartOf(Operand operand, int64_t term) const {
    return p_.plan.batch.OffsetAt(operand, batch_) + p_.plan.depth.OffsetAt(operand, term);
  }
  Panels<Word> PanelFrom(int64_t across) const {
    return {panel_ + across * words_ * kPanel, 0, kPanel};
  }

  const BlockProduct& p_;
  const Tasks& tasks_;
  const int64_t size_, words_, terms_, run_;
  typename KeptBlocks<Math>::Reader blocks_;
  WantedLines next_;
  PositionTable column_table_, blocked_table_, sums_table_;
  Word* panel_;
  Matrix<T> sums_, transposed_;
  int64_t batch_ = 0;
  Range columns_ = {};
};

}  // namespace

void MultiplyIntoDense(const BlockProduct& product, Context& context) {
  Report(Route::kBlocksIntoDense);
  WithMath(product.c.dtype, [&](auto math) {
    using Math = decltype(math);
    const block_einsum::Plan& plan = product.plan;
    const Partition panels = {plan.columns.extent(), kPanelWidth<Math>};
    const int workers =
        product.Workers(context, SaturatingMul(panels.total, Max(1, plan.depth.extent())));
    const KeptBlocks<Math> blocks(product, panels.count(), workers, context);
    const int64_t all_panels = plan.batch.extent() * panels.count();
    const Tasks tasks = {
        panels, workers > 1 ? Min(CeilDiv(4 * workers, all_panels), product.index.lines()) : 1};
    context.ParallelForWithScratch(all_panels * tasks.pieces, workers, [&](Arena& arena) {
      return Worker<Math>(product, blocks, tasks, arena);
    });
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
