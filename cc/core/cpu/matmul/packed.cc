// The packed route. A task owns a block of the result, and computes it as
//
//   for each block of depth
//     for each block of columns:  pack b into part of L2
//       for each strip of rows:   pack a, the first time
//         for each tile:          sums += strip of a * panels of b;  write them after the last
//         depth
//
// Tasks share nothing, so there is no barrier; the price is that neighbours pack the same operand.
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/packed_result.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// With a split sum, one pass leaves partial sums and a second adds them up and writes the result.
enum class Pass { kWhole, kPartial, kCombine };

template <class Math>
class Worker {
 public:
  using T = typename Math::Sum;

  Worker(const Blocking<Math>& blocking, Pass pass, T* partial_sums, Arena& arena)
      : blocking_(blocking),
        pass_(pass),
        partial_sums_(partial_sums),
        a_(blocking, arena),
        b_(blocking, arena),
        c_(blocking, arena),
        sums_(arena.Take<T>(pass == Pass::kWhole && blocking.keeps_sums
                                ? blocking.sums_per_block()
                                : kStripRows * kTileWidth)) {}

  void Run(int64_t task) {
    const Blocking<Math>& b = blocking_;
    const int64_t split = task / b.blocks();
    const int64_t per_batch = b.rows.count() * b.columns.count();
    const int64_t block = task % per_batch;
    const Range batches = b.batches[task % b.blocks() / per_batch];
    for (int64_t batch = batches.begin; batch < batches.end; ++batch) {
      own_ = {batch, b.rows[block / b.columns.count()], b.columns[block % b.columns.count()]};
      if (pass_ != Pass::kWhole) {
        sums_ = partial_sums_ + split * b.sums_per_split() +
                (batch * per_batch + block) * b.sums_per_block();
      }
      pass_ == Pass::kCombine ? Combine() : SumOver(b.splits[split]);
    }
    FinishStreaming();
  }

 private:
  static constexpr int kTileWidth = Blocking<Math>::kTileWidth;

  // One block of depth, of one of the joined products.
  struct Step {
    int part;
    Range depth;
    Into into;
    bool writes;
  };

  void SumOver(Range depth) {
    const bool whole = pass_ == Pass::kWhole;
    const int64_t steps = blocking_.all_depth.CountBlocks(depth, blocking_.depth_limit);
    if (steps == 0) return AddStep({0, {0, 0}, Into::kOverwrite, whole});
    int64_t done = 0;
    blocking_.all_depth.ForEachBlock(
        depth, blocking_.depth_limit, [&](int part, Range block, int64_t) {
          ++done;
          AddStep({part, block, done == 1 ? Into::kOverwrite : Into::kAdd, whole && done == steps});
        });
  }

  void AddStep(const Step& step) {
    a_.Select(Part(step.part), own_, step.depth);
    ForEachBlockOfColumns([&](int part, Range columns, int64_t start) {
      // Products are joined along the depth or along the columns, so one of the two is 0.
      const Product& product = Part(step.part + part);
      b_.Pack(product, own_, columns, step.depth);
      if (step.writes) c_.Select(product, own_, columns);
      ForEachTile(columns, [&](Tile tile) { AddTile(step, tile, SumsOf(tile, start)); });
    });
  }

  void AddTile(const Step& step, Tile tile, Matrix<T> sums) {
    const auto strip = a_.Strip(tile.rows.begin);
    const auto multiply = [&](const Destination* to) TF_FUSED_LAMBDA {
      MultiplyInChains<Math>(strip, b_.From(tile.columns.begin), sums, tile.rows.size(),
                             tile.columns.size(), WordsFor<Math>(step.depth.size()), step.into,
                             a_.wanted.next < a_.wanted.end ? &a_.wanted : &b_.wanted, to);
    };
    if (!step.writes) return multiply(nullptr);
    const Destination to = c_.DestinationOf(tile);
    PrefetchForWrite(to);
    if (c_.TakesRegisters(tile)) {
      Report(Route::kPackedFromRegisters);
      return multiply(&to);
    }
    multiply(nullptr);
    c_.Write(tile, sums);
  }

  // Adds the other splits' sums to the first one's, in order.
  void Combine() {
    ForEachBlockOfColumns([&](int part, Range columns, int64_t start) {
      c_.Select(Part(part), own_, columns);
      ForEachTile(columns, [&](Tile tile) {
        const Matrix<T> sums = SumsOf(tile, start);
        for (int64_t split = 1; split < blocking_.splits.count(); ++split) {
          const T* other = sums.data + split * blocking_.sums_per_split();
          for (int i = 0; i < kStripRows * sums.row_stride; i += kLanes<T>) {
            Store(sums.data + i, Load(sums.data + i) + Load(other + i));
          }
        }
        c_.Write(tile, sums);
      });
    });
  }

  const Product& Part(int i) const { return blocking_.products.parts[i]; }

  // visit(part, its columns, where they start among the task's)
  template <class Visit>
  void ForEachBlockOfColumns(const Visit& visit) const {
    blocking_.all_columns.ForEachBlock(own_.columns, blocking_.column_limit, visit);
  }

  template <class Visit>
  void ForEachTile(Range columns, const Visit& visit) const {
    const int64_t height = own_.rows.size(), width = columns.size();
    for (int64_t row = 0; row < height; row += kStripRows) {
      for (int64_t column = 0; column < width; column += kTileWidth) {
        visit(
            Tile{{row, Min(row + kStripRows, height)}, {column, Min(column + kTileWidth, width)}});
      }
    }
  }

  // Sums that outlive a step lie tile after tile. The others all use the same place.
  Matrix<T> SumsOf(Tile tile, int64_t start) const {
    const int64_t offset =
        tile.rows.begin * blocking_.columns.step + (start + tile.columns.begin) * kStripRows;
    return {blocking_.keeps_sums ? sums_ + offset : sums_,
            RoundUp(tile.columns.size(), kPanelWidth<Math>)};
  }

  const Blocking<Math>& blocking_;
  Pass pass_;
  T* partial_sums_;
  StripsOfA<Math> a_;
  PanelsOfB<Math> b_;
  TilesOfC<Math> c_;
  T* sums_;
  ResultBlock own_ = {};
};

template <class Math>
void MultiplyWith(const Products& products, DType dtype, Context& context) {
  const Blocking<Math> blocking(products, dtype, context);
  const int64_t splits = blocking.splits.count();
  if (blocking.keeps_sums) Report(splits > 1 ? Route::kPackedSplitSum : Route::kPackedKeptSums);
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

void MultiplyByPacking(const Products& products, DType dtype, Context& context) {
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
