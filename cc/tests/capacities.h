// Every InlineVector of the core, filled to its last place and then asked for one more.
#pragma once

#include "cc/tests/harness.h"

namespace tf_fused::testing {

// Valid calls that fill one to the edge.
std::vector<Example> ExamplesAtCapacity();

// Ends the program unless what would not fit is refused.
void CheckCapacities();

}  // namespace tf_fused::testing
