// Valid calls of every op, at sizes drawn from around the kernels' tile edges.
#pragma once

#include "cc/tests/harness.h"

namespace tf_fused::testing {

// One or more of each op family. Every run of the program draws the same sequence.
std::vector<Example> DrawExamples();

}  // namespace tf_fused::testing
