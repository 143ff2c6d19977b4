// The matrix engine's epilogue on each route. No op reaches all of its parts on all of them.
#pragma once

namespace tf_fused::testing {

void CheckEpilogues();

}  // namespace tf_fused::testing
