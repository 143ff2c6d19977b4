// A task owns a block of the result. For each block of depth it packs b, a piece at a time, into
// part of L2, and runs strips of packed a past that piece. Tasks share nothing, so there is no
// barrier; the price is that neighbouring tasks pack the same operand again.
#include "cc/core/cpu/matmul/engine.h"

#include "cc/core/cpu/matmul/blocking.h"
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/pack.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// With a split sum, one pass leaves partial sums and a second adds them up and writes the result.
enum class Pass { kWhole, kPartial, kCombine };

template <class Math>
class Worker {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  Worker(const Blocking<Math>& blocking, Pass pass, T* partial_sums, Arena& arena)
      : blocking_(blocking),
        pass_(pass),
        partial_sums_(partial_sums),
        a_rows_(arena, blocking.rows.step),
        a_depth_(arena, blocking.depth_limit),
        b_depth_(arena, blocking.depth_limit),
        b_columns_(arena, blocking.column_limit),
        c_rows_(arena, blocking.rows.step),
        c_columns_(arena, blocking.column_limit),
        reuses_a_(blocking.all_columns.CountBlocks({0, kMaxSize}, blocking.column_limit) > 1) {
    packed_a_.row_stride = PaddedStride<Word>(blocking.depth_words);
    packed_a_.data =
        arena.Take<Word>(reuses_a_ ? blocking.rows.step : kPackRows, packed_a_.row_stride);
    packed_b_ = arena.Take<Word>(blocking.column_limit, blocking.depth_words);
    const bool own_sums = pass == Pass::kWhole && blocking.keeps_sums;
    sums_ = arena.Take<T>(own_sums ? blocking.sums_per_block() : kStripRows * kTileWidth);
  }

  void Run(int64_t task) {
    const Blocking<Math>& b = blocking_;
    const int64_t split = task / b.blocks();
    const int64_t per_batch = b.rows.count() * b.columns.count();
    const int64_t block = task % per_batch;
    rows_ = b.rows[block / b.columns.count()];
    columns_ = b.columns[block % b.columns.count()];
    const Range batches = b.batches[task % b.blocks() / per_batch];
    for (batch_ = batches.begin; batch_ < batches.end; ++batch_) {
      if (pass_ != Pass::kWhole) {
        sums_ = partial_sums_ + split * b.sums_per_split() +
                (batch_ * per_batch + block) * b.sums_per_block();
      }
      pass_ == Pass::kCombine ? Combine() : MultiplyBlock(b.splits[split]);
    }
    FinishStreaming();
  }

 private:
  static constexpr int kPanel = Blocking<Math>::kPanel;
  static constexpr int kTileWidth = Blocking<Math>::kTileWidth;
  // Whole strips, and whole squares of a transposition.
  static constexpr int kPackRows = 4 * kStripRows;

  // One block of depth. The sums start with the first and are written after the last.
  struct Step {
    int part;
    Range depth;
    bool first;
    bool last;
  };

  const Product& Part(int i) const { return blocking_.products.parts[i]; }
  Range RealRows() const { return {rows_.begin, Min(rows_.end, blocking_.real_rows)}; }

  template <class Byte>
  Byte* AtBatch(Byte* data, const Product& product, Operand operand) const {
    if (!data) return nullptr;
    return ElementAt(data, blocking_.dtype, product.loops.batch.OffsetAt(operand, batch_));
  }

  void WantNext(const Block& block, const Product& product, Operand operand) {
    // An operand that is used this often hides its own loads, and a wrong guess would cost L2.
    constexpr int64_t kManyUses = 256;
    const void* data = operand == kA ? product.a : product.b;
    if (!data || (operand == kA ? columns_ : rows_).size() >= kManyUses) return;
    WantWhatFollows(block, ElementAt(data, blocking_.dtype, product.loops.Reach(operand)),
                    wanted_[operand]);
  }

  void MultiplyBlock(Range depth) {
    const int64_t steps = blocking_.all_depth.CountBlocks(depth, blocking_.depth_limit);
    if (steps == 0) return RunStep({0, {0, 0}, true, true});
    int64_t done = 0;
    blocking_.all_depth.ForEachBlock(depth, blocking_.depth_limit,
                                     [&](int part, Range block, int64_t) {
                                       ++done;
                                       RunStep({part, block, done == 1, done == steps});
                                     });
  }

  void RunStep(const Step& step) {
    const Contraction& loops = Part(step.part).loops;
    const Block a = {AtBatch(Part(step.part).a, Part(step.part), kA), blocking_.dtype,
                     a_rows_.Refill(loops.rows, kA, RealRows()),
                     a_depth_.Refill(loops.depth, kA, step.depth),
                     ChooseDirection(loops.rows, loops.depth, kA)};
    const int64_t words = WordsFor<Math>(step.depth.size());
    const bool writes = step.last && pass_ == Pass::kWhole;
    bool a_is_packed = false;
    const Matrix<Word> in_place = InPlace(a, loops);
    blocking_.all_columns.ForEachBlock(
        columns_, blocking_.column_limit, [&](int part, Range columns, int64_t start) {
          const Product& product = Part(step.part + part);
          const Panels<Word> b = {packed_b_, words * kPanel, kPanel};
          const Block source = {AtBatch(product.b, product, kB), blocking_.dtype,
                                b_columns_.Refill(product.loops.columns, kB, columns),
                                b_depth_.Refill(product.loops.depth, kB, step.depth),
                                ChooseDirection(product.loops.columns, product.loops.depth, kB)};
          PackPanels<Math>(source, b);
          WantNext(source, product, kB);
          if (writes) Aim(product, columns);
          for (int64_t row = 0; row < rows_.size(); row += kStripRows) {
            // Packed just before their first use, rows are still in cache for it.
            if (!a_is_packed && row % kPackRows == 0) {
              Block rows = a;
              rows.lines = a.lines.Slice({row, Min(row + kPackRows, a.lines.count)});
              if (!in_place.data) PackA(rows, row, words);
              WantNext(rows, Part(step.part), kA);
            }
            const Matrix<Word> strip = in_place.data ? in_place.From(row) : PackedA(row);
            for (int64_t column = 0; column < columns.size(); column += kTileWidth) {
              const int64_t width = Min(kTileWidth, columns.size() - column);
              if (writes) PrefetchForWrite(TileDestination(row, column));
              const Matrix<T> direct = writes ? ResultInPlace(row, column, width) : Matrix<T>{};
              const Matrix<T> tile = direct.data ? direct : TileSums(row, start + column, width);
              MultiplyInChains<Math>(strip.AsLeft(),
                                     {b.data + column * words, b.panel_stride, kPanel}, tile,
                                     Min(kStripRows, rows_.size() - row), width, words,
                                     step.first ? Into::kOverwrite : Into::kAdd,
                                     &wanted_[wanted_[kA].next < wanted_[kA].end ? kA : kB]);
              if (writes && !direct.data) WriteTile(tile, row, column);
            }
          }
          a_is_packed = true;
        });
  }

  Matrix<Word> PackedA(int64_t row) const {
    return packed_a_.From(reuses_a_ ? row : row % kPackRows);
  }

  // Rows that already are what packing would make them; or null.
  Matrix<Word> InPlace(const Block& a, const Contraction& loops) const {
    const int64_t stride = loops.rows.InnerStride(kA);
    // A strip's rows must not all fall into one set of the L1 cache. A tile's rows fit there.
    const bool collide = stride * sizeof(Word) % 4096 == 0 && 2 * loops.columns.extent() <= kPanel;
    const bool usable = SizeOf(a.dtype) == sizeof(Word) && loops.rows.size() <= 1 && !collide &&
                        !blocking_.products.sums_columns && a.depth.count > 0 &&
                        a.depth.runs[0] == a.depth.count;
    if (!usable) return {};
    const Word* data = static_cast<const Word*>(a.data) + a.lines.offset(0) + a.depth.offset(0);
    return {const_cast<Word*>(data), stride};
  }

  void PackA(const Block& a, int64_t row, int64_t words) const {
    PackRows<Math>(a, PackedA(row));
    const int64_t real = a.lines.count;
    if (real == Min(kPackRows, rows_.size() - row)) return;
    constexpr uint32_t kTwoBFloat16Ones = 0x3F803F80;
    std::fill_n(PackedA(row + real).data, words, Math::kDepthPerWord == 2 ? kTwoBFloat16Ones : 1);
  }

  Matrix<T> TileSums(int64_t row, int64_t column, int64_t width) const {
    const int64_t stride = RoundUp(width, kPanel);
    if (!blocking_.keeps_sums) return {sums_, stride};
    return {sums_ + row * blocking_.columns.step + column * kStripRows, stride};
  }

  // A tile of the result that the microkernel can fill itself, as nothing is left to do; or null.
  Matrix<T> ResultInPlace(int64_t row, int64_t column, int64_t width) const {
    if (!result_row_stride_ || width % kLanes<T> || target_.columns.runs[column] < width) return {};
    return {
        static_cast<T*>(target_.data) + target_.rows.offset(row) + target_.columns.offset(column),
        result_row_stride_};
  }

  // Otherwise little could be streamed, and the result is better prefetched.
  bool IsInWholeLines(const Axes& columns) const {
    return columns.InnerStride(kC) == 1 &&
           columns.back().size * SizeOf(blocking_.dtype) % kCacheLine == 0;
  }

  void Aim(const Product& product, Range columns) {
    const DType dtype = blocking_.dtype;
    const Contraction& loops = product.loops;
    const int64_t bytes = blocking_.batches.total * blocking_.real_rows *
                          blocking_.all_columns.size() * SizeOf(dtype);
    target_ = {
        AtBatch(product.c, product, kC),
        dtype,
        c_rows_.Refill(loops.rows, kC, RealRows()),
        c_columns_.Refill(loops.columns, kC, columns),
        product.bias ? ElementAt(product.bias, dtype, columns.begin) : nullptr,
        AtBatch(product.addend, product, kC),
        WorthStreaming(bytes) && product.addend != product.c && IsInWholeLines(loops.columns)};
    const bool plain = SizeOf(dtype) == sizeof(T) && !target_.bias && !target_.addend &&
                       !target_.stream && !blocking_.keeps_sums && !blocking_.products.sums_columns;
    result_row_stride_ = plain && loops.rows.size() == 1 ? loops.rows.InnerStride(kC) : 0;
    column_sums_ =
        product.column_sums ? ElementAt(product.column_sums, dtype, columns.begin) : nullptr;
  }

  Destination TileDestination(int64_t row, int64_t column) const {
    Destination to = target_;
    to.rows = to.rows.Slice({row, Min(row + kStripRows, to.rows.count)});
    to.columns = to.columns.Slice({column, Min(column + kTileWidth, to.columns.count)});
    if (to.bias) to.bias = ElementAt(to.bias, to.dtype, column);
    return to;
  }

  void WriteTile(Matrix<T> tile, int64_t row, int64_t column) const {
    const Destination to = TileDestination(row, column);
    WriteSums(tile, to);
    if (column_sums_ && to.rows.count < Min(kStripRows, rows_.size() - row)) {
      WriteSums(tile.From(to.rows.count),
                {ElementAt(column_sums_, to.dtype, column), to.dtype, {1}, {to.columns.count}});
    }
  }

  void Combine() {
    blocking_.all_columns.ForEachBlock(
        columns_, blocking_.column_limit, [&](int part, Range columns, int64_t start) {
          Aim(Part(part), columns);
          for (int64_t row = 0; row < rows_.size(); row += kStripRows) {
            for (int64_t column = 0; column < columns.size(); column += kTileWidth) {
              const Matrix<T> tile =
                  TileSums(row, start + column, Min(kTileWidth, columns.size() - column));
              for (int64_t split = 1; split < blocking_.splits.count(); ++split) {
                const T* other = tile.data + split * blocking_.sums_per_split();
                for (int i = 0; i < kStripRows * tile.row_stride; i += kLanes<T>) {
                  Store(tile.data + i, Load(tile.data + i) + Load(other + i));
                }
              }
              WriteTile(tile, row, column);
            }
          }
        });
  }

  const Blocking<Math>& blocking_;
  Pass pass_;
  T* partial_sums_;
  PositionTable a_rows_, a_depth_, b_depth_, b_columns_, c_rows_, c_columns_;
  bool reuses_a_;
  Matrix<Word> packed_a_;
  Word* packed_b_;
  T* sums_;

  int64_t batch_ = 0;
  Range rows_ = {};
  Range columns_ = {};
  Wanted wanted_[2];
  Destination target_ = {};
  // 0 unless the result can take sums as they are.
  int64_t result_row_stride_ = 0;
  void* column_sums_ = nullptr;
};

template <class Math>
void MultiplyWith(const Products& products, DType dtype, Context& context) {
  const Blocking<Math> blocking(products, dtype, context);
  const int64_t splits = blocking.splits.count();
  const Arena::Scope scope(context.arena);
  auto* partial_sums =
      context.arena.Take<typename Math::Sum>(splits > 1 ? splits : 0, blocking.sums_per_split());
  const auto run = [&](Pass pass, int64_t tasks, int workers) {
    context.ParallelForWithScratch(tasks, workers, [&](Arena& arena) {
      return Worker<Math>(blocking, pass, partial_sums, arena);
    });
  };
  run(splits > 1 ? Pass::kPartial : Pass::kWhole, splits * blocking.blocks(), blocking.workers);
  if (splits > 1) run(Pass::kCombine, blocking.blocks(), 1);
}

}  // namespace

void Multiply(const Products& products, DType dtype, Context& context) {
  const bool writes =
      std::any_of(products.parts.begin(), products.parts.end(), [&](const Product& product) {
        const Contraction& loops = product.loops;
        return loops.batch.extent() > 0 && loops.columns.extent() > 0 &&
               loops.rows.extent() + products.sums_columns > 0;
      });
  if (!writes) return;
  WithMath(dtype, [&](auto math) { MultiplyWith<decltype(math)>(products, dtype, context); });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
