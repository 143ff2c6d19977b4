#include "cc/tests/epilogues.h"

#include <cmath>
#include <random>

#define TF_FUSED_ISA baseline
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/routes.h"
#include "cc/host/worker_pool.h"
#include "cc/tests/harness.h"

namespace tf_fused::testing {
namespace {

using cpu::Route;

std::vector<double> Random(int64_t count) {
  static std::minstd_rand random;
  std::vector<double> values(count);
  for (double& value : values) value = static_cast<double>(random() % 2001) / 1000 - 1;
  return values;
}

void MultiplyOnThreads(const Product& product) {
  cpu::Context counting(2);
  cpu::baseline::Multiply({product.loops}, DType::kFloat64, counting);
  struct alignas(Arena::kAlignment) Line {};
  std::vector<Line> scratch(counting.arena.peak() / sizeof(Line) + 1);
  host::WorkerPool pool = host::WorkerPool::OnNewThreads();
  cpu::Context context(2, pool, scratch.data());
  cpu::baseline::Multiply(product, DType::kFloat64, context);
}

void CheckOn(Route route, Contraction loops) {
  loops.Simplify();
  const std::vector<double> a = Random(loops.Reach(kA)), b = Random(loops.Reach(kB));
  const std::vector<double> bias = Random(loops.columns.extent()),
                            mask = Random(loops.rows.extent());
  const std::vector<double> gate = Random(loops.Reach(kC)), before = Random(loops.Reach(kC));
  std::vector<double> c = before;
  cpu::routes_taken = 0;
  MultiplyOnThreads({loops, a.data(), b.data(), c.data(), bias.data(), Activation::kSigmoid,
                     gate.data(), mask.data(), c.data()});
  const std::string name = cpu::NameOf(route);
  Check(cpu::routes_taken >> static_cast<int>(route) & 1, "a product missed the route " + name);

  const int64_t rows = loops.rows.extent(), columns = loops.columns.extent();
  for (int64_t i = 0; i < loops.batch.extent() * rows * columns; ++i) {
    const int64_t row = i / columns % rows, column = i % columns;
    const auto at = [&](tf_fused::Operand x, int64_t k) {
      return loops.batch.OffsetAt(x, i / columns / rows) + loops.rows.OffsetAt(x, row) +
             loops.columns.OffsetAt(x, column) + loops.depth.OffsetAt(x, k);
    };
    double sum = bias[column];
    for (int64_t k = 0; k < loops.depth.extent(); ++k) sum += a[at(kA, k)] * b[at(kB, k)];
    const double expected = gate[at(kC, 0)] * mask[row] / (1 + std::exp(-sum)) + before[at(kC, 0)];
    Check(std::abs(c[at(kC, 0)] - expected) < 1e-11, "the epilogue is wrong on the route " + name);
  }
}

// [batch, rows, depth] times [batch, depth, columns], or with `along_sum` [batch, columns, depth].
Contraction Matrices(int64_t batch, int64_t rows, int64_t columns, int64_t depth, bool along_sum) {
  return {{{batch, {rows * depth, depth * columns, rows * columns}}},
          {{rows, {depth, 0, columns}}},
          {{columns, {0, along_sum ? depth : 1, 1}}},
          {{depth, {1, along_sum ? 1 : columns, 0}}}};
}

}  // namespace

void CheckEpilogues() {
  // Columns in runs of five, so that some vectors' lanes are not adjacent.
  CheckOn(Route::kPacked,
          {{}, {{29, {9, 0, 5}}}, {{7, {0, 5, 145}}, {5, {0, 1, 1}}}, {{9, {1, 35, 0}}}});
  CheckOn(Route::kPackedFromRegisters, Matrices(2, 29, 69, 9, false));
  // The registers take up the sums of earlier chains, and of earlier blocks of depth.
  CheckOn(Route::kPackedFromRegisters, Matrices(1, 17, 34, 600, false));
  CheckOn(Route::kPackedFromRegisters, Matrices(1, 17, 34, 1100, false));
  for (int64_t depth : {5, 70, 300}) {
    CheckOn(Route::kBatchLanesFromRegisters, {{{9, {1, 1, 1}}},
                                              {{7, {9 * depth, 0, 9 * 13}}},
                                              {{13, {0, 9 * depth, 9}}},
                                              {{depth, {9, 9, 0}}}});
  }
  CheckOn(Route::kPackedSplitSum, Matrices(1, 17, 19, 2100, false));
  CheckOn(Route::kBatchLanes, Matrices(19, 5, 7, 3, false));
  CheckOn(Route::kDotTiles, Matrices(2, 70, 3, 65, false));
  CheckOn(Route::kDotTiles, Matrices(2, 3, 70, 65, true));
  CheckOn(Route::kStreaming, Matrices(2, 5, 259, 41, false));
  CheckOn(Route::kUnpackedSplitSum, Matrices(1, 5, 259, 250, false));
  CheckOn(Route::kDots, Matrices(2, 2, 7, 33, true));
  CheckOn(Route::kScaledRowSums, Matrices(2, 3, 21, 5, false));
  CheckOn(Route::kRowProducts, Matrices(2, 9, 21, 1, false));
  CheckOn(Route::kRowProducts, Matrices(2, 21, 1, 1, false));
  // Columns in two loops, as heads that come before the tokens are.
  CheckOn(Route::kScaledRowSums,
          {{}, {{2, {5, 0, 9}}}, {{3, {0, 9, 18}}, {9, {0, 1, 1}}}, {{5, {1, 27, 0}}}});
}

}  // namespace tf_fused::testing
