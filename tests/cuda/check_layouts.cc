// Compares the emulator's fragment layouts with CuTe's, and prints how many elements agree.
#include <cstdio>
#include <cute/tensor.hpp>

#include "tests/cuda/emulator/layouts.h"

namespace tf_fused::emulator {
namespace {

int agreed = 0, differed = 0;

// CuTe maps (lane, element) to a column-major position.
template <class Layout>
void CompareOperand(Position (*own)(int, int), int rows) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < cute::size<1>(Layout()); ++element) {
      const Position at = own(lane, element);
      ++(Layout()(lane, element) == at.row + at.column * rows ? agreed : differed);
    }
  }
}

template <class Instruction>
void CompareProduct() {
  using Traits = cute::MMA_Traits<Instruction>;
  CompareOperand<typename Traits::ALayout>(InA, 16);
  CompareOperand<typename Traits::BLayout>(InB, 8);
  CompareOperand<typename Traits::CLayout>(InC, 16);
}

// CuTe numbers the bits that move, and says where each is before and after.
template <class Instruction>
void CompareLoad(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < 8; ++element) {
      const Position from = LoadedFrom(lane, element, transposed);
      const int before = typename Traits::SrcLayout()(from.row, 16 * from.column);
      ++(typename Traits::DstLayout()(lane, 16 * element) == before ? agreed : differed);
    }
  }
}

}  // namespace
}  // namespace tf_fused::emulator

int main() {
  using namespace tf_fused::emulator;
  CompareProduct<cute::SM80_16x8x16_F32F16F16F32_TN>();
  CompareProduct<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  CompareLoad<cute::SM75_U32x4_LDSM_N>(false);
  CompareLoad<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d agree, %d differ\n", agreed, differed);
}
