// The batch-lane route, in which each lane of a vector computes a different batch entry. It suits a
// batch dimension that is innermost in memory, as in AlphaFold's triangle products, and many tiny
// matrices. Each number of the packed route becomes a whole vector here, so nothing is broadcast,
// and an innermost batch needs no transposing.
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/epilogue.h"
#include "cc/core/cpu/matmul/pack.h"
#include "cc/core/cpu/routes.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// The shape of a tile of sums, in vectors: 6 by 4 with 32 registers, and 4 by 3 with 16.
constexpr int kRows = kRegisters == 32 ? 6 : 4;
constexpr int kColumns = kRegisters == 32 ? 4 : 3;
// The most rows, columns and words of depth that a task takes at a time. It bounds the scratch.
constexpr int64_t kBlockEdge = 256;
// The words of depth that are multiplied at a time. A strip of a of this depth stays in L1 while a
// whole row of tiles uses it.
constexpr int64_t kStripWords = 64;
// How many vectors ahead packing prefetches.
constexpr int kAhead = 24;

// Computes one tile of a * b, and stores it in c or adds it to c. If `to` is given, that result
// goes through the epilogue into `to` instead, starting at `column`. For each word it also
// prefetches one vector, starting at `wanted`.
template <class Math>
[[gnu::noinline]] void MultiplyTile(const typename Math::Word* a, const typename Math::Word* b,
                                    Matrix<typename Math::Sum> c, int64_t words, Into into,
                                    const Destination* to, int64_t column,
                                    const typename Math::Word* wanted) {
  using T = typename Math::Sum;
  using V = Vec<typename Math::Word>;
  Vec<T> sums[kRows][kColumns] = {};
  for (; words > 0; --words, a += kRows * kLanes<T>, b += kColumns * kLanes<T>) {
    __builtin_prefetch(wanted, 0, 2);
    wanted += kLanes<T>;
    V columns[kColumns];
    TF_FUSED_UNROLL
    for (int j = 0; j < kColumns; ++j) columns[j] = LoadBits<V>(b + j * kLanes<T>);
    TF_FUSED_UNROLL
    for (int i = 0; i < kRows; ++i) {
      V row = LoadBits<V>(a + i * kLanes<T>);
      KeepInRegister(row);
      TF_FUSED_UNROLL
      for (int j = 0; j < kColumns; ++j)
        sums[i][j] = Math::MultiplyAdd(row, columns[j], sums[i][j]);
    }
  }
  if (!to) return StoreTile(sums, c, into);
  if (into == Into::kAdd) AddToTile(sums, c);
  WriteTile<Math, 1>(sums, *to, 0, column);
}

// How a product is cut into tasks. `lanes` cuts the batch into vectors, and a task takes one of the
// `groups` of those vectors, with one piece of `rows` and one of `columns`.
template <class Math>
struct Blocking {
  using T = typename Math::Sum;

  Blocking(const Contraction& loops, const Context& context)
      : lanes{loops.batch.extent(), kLanes<T>},
        depth(Partition::AtMost(loops.depth.extent(), kBlockEdge * Math::kDepthPerWord, 2)),
        words(WordsFor<Math>(depth.step)) {
    const int64_t height = loops.rows.extent(), width = loops.columns.extent();
    const double cycles = (height + 16.0) * (width + 16.0) * loops.depth.extent();
    workers = context.WorkersFor(cycles * lanes.count());
    // A group fills whole cache lines, so that two threads do not write to the same line.
    groups = {lanes.count(),
              RoundUp(static_cast<int64_t>(1 + 50'000 / cycles), kCacheLine / kVectorBytes)};
    rows = Partition::Into(
        height, Max(CeilDiv(height, kBlockEdge), CeilDiv(workers, groups.count())), kRows);
    columns = Partition::AtMost(width, kBlockEdge, kColumns);
    const int64_t fitting = BytesForPackedB() / (words * kVectorBytes);
    column_limit = Partition::AtMost(columns.step, Max(1, fitting), kColumns).step;
  }

  Partition lanes, depth, groups, rows, columns;
  int64_t words, column_limit;
  int workers;
};

// One thread's buffers, and the code that runs a task in them.
template <class Math>
class Worker {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;

  Worker(const Product& product, DType dtype, const Blocking<Math>& b, Arena& arena)
      : product_(product),
        loops_(product.loops),
        dtype_(dtype),
        blocking_(b),
        lanes_{{arena, kCount}, {arena, kCount}, {arena, kCount}},
        depths_{{arena, b.depth.step}, {arena, b.depth.step}},
        a_rows_(arena.Take<int64_t>(b.rows.step)),
        c_rows_(arena.Take<int64_t>(b.rows.step)),
        b_columns_(arena.Take<int64_t>(b.columns.step)),
        c_columns_(arena.Take<int64_t>(b.columns.step)),
        packed_a_(arena.Take<Word>(b.rows.step * b.words, kCount)),
        packed_b_(arena.Take<Word>(b.column_limit * b.words, kCount)),
        keeps_sums_(b.depth.count() > 1),
        sums_(TakeMatrix<T>(arena, keeps_sums_ ? b.rows.step : kRows, b.columns.step * kCount)) {}

  void Run(int64_t task) {
    const Blocking<Math>& b = blocking_;
    const Range group = b.groups[task % b.groups.count()];
    const int64_t block = task / b.groups.count();
    const Range rows = b.rows[block / b.columns.count()];
    const Range columns = b.columns[block % b.columns.count()];
    height_ = rows.size(), width_ = columns.size();
    first_row_ = rows.begin, first_column_ = columns.begin;
    loops_.rows.FillOffsets(kA, rows, a_rows_);
    loops_.rows.FillOffsets(kC, rows, c_rows_);
    loops_.columns.FillOffsets(kB, columns, b_columns_);
    loops_.columns.FillOffsets(kC, columns, c_columns_);
    for (int64_t vector = group.begin; vector < group.end; ++vector) {
      for (int64_t step = 0; step < b.depth.count(); ++step) RunStep(b.lanes[vector], step);
    }
  }

 private:
  static constexpr int kCount = kLanes<T>;

  Block BlockOf(const void* data, Operand operand, Range lanes, Range depth) {
    const bool along_depth = loops_.depth.InnerStride(operand) == 1 && depth.size() >= kCount / 2;
    return {data, dtype_, lanes_[operand].Fill(loops_.batch, operand, lanes),
            depths_[operand].Refill(loops_.depth, operand, depth),
            along_depth ? Along::kDepth : Along::kLines};
  }

  // Packs `count` lines in strips of kSize, each as [word][line][lane] and filled up with zeros.
  template <int kSize>
  static void PackStrips(const Block& block, const int64_t* lines, int64_t count, Word* to) {
    const int64_t words = WordsFor<Math>(block.depth.count);
    const auto place = [&](int64_t line, int64_t word) TF_FUSED_LAMBDA {
      return to + ((line / kSize * words + word) * kSize + line % kSize) * kCount;
    };
    for (int64_t line = count; line % kSize; ++line) {
      for (int64_t word = 0; word < words; ++word) StoreBits(place(line, word), Vec<Word>{});
    }
    if constexpr (Math::kDepthPerWord == 1) {
      if (block.lines.Adjacent(0, kCount)) return CopyVectors(block, lines, count, place);
    }
    for (int64_t line = 0; line < count; ++line) {
      Block own = block;
      own.data = ElementAt(block.data, block.dtype, lines[line]);
      PackPanels<Math>(own, {place(line, 0), 0, kSize * kCount});
    }
  }

  // Packs a block whose batch entries are adjacent in memory. Each vector comes from a different
  // cache line, so they are read in the order of their addresses, and prefetched well ahead.
  template <class Place>
  static void CopyVectors(const Block& block, const int64_t* lines, int64_t count,
                          const Place& place) {
    const Positions &depth = block.depth, across = {count, lines};
    const bool lines_are_closer =
        count > 1 && depth.count > 1 && lines[1] - lines[0] < depth.offset(1) - depth.offset(0);
    const Positions outer = lines_are_closer ? depth : across,
                    inner = lines_are_closer ? across : depth;
    WithOperandType<Math>(block.dtype, [&](auto tag) {
      const auto* data =
          static_cast<const TF_FUSED_TYPE_OF(tag)*>(block.data) + block.lines.offset(0);
      int64_t next_outer = kAhead / inner.count, next_inner = kAhead % inner.count;
      for (int64_t i = 0; i < outer.count; ++i) {
        for (int64_t j = 0; j < inner.count; ++j) {
          if (next_outer < outer.count)
            __builtin_prefetch(data + outer.offsets[next_outer] + inner.offsets[next_inner]);
          if (++next_inner == inner.count) next_inner = 0, ++next_outer;
          StoreBits(lines_are_closer ? place(j, i) : place(i, j),
                    LoadAs<T>(data + outer.offsets[i] + inner.offsets[j], block.lines.count));
        }
      }
    });
  }

  // Packs block `step` of the depth and adds its products, for one vector of batch entries.
  void RunStep(Range lanes, int64_t step) {
    const Range depth = blocking_.depth[step];
    const int64_t words = WordsFor<Math>(depth.size());
    const Block a = BlockOf(product_.a, kA, lanes, depth),
                b = BlockOf(product_.b, kB, lanes, depth);
    const Positions c_lanes = lanes_[kC].Fill(loops_.batch, kC, lanes);
    PackStrips<kRows>(a, a_rows_, height_, packed_a_);
    for (int64_t first = 0; first < width_; first += blocking_.column_limit) {
      const int64_t count = Min(blocking_.column_limit, width_ - first);
      PackStrips<kColumns>(b, b_columns_ + first, count, packed_b_);
      for (int64_t row = 0; row < height_; row += kRows) {
        const int64_t finished = depth.end == blocking_.depth.total ? Min(kRows, height_ - row) : 0;
        AddStrip({row, row + finished}, {first, first + count}, c_lanes, words,
                 step == 0 ? Into::kOverwrite : Into::kAdd);
      }
    }
  }

  // Multiplies the strip of rows that starts at `finished.begin` by the packed `columns`.
  // `finished` holds the rows to write to the result, and is empty before the last block of depth.
  void AddStrip(Range finished, Range columns, Positions lanes, int64_t words, Into into) const {
    const int64_t row = finished.begin, count = columns.size();
    const Word* const strip = packed_a_ + row * words * kCount;
    const Matrix<T> sums = sums_.From(keeps_sums_ ? row : 0, columns.begin * kCount);
    // The destination of row i from column `first` on, seen as a matrix of columns by lanes.
    const auto row_of_result = [&](int64_t i, int64_t first) {
      first += columns.begin;
      return DestinationIn(product_, dtype_, c_rows_[row + i],
                           {columns.end - first, c_columns_ + first}, lanes,
                           {first_row_ + row + i, 0, 0}, {first_column_ + first, 1, 0});
    };
    const bool lanes_are_whole = lanes.count == kCount && lanes.Adjacent(0, kCount);
    const int64_t from_registers =
        finished.size() > 0 && lanes_are_whole ? count / kColumns * kColumns : 0;
    if (from_registers > 0) Report(Route::kBatchLanesFromRegisters);
    const Destination tiles =
        DestinationIn(product_, dtype_, lanes.offset(0), {finished.size(), c_rows_ + row},
                      {count, c_columns_ + columns.begin}, {first_row_ + row, 1, 0},
                      {first_column_ + columns.begin, 0, 1});
    for (int64_t word = 0; word < words; word += kStripWords, into = Into::kAdd) {
      const int64_t size = Min(kStripWords, words - word);
      const Word* const part = strip + word * kRows * kCount;
      for (int64_t i = word / kStripWords; i < finished.size(); i += CeilDiv(words, kStripWords)) {
        PrefetchForWrite(row_of_result(i, 0));
      }
      for (int64_t j = 0; j < count; j += kColumns) {
        // Packed a is larger than L2, so each of the first tiles prefetches a share of the strip's
        // next part.
        const Word* const wanted = part + (kRows + Min(j / kColumns, kRows - 1)) * size * kCount;
        MultiplyTile<Math>(
            part, packed_b_ + (j * words + word * kColumns) * kCount, sums.From(0, j * kCount),
            size, into, word + size == words && j < from_registers ? &tiles : nullptr, j, wanted);
      }
    }
    for (int64_t i = 0; i < finished.size() && from_registers < count; ++i) {
      WriteSums(Matrix<T>{sums.row(i) + from_registers * kCount, kCount},
                row_of_result(i, from_registers));
    }
  }

  const Product& product_;
  const Contraction& loops_;
  DType dtype_;
  const Blocking<Math>& blocking_;
  PositionTable lanes_[3], depths_[2];
  int64_t *a_rows_, *c_rows_, *b_columns_, *c_columns_;
  Word *packed_a_, *packed_b_;
  bool keeps_sums_;
  Matrix<T> sums_;
  int64_t height_ = 0, width_ = 0, first_row_ = 0, first_column_ = 0;
};

}  // namespace

void MultiplyAlongBatch(const Product& product, DType dtype, Context& context) {
  WithMath(dtype, [&](auto math) {
    using Math = decltype(math);
    const Blocking<Math> blocking(product.loops, context);
    context.ParallelForWithScratch(
        blocking.groups.count() * blocking.rows.count() * blocking.columns.count(),
        blocking.workers,
        [&](Arena& arena) { return Worker<Math>(product, dtype, blocking, arena); });
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
