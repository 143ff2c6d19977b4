// What the forward pass's two layouts of a tile, KeyLanes and QueryLanes, have in common. For each
// band, forward.cc calls these methods of the layout:
//
//   SelectRows(has_new_terms)        First. The flag is ForwardSchedule::StartsRun.
//   Reset()                          Before the first block.
//   SelectKeys(keys, finite_factor)  For each block. If the factor is not 0, the values are
//                                    replaced by that factor times their finite part.
//   AttendTo(tile, work)             For each tile.
//   Finish()                         After the last block.
//   Write(factor, output, dtype)     Sets output = factor * sums / total, and returns whether the
//                                    sums were finite.
//   Settle()                         Only if they were not. It moves the sums into the softmax's
//                                    state, with a line for each row.
#pragma once

#include "cc/core/ops/attention/cpu/dropped_weights.h"
#include "cc/core/ops/attention/cpu/exact_rows.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// The parts that both layouts work with.
template <class T, Precision kPrecision>
struct ForwardParts {
  const Rows& rows;
  const VisibleKeys<T>& visible;
  ExactRows<T>& exact;
  LogitTerms<T>& terms;
  const DroppedWeights<T>& dropout;
  const RunningSoftmax<T, kPrecision>& softmax;
  Lookahead& lookahead;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
