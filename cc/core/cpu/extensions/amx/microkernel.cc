// The matrix engine's microkernel on AMX. The AMX build compiles it instead of
// matmul/microkernel.cc.
#include "cc/core/cpu/extensions/amx/product.h"
#include "cc/core/cpu/matmul/epilogue.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

template <class Math>
void MultiplySegments(Left<typename Math::Word> a, Panels<typename Math::Word> b, Segments segments,
                      Matrix<typename Math::Sum> c, int64_t rows, int64_t columns, int64_t words,
                      Into into, Wanted* wanted, const Destination* to) {
  const auto finish = [c, into, to](auto& sums, int64_t row, int64_t column) TF_FUSED_LAMBDA {
    if (!to) return StoreTile(sums, c.From(row, column), into);
    if (into == Into::kAdd) AddToTile(sums, c.From(row, column));
    WriteTile<Math, kLanes<float>>(sums, *to, row, column);
  };
  const auto prefetch = [wanted](int64_t) TF_FUSED_LAMBDA {
    // This is about as many cache lines as one core can fetch from beyond L2 during a step.
    constexpr int kLinesPerStep = 8;
    if (!wanted) return;
    const uintptr_t* line = wanted->next;
    const uintptr_t* const end = line + Min(kLinesPerStep, wanted->end - line);
    for (; line < end; ++line) __builtin_prefetch(reinterpret_cast<const void*>(*line), 0, 2);
    wanted->next = end;
  };
  on_tiles::Multiply({a, b, segments, rows, columns, words}, finish, prefetch);
}

template void MultiplySegments<PairMath>(Left<uint32_t>, Panels<uint32_t>, Segments, Matrix<float>,
                                         int64_t, int64_t, int64_t, Into, Wanted*,
                                         const Destination*);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
