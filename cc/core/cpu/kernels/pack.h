// Copies a block of a tensor into the layout that the microkernel reads. All transposing, and the
// widening of half types, happens here.
#pragma once

#include "cc/core/cpu/kernels/microkernel.h"
#include "cc/core/cpu/kernels/positions.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// The direction in which a block is read with vectors: best the one that is adjacent in memory.
enum class Along { kLines, kDepth };

// Element (line, k) is at data[lines.offset(line) + depth.offset(k)]. A line is a row of the left
// operand or a column of the right one.
struct Block {
  const void* data;
  DType dtype;
  Positions lines;
  Positions depth;
  Along along;
};

// Line i goes to row i, padded with zeros to whole vectors.
template <class Math>
void PackRows(const Block& block, Matrix<typename Math::Word> to);

// Line i goes to column i. Columns are padded with zeros to whole vectors.
template <class Math>
void PackPanels(const Block& block, Panels<typename Math::Word> to);

}  // namespace tf_fused::cpu::TF_FUSED_ISA
