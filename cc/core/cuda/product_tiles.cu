// The tiled matrix product. A block computes one tile of c. It reads a and b through tables of
// offsets, which do all the transposing. It writes through such tables too, which is how QKV
// projection lays out its heads. In a ragged product the tables also gather and scatter rows.
#include "cc/core/cuda/pipeline.cuh"
#include "cc/core/cuda/product.cuh"
#include "cc/core/cuda/tile.cuh"

namespace tf_fused::cuda {
namespace {

// The entry of a table of offsets for a position past the edge of the matrix.
constexpr int64_t kOutside = -1;

// The direction in which an operand is read or written in vectors. Here a is seen as [rows, depth],
// b as [columns, depth] and c as [rows, columns].
struct Grain {
  // Whether vectors run along the first of the two dimensions, and not along the second.
  bool transposed;
  // Whether the elements of each vector are neighbours in memory.
  bool contiguous;
};

Grain GrainOf(const ProductPlan& plan, Operand operand, Loops first, Loops second, int vector,
              bool second_repeats = false) {
  const auto innermost = [&](Loops loops) {
    return loops.begin == loops.end ? Axis{1, {}} : plan.axes[loops.end - 1];
  };
  const auto step = [&](Loops loops) { return innermost(loops).stride[operand]; };
  const bool transposed = step(second) == 0 || (step(first) > 0 && step(first) < step(second));
  const Loops along = transposed ? first : second;
  const bool one_run = along.end - along.begin == 1 && (transposed || !second_repeats);
  return {transposed, step(along) == 1 && (one_run || innermost(along).size % vector == 0)};
}

// A matrix in global memory: element (i, j) is at data[first[i] + second[j]].
template <class T>
struct Tabled {
  // Starts loading the matrix into `tile`, which has the same grain. Elements past an edge become
  // zero.
  template <int kFirst, int kSecond, int kThreads>
  TF_FUSED_DEVICE void Load(Tile<T> tile) const {
    ForEach<kFirst, kSecond, kThreads>([&](int i, int j, int64_t line, const int64_t* along) {
      if (IsWhole(line, along)) return CopyAsync(tile.At(i, j), data + line + along[0]);
      Gather(line, along).StoreAligned(tile.At(i, j));
    });
  }

  // Calls visit(i, j, line, along) for this thread's vectors. Element k of the vector that starts
  // at (i, j) is data[line + along[k]].
  template <int kFirst, int kSecond, int kThreads, class Visit>
  TF_FUSED_DEVICE void ForEach(const Visit& visit) const {
    if (grain.transposed) {
      ForEachVector<T, kSecond, kFirst, kThreads>(
          [&](int j, int i) { visit(i, j, second[j], first + i); });
    } else {
      ForEachVector<T, kFirst, kSecond, kThreads>(
          [&](int i, int j) { visit(i, j, first[i], second + j); });
    }
  }

  TF_FUSED_DEVICE bool IsWhole(int64_t line, const int64_t* along) const {
    return grain.contiguous && line != kOutside && along[kVectorSize<T> - 1] != kOutside &&
           Vector<T>::IsAligned(data + line + along[0]);
  }
  TF_FUSED_DEVICE Vector<T> Gather(int64_t line, const int64_t* along) const {
    if (line == kOutside || along[0] == kOutside) return {};
    if (IsWhole(line, along)) return Vector<T>::LoadAligned(data + line + along[0]);
    return Vector<T>::Of([&](int k) { return along[k] == kOutside ? T() : data[line + along[k]]; });
  }
  TF_FUSED_DEVICE void Scatter(int64_t line, const int64_t* along, Vector<T> vector) const {
    if (IsWhole(line, along)) return vector.StoreAligned(data + line + along[0]);
    TF_FUSED_UNROLL
    for (int k = 0; k < kVectorSize<T>; ++k) {
      if (line != kOutside && along[k] != kOutside) data[line + along[k]] = vector.Stored(k);
    }
  }

  T* data;
  const int64_t* first;
  const int64_t* second;
  Grain grain;
};

// Shared memory for one padded tile, which may be stored upright or transposed.
template <class T, int kFirst, int kSecond>
union EitherWay {
  TF_FUSED_DEVICE Tile<T> With(Grain grain) {
    return grain.transposed ? transposed[0].Transposed() : upright[0];
  }

  SharedTiles<T, kFirst, kSecond> upright;
  SharedTiles<T, kSecond, kFirst> transposed;
};

struct Grains {
  Grain a[3], b[3], c;
};

template <class T, int kRows, int kColumns>
struct TiledProduct {
  // A step of the sum is one cache line deep. Two steps of a 128 by 128 tile take 72 KB.
  static constexpr int kDepth = 128 / sizeof(T);
  static constexpr int kWarpRows = kRows + kColumns > 64 ? 32 : 16;
  static constexpr int kWarpColumns = kRows + kColumns > 160 ? 64 : kWarpRows;
  static constexpr int kThreads = kRows / kWarpRows * (kColumns / kWarpColumns) * kWarpSize;
  static constexpr int kMinBlocks = kRows + kColumns <= 160 ? 3 : kIsHalf<T> ? 2 : 1;
  using Sums = WarpTile<kWarpRows, kWarpColumns>;

  struct Shared {
    union {
      struct {
        EitherWay<T, kRows, kDepth> a;
        EitherWay<T, kColumns, kDepth> b;
      } stages[2];
      EitherWay<float, kRows, kColumns> c;
    };
    int64_t rows[kRows], columns[kColumns];
    // The tables of offsets along the depth, indexed by stage and then by operand.
    int64_t depths[2][2][kDepth];
  };
  struct Step {
    TF_FUSED_DEVICE explicit operator bool() const { return exists; }
    int64_t index;
    bool exists;
  };
  // The work of one block: one part of the sums of the tile that starts at this row and column.
  struct Place {
    ProductPlan::Matrix matrix;
    int64_t row, column, part;
  };

  TF_FUSED_DEVICE static int WarpRow() { return Warp() % (kRows / kWarpRows) * kWarpRows; }
  TF_FUSED_DEVICE static int WarpColumn() { return Warp() / (kRows / kWarpRows) * kWarpColumns; }

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const Place place = PlaceOf(block);
    if (!place.matrix.exists) return;
    Sums sums;
    TF_FUSED_UNROLL_BY(1)
    for (int term = 0; term < plan.term_count; ++term) Accumulate(sums, term, place, shared);
    // The sums go through shared memory, so that they are written in whole vectors.
    const bool is_part = partial_sums && !plan.IsWholeGroup(place.matrix);
    const Tile<float> tile = shared.c.With(is_part ? Grain{} : grains.c);
    Unload(sums, is_part ? nullptr : static_cast<const T*>(plan.bias), place, tile);
    is_part ? StorePart(tile, place, shared) : StoreResult(tile, place, shared);
  }

  TF_FUSED_DEVICE Place PlaceOf(int64_t block) const {
    const int64_t across = CeilDiv(plan.columns(), kColumns), down = CeilDiv(plan.rows(), kRows);
    const int64_t copy = block / across / down, matrix = copy % plan.matrices();
    return {plan.ragged == Ragged::kNone ? plan.Locate(matrix) : plan.LocatePiece(matrix),
            block / across % down * kRows, block % across * kColumns, copy / plan.matrices()};
  }

  TF_FUSED_DEVICE void Accumulate(Sums& sums, int t, const Place& place, Shared& shared) const {
    const ProductPlan::Term& term = plan.terms[t];
    const Range depth =
        Partition::Into(plan.DepthOf(place.matrix, term.depth), parts, kDepth)[place.part];
    const auto tabulate_depth = [&](int64_t step, int stage) {
      for (int i = ThreadIndex(); i < 2 * kDepth; i += kThreads) {
        const Operand operand = i < kDepth ? kA : kB;
        const int64_t k = depth.begin + step * kDepth + i % kDepth;
        shared.depths[stage][operand][i % kDepth] =
            k < depth.end ? plan.DepthOffset(place.matrix, term.depth, operand, k) : kOutside;
      }
    };
    TabulateSides(term, kA, kB, place, shared);
    tabulate_depth(0, 0);
    tabulate_depth(1, 1);
    SyncBlock();

    const Grain a = grains.a[t], b = grains.b[t];
    Pipeline(
        0, [&](int64_t step) { return Step{step, step * kDepth < depth.size()}; },
        [&](Step, int stage) {
          Tabled<T>{Origin(term.a, place, kA), shared.rows, shared.depths[stage][kA], a}
              .template Load<kRows, kDepth, kThreads>(shared.stages[stage].a.With(a));
          Tabled<T>{Origin(term.b, place, kB), shared.columns, shared.depths[stage][kB], b}
              .template Load<kColumns, kDepth, kThreads>(shared.stages[stage].b.With(b));
        },
        [&](Step step, int stage) {
          // Refill this stage's table for the step after next. Barriers separate this write from
          // the table's last read and from its next.
          tabulate_depth(step.index + 2, stage);
          MultiplyAdd<kDepth>(sums, shared.stages[stage].a.With(a).From(WarpRow(), 0),
                              shared.stages[stage].b.With(b).From(WarpColumn(), 0));
        });
  }

  // Moves the sums from registers to `tile`, and adds `bias` unless that is null.
  TF_FUSED_DEVICE void Unload(const Sums& sums, const T* bias, const Place& place,
                              Tile<float> tile) const {
    if (bias) bias += plan.BiasOffset(place.matrix) + place.column;
    const int64_t width = plan.columns() - place.column;
    sums.ForEach([&](int i, int j) {
      const int column = WarpColumn() + sums.Column(j);
      const bool biased = bias && column < width;
      *tile.At(WarpRow() + sums.Row(i), column) =
          sums.own[i][j] + (biased ? Widen(bias[column]) : 0);
    });
  }

  TF_FUSED_DEVICE void StoreResult(Tile<float> tile, const Place& place, Shared& shared) const {
    TabulateSides(plan.terms[0], kC, kC, place, shared);
    SyncBlock();

    const Tabled<T> c = {Origin(plan.c, place, kC), shared.rows, shared.columns, grains.c};
    c.template ForEach<kRows, kColumns, kThreads>(
        [&](int i, int j, int64_t line, const int64_t* along) {
          Vector<T> extra = {};
          if (plan.addend) {
            extra = Tabled<T>{Origin(plan.addend, place, kC), c.first, c.second, c.grain}.Gather(
                line, along);
          }
          const auto values = Packed<float, kVectorSize<T>>::LoadAligned(tile.At(i, j));
          c.Scatter(line, along, Vector<T>::Of([&](int k) { return values[k] + extra[k]; }));
        });
  }

  TF_FUSED_DEVICE void StorePart(Tile<float> tile, const Place& place, Shared& shared) const {
    Tabulate(shared.rows, place.row, plan.RowsOf(place.matrix),
             [&](int64_t row) { return plan.PartialOffset(place.matrix, place.part, row); });
    SyncBlock();
    ForEachVector<float, kRows, kColumns, kThreads>([&](int i, int j) {
      const int64_t column = place.column + j;
      if (shared.rows[i] == kOutside || column >= plan.columns()) return;
      Vector<float>::LoadAligned(tile.At(i, j))
          .Store(partial_sums + shared.rows[i] + column, plan.columns() - column);
    });
  }

  // Fills the tables with the offsets of the tile's rows in `of_rows`, and of its columns in
  // `of_columns`.
  TF_FUSED_DEVICE void TabulateSides(const ProductPlan::Term& term, Operand of_rows,
                                     Operand of_columns, const Place& place, Shared& shared) const {
    Tabulate(shared.rows, place.row, plan.RowsOf(place.matrix),
             [&](int64_t row) { return plan.RowOffset(place.matrix, term.rows, of_rows, row); });
    Tabulate(shared.columns, place.column, plan.columns(),
             [&](int64_t column) { return plan.Offset(term.columns, of_columns, column); });
  }

  template <int kCount, class Offset>
  TF_FUSED_DEVICE static void Tabulate(int64_t (&table)[kCount], int64_t first, int64_t end,
                                       const Offset& offset) {
    for (int i = ThreadIndex(); i < kCount; i += kThreads) {
      table[i] = first + i < end ? offset(first + i) : kOutside;
    }
  }

  TF_FUSED_DEVICE static T* Origin(const void* data, const Place& place, Operand operand) {
    return static_cast<T*>(const_cast<void*>(data)) + place.matrix.origin[operand];
  }

  ProductPlan plan;
  Grains grains;
  int64_t parts;
  float* partial_sums;
};

Grains GrainsOf(const ProductPlan& plan, int vector) {
  const bool depth_repeats = plan.sparse == Sparse::kA || plan.ragged == Ragged::kDepth;
  Grains grains = {};
  for (int i = 0; i < plan.term_count; ++i) {
    const ProductPlan::Term& term = plan.terms[i];
    grains.a[i] = GrainOf(plan, kA, term.rows, term.depth, vector, depth_repeats);
    grains.b[i] = GrainOf(plan, kB, term.columns, term.depth, vector, depth_repeats);
  }
  grains.c = GrainOf(plan, kC, plan.terms[0].rows, plan.terms[0].columns, vector);
  return grains;
}

template <class T, int kRows, int kColumns>
void LaunchTilesOf(const ProductPlan& plan, int64_t parts, float* sums, Context& context) {
  const int64_t tiles =
      plan.matrices() * CeilDiv(plan.rows(), kRows) * CeilDiv(plan.columns(), kColumns);
  Launch(TiledProduct<T, kRows, kColumns>{plan, GrainsOf(plan, kVectorSize<T>), parts, sums},
         tiles * parts, context);
}

}  // namespace

void LaunchTiles(const ProductPlan& plan, int64_t parts, float* partial_sums, DType dtype,
                 Context& context) {
  WithStorageType(dtype, [&](auto element) {
    using T = decltype(element);
    const bool tall = TileSide(plan.rows()) == 128, wide = TileSide(plan.columns()) == 128;
    if (tall && wide) return LaunchTilesOf<T, 128, 128>(plan, parts, partial_sums, context);
    if (tall) return LaunchTilesOf<T, 128, 32>(plan, parts, partial_sums, context);
    if (wide) return LaunchTilesOf<T, 32, 128>(plan, parts, partial_sums, context);
    LaunchTilesOf<T, 32, 32>(plan, parts, partial_sums, context);
  });
}

}  // namespace tf_fused::cuda
