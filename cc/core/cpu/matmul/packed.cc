// The packed route, which is the general matrix product. A task owns a block of the result, and
// computes it like this (microkernel.h defines the terms):
//
//   for each block of depth
//     for each block of columns:  pack b into part of L2
//       for each strip of rows:   pack the strip of a, on its first use
//         for each tile:          sums += strip of a * panels of b
//
// A tile's sums are written to the result during the last block of depth. Tasks share nothing, so
// they need no barrier. The price is that neighbouring tasks pack the same data.
#include <optional>

#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/packed_result.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// Most products take one pass, kWhole. If the sum is split among tasks, kPartial leaves partial
// sums, and kCombine adds them up and writes the result.
enum class Pass { kWhole, kPartial, kCombine };

// One thread's buffers, and the code that runs a task in them.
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
        own_sums_(arena.Take<T>(pass == Pass::kWhole && blocking.keeps_sums
                                    ? blocking.sums_per_block()
                                    : kStripRows * kTileWidth)) {}

  void Run(int64_t task) {
    // A piece runs only once the next one is known, so that it can prefetch that one's operands.
    std::optional<Piece> waiting;
    ForEachPiece(task, [&](const Piece& piece) {
      if (pass_ == Pass::kCombine) return Combine(task, piece);
      if (waiting) Add(task, *waiting, &piece);
      waiting = piece;
    });
    if (waiting) Add(task, *waiting, nullptr);
    FinishStreaming();
  }

 private:
  static constexpr int kTileWidth = Blocking<Math>::kTileWidth;

  template <class Visit>
  void ForEachPiece(int64_t task, const Visit& visit) const {
    const Blocking<Math>& b = blocking_;
    const int64_t block = task % b.blocks_per_batch();
    const Range batches = b.batches[task % b.blocks() / b.blocks_per_batch()];
    const Range all_depth = pass_ == Pass::kCombine ? Range{0, 0} : b.splits[task / b.blocks()];
    const int64_t steps = b.all_depth.CountBlocks(all_depth, b.depth_limit);
    ResultBlock own = {0, b.rows[block / b.columns.count()], b.columns[block % b.columns.count()]};
    for (own.batch = batches.begin; own.batch < batches.end; ++own.batch) {
      int64_t done = 0;
      const auto step = [&](int part_of_depth, Range depth, int64_t) {
        const Into into = done++ == 0 ? Into::kOverwrite : Into::kAdd;
        const bool writes = pass_ == Pass::kWhole && done >= steps;
        b.all_columns.ForEachBlock(
            own.columns, b.column_limit, [&](int part_of_columns, Range columns, int64_t first) {
              // Products are joined along the depth or along the columns, so one of the two is 0.
              const Product& product = b.products.parts[part_of_depth + part_of_columns];
              visit(Piece{&product, own, columns, depth, first, into, writes});
            });
      };
      // A sum of no terms still takes one step, which writes the bias or zeros.
      steps == 0 ? step(0, {0, 0}, 0) : b.all_depth.ForEachBlock(all_depth, b.depth_limit, step);
    }
  }

  // Packs and multiplies one piece. `following` is the task's next piece, or null.
  [[gnu::noinline]] void Add(int64_t task, const Piece& piece, const Piece* following) {
    a_.Select(piece, following);
    b_.Pack(piece, following);
    if (piece.writes) c_.Select(*piece.product, piece.result, piece.columns);
    T* const sums = SumsOf(task, piece.result.batch);
    Left<typename Math::Word> strip = {};
    ForEachTile(piece, [&](Tile tile) {
      if (tile.columns.begin == 0) strip = a_.Strip(tile.rows.begin);
      AddTile(piece, tile, strip, TileIn(sums, piece, tile));
    });
  }

  void AddTile(const Piece& piece, Tile tile, Left<typename Math::Word> strip, Matrix<T> sums) {
    const bool b_is_due = piece.result.rows.size() - tile.rows.begin <= kRowsBeforeNextB;
    WantedLines& next = a_.next().empty() && b_is_due ? b_.next() : a_.next();
    const auto multiply = [&](const Destination* to) TF_FUSED_LAMBDA {
      MultiplyInChains<Math>(strip, b_.From(tile.columns.begin), sums, tile.rows.size(),
                             tile.columns.size(), WordsFor<Math>(piece.depth.size()), piece.into,
                             &next.wanted, to);
    };
    if (!piece.writes) return multiply(nullptr);
    const Destination to = c_.DestinationOf(tile);
    PrefetchForWrite(to);
    if (c_.TakesRegisters(tile)) {
      Report(Route::kPackedFromRegisters);
      return multiply(&to);
    }
    multiply(nullptr);
    c_.Write(tile, sums);
  }

  // Adds the other splits' sums to the first one's, in order, and writes the result.
  [[gnu::noinline]] void Combine(int64_t task, const Piece& piece) {
    c_.Select(*piece.product, piece.result, piece.columns);
    T* const first_split = SumsOf(task, piece.result.batch);
    ForEachTile(piece, [&](Tile tile) {
      const Matrix<T> sums = TileIn(first_split, piece, tile);
      for (int64_t split = 1; split < blocking_.splits.count(); ++split) {
        const T* other = sums.data + split * blocking_.sums_per_split();
        for (int i = 0; i < kStripRows * sums.row_stride; i += kLanes<T>) {
          Store(sums.data + i, Load(sums.data + i) + Load(other + i));
        }
      }
      c_.Write(tile, sums);
    });
  }

  template <class Visit>
  static void ForEachTile(const Piece& piece, const Visit& visit) {
    const int64_t height = piece.result.rows.size(), width = piece.columns.size();
    for (int64_t row = 0; row < height; row += kStripRows) {
      for (int64_t column = 0; column < width; column += kTileWidth) {
        visit(
            Tile{{row, Min(row + kStripRows, height)}, {column, Min(column + kTileWidth, width)}});
      }
    }
  }

  // Where a task keeps its sums for one batch entry.
  T* SumsOf(int64_t task, int64_t batch) const {
    if (pass_ == Pass::kWhole) return own_sums_;
    const Blocking<Math>& b = blocking_;
    const int64_t block = batch * b.blocks_per_batch() + task % b.blocks_per_batch();
    return partial_sums_ + task / b.blocks() * b.sums_per_split() + block * b.sums_per_block();
  }

  // Where a tile's sums are. If sums are kept between blocks of depth, they lie tile after tile.
  // Otherwise all tiles use the same buffer.
  Matrix<T> TileIn(T* sums, const Piece& piece, Tile tile) const {
    const int64_t offset = tile.rows.begin * blocking_.columns.step +
                           (piece.first_column + tile.columns.begin) * kStripRows;
    return {blocking_.keeps_sums ? sums + offset : sums,
            RoundUp(tile.columns.size(), kPanelWidth<Math>)};
  }

  const Blocking<Math>& blocking_;
  Pass pass_;
  T* partial_sums_;
  StripsOfA<Math> a_;
  PanelsOfB<Math> b_;
  TilesOfC<Math> c_;
  T* own_sums_;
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
