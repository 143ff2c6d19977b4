// c = packed a * dense b. The dense labels run along the vectors, so every block size fills them. A
// task packs one panel of b, and passes the blocks of some lines over it.
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/ops/block_einsum/cpu/product.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

template <class Math>
class DenseResult {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  explicit DenseResult(const BlockProduct& product)
      : p_(product),
        size_(product.size()),
        words_(WordsFor<Math>(size_)),
        depth_(product.plan.depth.extent()),
        panels_{product.plan.columns.extent(), kPanel},
        // Blocks already of the compute type are read where they lie.
        packs_blocks_(SizeOf(product.a.dtype) != sizeof(Word)),
        block_stride_(RoundUp(product.plan.transposed ? size_ : words_, kLanes<T>)),
        block_words_(block_stride_ * (product.plan.transposed ? words_ : size_)) {}

  void Run(Context& context) {
    const int workers = p_.Workers(context, SaturatingMul(panels_.total, Max(1, depth_)));
    // Blocks that many panels use are packed beforehand, unless that would take too much memory.
    const int64_t bytes =
        SaturatingMul(p_.a.shape.DropLast(2).elements(), block_words_ * sizeof(Word));
    shares_blocks_ = packs_blocks_ && panels_.count() > 2 && bytes <= MachineCaches().last_level;
    if (shares_blocks_) PackAllBlocks(workers, context);
    const int64_t panels = p_.plan.batch.extent() * panels_.count();
    pieces_ = workers > 1 ? Min(CeilDiv(4 * workers, panels), p_.index.lines()) : 1;
    context.ParallelForWithScratch(panels * pieces_, workers,
                                   [&](Arena& arena) { return Worker(*this, arena); });
  }

 private:
  static constexpr int kPanel = kPanelWidth<Math>;
  // Elements of the blocked label that are packed, or written, at a time.
  static constexpr int64_t kRun = 256;

  Positions RowsOfBlock(PositionTable& table) const {
    return table.Fill({{size_, {size_}}}, kA, {0, size_});
  }

  void PackBlock(int64_t block, const Positions& rows, Word* packed) const {
    const void* from = ElementAt(p_.a.data, p_.a.dtype, block * size_ * size_);
    const Matrix<Word> to = {packed, block_stride_};
    p_.plan.transposed
        ? PackPanels<Math>({from, p_.a.dtype, {size_}, rows, Along::kLines}, to.AsPanels())
        : PackRows<Math>({from, p_.a.dtype, rows, {size_}, Along::kDepth}, to);
  }

  void PackAllBlocks(int workers, Context& context) {
    const Partition tasks = {p_.a.shape.DropLast(2).elements(), CeilDiv(1 << 15, size_ * size_)};
    shared_blocks_ = context.arena.Take<Word>(tasks.total, block_words_);
    context.ParallelForWithScratch(tasks.count(), workers, [&](Arena& arena) {
      return Task{[&, table = PositionTable(arena, size_)](int64_t task) mutable {
        const Positions rows = RowsOfBlock(table);
        for (int64_t block = tasks[task].begin; block < tasks[task].end; ++block) {
          PackBlock(block, rows, shared_blocks_ + block * block_words_);
        }
      }};
    });
  }

  class Worker {
   public:
    Worker(const DenseResult& job, Arena& arena)
        : job_(job),
          p_(job.p_),
          run_(Max(1, kRun / job.size_)),
          columns_(arena, kPanel),
          blocked_(arena, 4 * run_ * job.size_),
          staged_(arena, run_ * job.size_),
          block_table_(arena, job.size_),
          own_block_(arena.Take<Word>(job.packs_blocks_ ? job.block_words_ : 0)),
          panel_(arena.Take<Word>(p_.index.width() * job.words_, kPanel)),
          // With more labels to sum over, the sums of all lines outlive a panel.
          sums_(
              TakeMatrix<T>(arena, (job.depth_ > 1 ? p_.index.lines() : run_) * job.size_, kPanel)),
          transposed_(TakeMatrix<T>(arena, kPanel, run_ * job.size_)) {}

    void Run(int64_t task) {
      const Range lines = p_.index.BalancedLines(task % job_.pieces_, job_.pieces_);
      if (lines.size() == 0) return;
      task /= job_.pieces_;
      batch_ = task / job_.panels_.count();
      block_rows_ = job_.RowsOfBlock(block_table_);
      const Range columns = job_.panels_[task % job_.panels_.count()];
      for (int64_t term = 0; term < job_.depth_; ++term) {
        PackPanel(term, columns);
        for (int64_t first = lines.begin; first < lines.end; first += run_) {
          const Range run = {first, Min(first + run_, lines.end)};
          const Matrix<T> sums = sums_.From(job_.depth_ > 1 ? first * job_.size_ : 0);
          for (int64_t line = run.begin; line < run.end; ++line) {
            MultiplyLine(term, line, sums.From((line - first) * job_.size_), columns.size());
          }
          if (term + 1 == job_.depth_)
            Write(sums, {run.begin * job_.size_, run.end * job_.size_}, columns);
        }
      }
      FinishStreaming();
    }

   private:
    int64_t StartOf(Operand operand, int64_t term) const {
      return p_.plan.batch.OffsetAt(operand, batch_) + p_.plan.depth.OffsetAt(operand, term);
    }

    Panels<Word> PanelAt(int64_t across) const {
      return {panel_ + across * job_.words_ * kPanel, 0, kPanel};
    }

    Left<Word> BlockAt(int64_t block) const {
      Matrix<Word> matrix = {own_block_, job_.block_stride_};
      if (!job_.packs_blocks_) {
        matrix = {p_.a.as<Word>() + block * job_.size_ * job_.size_, job_.size_};
      } else if (job_.shares_blocks_) {
        matrix.data = job_.shared_blocks_ + block * job_.block_words_;
      } else {
        job_.PackBlock(block, block_rows_, own_block_);
      }
      return p_.plan.transposed ? matrix.AsLeftTransposed() : matrix.AsLeft();
    }

    void PackPanel(int64_t term, Range columns) {
      const Positions lines = columns_.Fill(p_.plan.columns, kB, columns);
      const Along along = ChooseDirection(p_.plan.columns, p_.Blocked(), kB);
      // Each block starts a word of its own, so those of an odd size are packed one by one.
      const Partition runs = {p_.index.width(), job_.size_ % Math::kDepthPerWord ? 1 : 4 * run_};
      for (int64_t i = 0; i < runs.count(); ++i) {
        if (!p_.index.UsesAny(runs[i])) continue;
        const Range depth = {runs[i].begin * job_.size_, runs[i].end * job_.size_};
        PackPanels<Math>({ElementAt(p_.b.data, p_.b.dtype, StartOf(kB, term)), p_.b.dtype, lines,
                          blocked_.Fill(p_.Blocked(), kB, depth), along},
                         PanelAt(runs[i].begin));
      }
    }

    void MultiplyLine(int64_t term, int64_t line, Matrix<T> sums, int64_t columns) const {
      const int64_t size = job_.size_;
      const int64_t first_block = StartOf(kA, term) / (size * size);
      const Range entries = p_.index.EntriesOf(line);
      Into into = term == 0 ? Into::kOverwrite : Into::kAdd;
      for (int64_t i = entries.begin; i < entries.end; ++i, into = Into::kAdd) {
        MultiplyInChains<Math>(BlockAt(first_block + p_.index[i].block),
                               PanelAt(p_.index[i].across), sums, size, columns, job_.words_, into);
      }
      if (into == Into::kOverwrite) Zero(sums, size);
    }

    void Write(Matrix<T> sums, Range rows, Range columns) {
      Destination to = {ElementAt(p_.c.data, p_.c.dtype, p_.plan.batch.OffsetAt(kC, batch_)),
                        p_.c.dtype, blocked_.Fill(p_.Blocked(), kC, rows),
                        columns_.Fill(p_.plan.columns, kC, columns)};
      to.stream = WorthStreaming(p_.c);
      if (p_.plan.blocked_stride[kC] != 1) return WriteSums(sums, to);
      const Positions lines = staged_.Fill({{kMaxSize, {sums.row_stride}}}, kA, {0, rows.size()});
      PackPanels<PlainMath<T>>(
          {sums.data, AccumulatorOf(p_.c.dtype), lines, {columns.size()}, Along::kDepth},
          transposed_.AsPanels());
      std::swap(to.rows, to.columns);
      // Row by row, since the rows of the result are long and far apart.
      for (int64_t i = 0; i < columns.size(); ++i) {
        Destination row = to;
        row.rows = to.rows.Slice({i, i + 1});
        WriteSums(transposed_.From(i), row);
      }
    }

    const DenseResult& job_;
    const BlockProduct& p_;
    int64_t run_;
    PositionTable columns_, blocked_, staged_, block_table_;
    Word *own_block_, *panel_;
    Matrix<T> sums_, transposed_;
    int64_t batch_ = 0;
    Positions block_rows_ = {};
  };

  const BlockProduct& p_;
  int64_t size_, words_, depth_;
  Partition panels_;
  bool packs_blocks_;
  int64_t block_stride_, block_words_;
  bool shares_blocks_ = false;
  Word* shared_blocks_ = nullptr;
  int64_t pieces_ = 1;
};

}  // namespace

void MultiplyIntoDense(const BlockProduct& product, Context& context) {
  WithMath(product.c.dtype, [&](auto math) { DenseResult<decltype(math)>(product).Run(context); });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
