// Packing, which copies a block of a tensor into the layout that the microkernel reads. It also
// transposes the block, and widens half types, where that is needed.
#pragma once

#include "cc/core/cpu/caches.h"
#include "cc/core/cpu/matmul/microkernel.h"
#include "cc/core/cpu/matmul/positions.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// How many bytes a packed block of b may take: half of a small L2 cache, and a third of a large
// one. The rest is for a, the result and a second thread on the same core.
inline int64_t BytesForPackedB() {
  const int64_t level2 = MachineCaches().level2;
  return Clamp(256 << 10, level2 / 3, level2 / 2);
}

// The direction in which a Block is read with vectors. It is fastest if memory is contiguous that
// way.
enum class Along { kLines, kDepth };

// Returns the direction in which `operand` has the longer contiguous runs.
inline Along ChooseDirection(const Axes& lines, const Axes& depth, Operand operand) {
  const auto run = [operand](const Axes& axes) {
    return axes.InnerStride(operand) == 1 ? axes.back().size : 0;
  };
  if (run(lines) != run(depth)) return run(lines) > run(depth) ? Along::kLines : Along::kDepth;
  return operand == kA ? Along::kDepth : Along::kLines;
}

// A block of an operand, before packing. A line is a row of the left operand or a column of the
// right one. Element (line, k) is at data[lines.offset(line) + depth.offset(k)].
struct Block {
  const void* data;
  DType dtype;
  Positions lines;
  Positions depth;
  Along along;
  // Whether the block's runs are short and the caller has prefetched them. Packing then minimises
  // its instructions, instead of its waits for memory.
  bool fetched = false;
};

// Packs a left operand. Line i becomes row i, padded with zeros to whole vectors.
template <class Math>
void PackRows(const Block& block, Matrix<typename Math::Word> to);

// Packs a right operand. Line i becomes column i, and the columns are padded with zeros to whole
// vectors.
template <class Math>
void PackPanels(const Block& block, Panels<typename Math::Word> to);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
