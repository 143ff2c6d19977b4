// Copies a block of a tensor into the layout that the microkernel reads. All transposing, and the
// widening of half types, happens here.
#pragma once

#include "cc/core/cpu/caches.h"
#include "cc/core/cpu/matmul/microkernel.h"
#include "cc/core/cpu/matmul/positions.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A third of a large L2, which a, the result and a sibling thread also use.
inline int64_t BytesForPackedB() {
  const int64_t level2 = MachineCaches().level2;
  return Clamp(256 << 10, level2 / 3, level2 / 2);
}

// The direction in which a block is read with vectors: best the one that is adjacent in memory.
enum class Along { kLines, kDepth };

// Vectors run along whichever of the two is adjacent in memory for longer.
inline Along ChooseDirection(const Axes& lines, const Axes& depth, Operand operand) {
  const auto run = [operand](const Axes& axes) {
    return axes.InnerStride(operand) == 1 ? axes.back().size : 0;
  };
  if (run(lines) != run(depth)) return run(lines) > run(depth) ? Along::kLines : Along::kDepth;
  return operand == kA ? Along::kDepth : Along::kLines;
}

// Element (line, k) is at data[lines.offset(line) + depth.offset(k)]. A line is a row of the left
// operand or a column of the right one.
struct Block {
  const void* data;
  DType dtype;
  Positions lines;
  Positions depth;
  Along along;
  // Whether its rows are short and the caller has had them fetched, so that only instructions
  // count.
  bool fetched = false;
};

// Line i goes to row i, padded with zeros to whole vectors.
template <class Math>
void PackRows(const Block& block, Matrix<typename Math::Word> to);

// Line i goes to column i. Columns are padded with zeros to whole vectors.
template <class Math>
void PackPanels(const Block& block, Panels<typename Math::Word> to);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
