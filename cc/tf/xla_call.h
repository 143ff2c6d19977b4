// What the compiler tells a custom call's handler about it.
//
// The operands are the op's inputs. The results are the outputs that the kernel fills, and then
// its scratch, because XLA has no scratch allocator on the CPU.
#pragma once

#include <vector>

#include "cc/tf/signature.h"

namespace tf_fused::tf {

// One target serves every op. It has one attribute, which holds an encoded XlaCall.
inline constexpr char kXlaTarget[] = "tf_fused";
inline constexpr char kXlaAttribute[] = "call";

// This one serves, on the CPU, the calls in which XLA knows only a bound for some size. Its tensors
// are padded to their bounds. One more operand lists the inputs' true sizes, axis by axis, and in
// place of the scratch, the last result lists those of the other results. Both are int32.
inline constexpr char kXlaBoundedTarget[] = "tf_fused_bounded";
// Stands in that operand for a size that is known, which int32 may not hold.
inline constexpr int32_t kXlaStaticSize = INT32_MIN;

// XLA promises less, so the scratch is this much longer and the handler aligns it.
inline constexpr int64_t kXlaScratchAlignment = 256;

struct XlaCall {
  Node node;
  // The thread count that the scratch was sized for.
  int workers = 1;
};

std::vector<int64_t> Encode(const XlaCall& call);
Status Decode(Span<const int64_t> numbers, XlaCall& call);

// Marks as wanted the outputs that are results of the custom call.
void MarkResults(const Node& node, const Call& call);

}  // namespace tf_fused::tf
