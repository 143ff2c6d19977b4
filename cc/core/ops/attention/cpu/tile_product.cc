// Compiles TileProduct once for each Math.
#include "cc/core/ops/attention/cpu/register_tiles.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {
namespace {

// The epilogue (see register_tiles.h) that applies the addends, if any, and stores the sums.
template <class T>
struct StoreSums {
  static constexpr bool kIsShort = true;

  Matrix<T> c;
  Into into;
  const Addends<T>* addends;

  template <int kRows, int kVectors>
  TF_FUSED_INLINE void operator()(Vec<T> (&sums)[kRows][kVectors], int64_t row,
                                  int64_t column) const {
    if (addends) addends->AddTo(sums, row, column);
    StoreTile(sums, c.From(row, column), into);
  }
};

}  // namespace

template <class Math>
void TileProduct<Math>::Run(Lookahead& lookahead) const {
  MultiplyInTiles(Factors<Math>{a, b, rows, columns, words},
                  StoreSums<typename Math::Sum>{c, into, addends}, lookahead);
}

#define TF_FUSED_INSTANTIATE(Math) template struct TileProduct<Math>;
TF_FUSED_FOR_EACH_MATH(TF_FUSED_INSTANTIATE)
#if !defined(TF_FUSED_AMX)
#define TF_FUSED_INSTANTIATE_DOUBLED(Math) TF_FUSED_INSTANTIATE(TwoWordsAtOnce<Math>)
TF_FUSED_FOR_EACH_MATH(TF_FUSED_INSTANTIATE_DOUBLED)
#endif

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
