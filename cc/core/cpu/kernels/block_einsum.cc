// Block-sparse products. The three modes and all their gradients come down to two: packed times
// dense gives dense, and dense times dense gives packed. Both pack each dense element once, however
// many blocks use it, and leave the arithmetic to the matrix engine's microkernel.
#include "cc/core/ops/block_einsum.h"

#include "cc/core/cpu/kernels/block_index.h"
#include "cc/core/cpu/kernels/epilogue.h"
#include "cc/core/cpu/kernels/kernels.h"
#include "cc/core/cpu/kernels/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using block_einsum::Plan;

struct BlockProduct {
  const Plan& plan;
  const block_layout::Layout& layout;
  const BlockIndex& index;
  const Tensor& a;
  const Tensor& b;
  const Tensor& c;

  int64_t size() const { return layout.block_size; }
  // The loop over the blocked label of a dense tensor.
  Axes Blocked() const {
    const int64_t* strides = plan.blocked_stride;
    return {{kMaxSize, {strides[kA], strides[kB], strides[kC]}}};
  }
  int Workers(const Context& context, int64_t uses_of_each_block) const {
    const double elements = (layout.blocks + index.lines() + index.width()) * 1.0 * size() * size();
    return context.WorkersFor(elements * plan.batch.extent() * uses_of_each_block / kLanes<float>);
  }
};

// c = packed a * dense b. The dense labels run along the vectors, so every block size fills them. A
// task packs one panel of b, and passes the blocks of some lines over it.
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
    if (packs_blocks_) PackBlocks(workers, context);
    const int64_t panels = p_.plan.batch.extent() * panels_.count();
    pieces_ = workers > 1 ? Min(CeilDiv(4 * workers, panels), p_.index.lines()) : 1;
    context.ParallelForWithScratch(panels * pieces_, workers,
                                   [&](Arena& arena) { return Worker(*this, arena); });
  }

 private:
  static constexpr int kPanel = kPanelWidth<Math>;
  // Elements of the blocked label that are packed, or written, at a time.
  static constexpr int64_t kRun = 256;

  void PackBlocks(int workers, Context& context) {
    const Partition tasks = {p_.a.shape.DropLast(2).elements(), CeilDiv(1 << 15, size_ * size_)};
    packed_blocks_ = context.arena.Take<Word>(tasks.total, block_words_);
    context.ParallelForWithScratch(tasks.count(), workers, [&](Arena& arena) {
      return Task{[&, table = PositionTable(arena, size_)](int64_t task) mutable {
        const Positions rows = table.Fill({{size_, {size_}}}, kA, {0, size_});
        for (int64_t block = tasks[task].begin; block < tasks[task].end; ++block) {
          const void* from = ElementAt(p_.a.data, p_.a.dtype, block * size_ * size_);
          const Matrix<Word> to = {packed_blocks_ + block * block_words_, block_stride_};
          p_.plan.transposed
              ? PackPanels<Math>({from, p_.a.dtype, {size_}, rows, Along::kLines}, to.AsPanels())
              : PackRows<Math>({from, p_.a.dtype, rows, {size_}, Along::kDepth}, to);
        }
      }};
    });
  }

  Left<Word> BlockAt(int64_t block) const {
    const Matrix<Word> matrix =
        packs_blocks_ ? Matrix<Word>{packed_blocks_ + block * block_words_, block_stride_}
                      : Matrix<Word>{p_.a.as<Word>() + block * size_ * size_, size_};
    return p_.plan.transposed ? matrix.AsLeftTransposed() : matrix.AsLeft();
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
          panel_(
              arena.Take<Word>(SaturatingMul(job.depth_, p_.index.width() * job.words_), kPanel)),
          sums_(TakeMatrix<T>(arena, run_ * job.size_, kPanel)),
          transposed_(TakeMatrix<T>(arena, kPanel, run_ * job.size_)) {}

    void Run(int64_t task) {
      const Range lines = p_.index.BalancedLines(task % job_.pieces_, job_.pieces_);
      if (lines.size() == 0) return;
      task /= job_.pieces_;
      batch_ = task / job_.panels_.count();
      const Range columns = job_.panels_[task % job_.panels_.count()];
      PackPanel(columns);
      for (int64_t first = lines.begin; first < lines.end; first += run_) {
        const Range run = {first, Min(first + run_, lines.end)};
        for (int64_t line = run.begin; line < run.end; ++line) {
          MultiplyLine(line, sums_.From((line - first) * job_.size_), columns.size());
        }
        Write({run.begin * job_.size_, run.end * job_.size_}, columns);
      }
      FinishStreaming();
    }

   private:
    Panels<Word> PanelAt(int64_t term, int64_t across) const {
      return {panel_ + (term * p_.index.width() + across) * job_.words_ * kPanel, 0, kPanel};
    }

    void PackPanel(Range columns) {
      const Plan& plan = p_.plan;
      const Positions lines = columns_.Fill(plan.columns, kB, columns);
      const Along along = ChooseDirection(plan.columns, p_.Blocked(), kB);
      // Each block starts a word of its own, so those of an odd size are packed one by one.
      const Partition runs = {p_.index.width(), job_.size_ % Math::kDepthPerWord ? 1 : 4 * run_};
      for (int64_t term = 0; term < job_.depth_; ++term) {
        const int64_t start = plan.batch.OffsetAt(kB, batch_) + plan.depth.OffsetAt(kB, term);
        for (int64_t i = 0; i < runs.count(); ++i) {
          const Range depth = {runs[i].begin * job_.size_, runs[i].end * job_.size_};
          PackPanels<Math>({ElementAt(p_.b.data, p_.b.dtype, start), p_.b.dtype, lines,
                            blocked_.Fill(p_.Blocked(), kB, depth), along},
                           PanelAt(term, runs[i].begin));
        }
      }
    }

    void MultiplyLine(int64_t line, Matrix<T> sums, int64_t columns) const {
      const int64_t size = job_.size_;
      const Range entries = p_.index.EntriesOf(line);
      Into into = Into::kOverwrite;
      for (int64_t term = 0; term < job_.depth_; ++term) {
        const int64_t first_block =
            (p_.plan.batch.OffsetAt(kA, batch_) + p_.plan.depth.OffsetAt(kA, term)) / (size * size);
        for (int64_t i = entries.begin; i < entries.end; ++i, into = Into::kAdd) {
          MultiplyInChains<Math>(job_.BlockAt(first_block + p_.index[i].block),
                                 PanelAt(term, p_.index[i].across), sums, size, columns,
                                 job_.words_, into);
        }
      }
      if (into == Into::kOverwrite) Zero(sums, size);
    }

    void Write(Range rows, Range columns) {
      Destination to = {ElementAt(p_.c.data, p_.c.dtype, p_.plan.batch.OffsetAt(kC, batch_)),
                        p_.c.dtype, blocked_.Fill(p_.Blocked(), kC, rows),
                        columns_.Fill(p_.plan.columns, kC, columns)};
      to.stream = WorthStreaming(p_.c);
      if (p_.plan.blocked_stride[kC] != 1) return WriteSums(sums_, to);
      const Positions lines = staged_.Fill({{kMaxSize, {sums_.row_stride}}}, kA, {0, rows.size()});
      PackPanels<PlainMath<T>>(
          {sums_.data, AccumulatorOf(p_.c.dtype), lines, {columns.size()}, Along::kDepth},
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
    PositionTable columns_, blocked_, staged_;
    Word* panel_;
    Matrix<T> sums_, transposed_;
    int64_t batch_ = 0;
  };

  const BlockProduct& p_;
  int64_t size_, words_, depth_;
  Partition panels_;
  bool packs_blocks_;
  int64_t block_stride_, block_words_;
  Word* packed_blocks_ = nullptr;
  int64_t pieces_ = 1;
};

// Packed c = dense a * dense b. Both are first cut into strips, one for each row or column of
// blocks; a kept block is then the product of two strips.
template <class Math>
class PackedResult {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  explicit PackedResult(const BlockProduct& product)
      : p_(product),
        size_(product.size()),
        width_(RoundUp(size_, kLanes<T>)),
        words_(WordsFor<Math>(product.plan.depth.extent())),
        strips_per_batch_(product.layout.rows + product.layout.columns),
        workers_(1) {}

  void Run(Context& context) {
    // Batch entries go in rounds whose strips fit the last-level cache, where they can.
    const int64_t per_batch = SaturatingMul(strips_per_batch_ * width_, words_);
    const Partition rounds = Partition::AtMost(
        p_.plan.batch.extent(), MachineCaches().last_level / 2 / sizeof(Word) / Max(1, per_batch));
    strips_ = context.arena.Take<Word>(rounds.step, per_batch);
    workers_ = p_.Workers(context, p_.plan.depth.extent() + kLanes<T>);
    for (int64_t round = 0; round < rounds.count(); ++round) {
      batches_ = rounds[round];
      PackStrips(p_.a, kA, {0, p_.layout.rows}, context);
      PackStrips(p_.b, kB, {p_.layout.rows, strips_per_batch_}, context);
      MultiplyBlocks(context);
    }
  }

 private:
  Matrix<Word> Strip(int64_t batch, int64_t strip) const {
    return {strips_ + (batch * strips_per_batch_ + strip) * words_ * width_, width_};
  }

  void PackStrips(const Tensor& tensor, Operand operand, Range strips, Context& context) const {
    const Axes& depth = p_.plan.depth;
    const Along along = ChooseDirection(p_.Blocked(), depth, operand);
    // A task reads a few long runs of memory, whichever way they go.
    const Partition down = {depth.extent(), along == Along::kLines ? 16 : 1024};
    const Partition across = {strips.size(), CeilDiv(along == Along::kLines ? 4096 : 256, size_)};
    const int64_t per_batch = down.count() * across.count();
    context.ParallelForWithScratch(batches_.size() * per_batch, workers_, [&](Arena& arena) {
      return Task{[&, line_table = PositionTable(arena, size_),
                   depth_table = PositionTable(arena, down.step)](int64_t task) mutable {
        const int64_t batch = task / per_batch;
        const Range terms = down[task % per_batch / across.count()];
        const Range own = across[task % across.count()];
        const int64_t start = p_.plan.batch.OffsetAt(operand, batches_.begin + batch);
        Block block = {nullptr, tensor.dtype, line_table.Fill(p_.Blocked(), operand, {0, size_}),
                       depth_table.Fill(depth, operand, terms), along};
        for (int64_t i = own.begin; i < own.end; ++i) {
          block.data = ElementAt(tensor.data, tensor.dtype,
                                 start + i * size_ * p_.plan.blocked_stride[operand]);
          PackPanels<Math>(
              block, Strip(batch, strips.begin + i).From(WordsFor<Math>(terms.begin)).AsPanels());
        }
      }};
    });
  }

  void MultiplyBlocks(Context& context) const {
    // Equal numbers of blocks, so uneven rows do not matter.
    const Partition pieces =
        Partition::Into(p_.layout.blocks, CeilDiv(16 * workers_, batches_.size()));
    context.ParallelForWithScratch(batches_.size() * pieces.count(), workers_, [&](Arena& arena) {
      return Task{[&, table = PositionTable(arena, size_),
                   sums = TakeMatrix<T>(arena, size_, size_)](int64_t task) mutable {
        const int64_t batch = task / pieces.count();
        const Range blocks = pieces[task % pieces.count()];
        const int64_t start = p_.plan.batch.OffsetAt(kC, batches_.begin + batch);
        const Positions rows = table.Fill({{size_, {size_}}}, kA, {0, size_});
        for (int64_t block = blocks.begin, row = 0; block < blocks.end; ++block) {
          while (p_.index.EntriesOf(row).end <= block) ++row;
          const Destination to = {ElementAt(p_.c.data, p_.c.dtype, start + block * size_ * size_),
                                  p_.c.dtype,
                                  rows,
                                  {size_}};
          PrefetchForWrite(to);
          MultiplyInChains<Math>(Strip(batch, row).AsLeftTransposed(),
                                 Strip(batch, p_.layout.rows + p_.index[block].across).AsPanels(),
                                 sums, size_, size_, words_, Into::kOverwrite);
          WriteSums(sums, to);
        }
      }};
    });
  }

  const BlockProduct& p_;
  int64_t size_, width_, words_, strips_per_batch_;
  int workers_;
  Word* strips_ = nullptr;
  Range batches_ = {};
};

Status Contract(const Call& call, EinsumTensor role, const Tensor& target, Context& context) {
  using namespace block_einsum;
  if (!target.wanted) return {};
  Plan plan;
  TF_FUSED_TRY(MakePlan(call, role, plan));
  const Arena::Scope scope(context.arena);
  const block_layout::Layout layout(call);
  BlockIndex index(layout, plan.transposed, context.arena);
  TF_FUSED_TRY(index.Build(context));
  const BlockProduct product = {
      plan, layout, index, call.input(kInputOf[plan.a]), call.input(kInputOf[plan.b]), target};
  const bool sums_nothing = product.a.shape.elements() == 0 || product.b.shape.elements() == 0;
  if (plan.writes_diagonal || sums_nothing) FillWithZeros(target, context);
  if (sums_nothing || target.shape.elements() == 0) return {};
  WithMath(target.dtype, [&](auto math) {
    role == call.attributes[kPacked].integer ? PackedResult<decltype(math)>(product).Run(context)
                                             : DenseResult<decltype(math)>(product).Run(context);
  });
  return {};
}

}  // namespace

Status RunBlockEinsum(const Call& call, Context& context) {
  return Contract(call, kResult, call.output(block_einsum::kOutput), context);
}

Status RunBlockEinsumGrad(const Call& call, Context& context) {
  TF_FUSED_TRY(Contract(call, kFirst, call.output(kFirst), context));
  return Contract(call, kSecond, call.output(kSecond), context);
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
