// The forward pass has two layouts of a tile, KeyLanes and QueryLanes. For each band it calls:
//
//   SelectRows(has_new_terms)        the flag is ForwardSchedule::StartsRun
//   Reset()                          before the first block
//   SelectKeys(keys, finite_factor)  for each block. With a factor, the values count as that times
//                                    their finite part.
//   AttendTo(tile, work)             for each tile
//   Finish()                         after the last block
//   Write(factor, output, dtype)     output = factor * sums / total. Returns whether the sums were
//                                    finite.
//   Settle()                         if not: leaves the sums in the softmax's state, row by row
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
