// The list of routes. A route is a piece of a CPU kernel that only some shapes or values reach.
// Kernels report the routes that they take, so that a test can tell what it has run. Each route
// needs a row in tests/ops/test_routes.py.
#pragma once

#include <atomic>
#include <cstdint>

#define TF_FUSED_FOR_EACH_ROUTE(X)                                          \
  X(Packed, "packed")                                                       \
  X(PackedSplitSum, "packed: split sum")                                    \
  X(PackedKeptSums, "packed: several blocks of depth")                      \
  X(PackedLeftInPlace, "packed: a in place")                                \
  X(PackedRightInPlace, "packed: b in place")                               \
  X(PackedFromRegisters, "packed: from registers")                          \
  X(BatchLanes, "batch lanes")                                              \
  X(BatchLanesFromRegisters, "batch lanes: from registers")                 \
  X(DotTiles, "dot tiles")                                                  \
  X(Streaming, "streaming")                                                 \
  X(Dots, "dots")                                                           \
  X(TransposedDots, "dots: transposed")                                     \
  X(RowUpdates, "row updates")                                              \
  X(RowProducts, "row updates: no sum")                                     \
  X(TransposedRowProducts, "row updates: transposed")                       \
  X(ScaledRowSums, "row updates: scaled rows")                              \
  X(RowProductSums, "row updates: products of rows")                        \
  X(UnpackedSplitSum, "dots and row updates: split sum")                    \
  X(BlocksIntoDense, "block einsum: dense result")                          \
  X(BlocksIntoTransposed, "block einsum: transposed result")                \
  X(BlocksWidenedOnce, "block einsum: blocks widened once")                 \
  X(BlocksWidenedOnUse, "block einsum: blocks widened on use")              \
  X(BlocksIntoPacked, "block einsum: packed result")                        \
  X(RepeatedRows, "scatter: repeated rows")                                 \
  X(DirectTanh, "additive scores: direct")                                  \
  X(FactoredTanh, "additive scores: factored")                              \
  X(Decoding, "attention: decoding")                                        \
  X(SplitKeys, "attention: split keys")                                     \
  X(PartialTiles, "attention: partial tiles")                               \
  X(MaskBits, "attention: a mask with holes")                               \
  X(Segments, "attention: segments")                                        \
  X(ScatteredIds, "attention: an id in several runs")                       \
  X(SoftCap, "attention: soft cap")                                         \
  X(RelativeBias, "attention: relative bias")                               \
  X(FaintKeys, "attention: faint keys")                                     \
  X(ExactRows, "attention: rows that weigh hidden or faint keys")           \
  X(HiddenProducts, "attention: products in such rows")                     \
  X(RowGradients, "attention backward: sinks, and biases of whole rows")    \
  X(BiasInPlace, "attention: a bias read in place")                         \
  X(BiasCopied, "attention: a bias copied first")                           \
  X(DoubledFeatures, "attention: doubled features")                         \
  X(CarefulValues, "attention: values that are not finite")                 \
  X(CarefulRows, "attention backward: rows that are not finite")            \
  X(KeptWeights, "attention backward: means from kept weights")             \
  X(RecomputedWeights, "attention backward: means from recomputed weights") \
  X(MeansFromOutput, "attention backward: means from the output")           \
  X(SumsAcrossBands, "attention backward: several bands")                   \
  X(StepsSideBySide, "attention backward: steps side by side")              \
  X(QueryCopies, "attention backward: split keys")                          \
  X(BiasCopies, "attention backward: copies of a bias")                     \
  X(KeyBiasSums, "attention backward: a bias of the keys")                  \
  X(QueryLanes, "attention: queries along the lanes")                       \
  X(PartialWords, "attention: partial tiles in that layout")                \
  X(TransposedTerms, "attention: transposed biases")                        \
  X(ScaledUnitGradients, "cross entropy backward: scales")                  \
  X(RemadeLogits, "cross entropy backward: logits made again")              \
  X(ExpertsPacked, "experts: packed")                                       \
  X(ExpertsKeptSums, "experts: several blocks of depth")                    \
  X(ExpertsStreamed, "experts: streamed")                                   \
  X(ExpertsSharedRows, "experts backward: a row that several read")

namespace tf_fused::cpu {

#define TF_FUSED_ENUMERATE_ROUTE(name, text) k##name,
enum class Route { TF_FUSED_FOR_EACH_ROUTE(TF_FUSED_ENUMERATE_ROUTE) };
#undef TF_FUSED_ENUMERATE_ROUTE

const char* NameOf(Route route);

// A bit for each route that has run in this library since tests last asked.
extern std::atomic<uint64_t> routes_taken;

// Records that `route` has run. After the first time it only reads, so that threads do not fight
// over the cache line.
[[gnu::always_inline]] inline void Report(Route route) {
  const uint64_t bit = uint64_t{1} << static_cast<int>(route);
  if (!(routes_taken.load(std::memory_order_relaxed) & bit)) routes_taken.fetch_or(bit);
}

}  // namespace tf_fused::cpu
