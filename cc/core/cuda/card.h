// Errors that are the current card's, and what the user can do about them.
#pragma once

#include "cc/core/base/status.h"

namespace tf_fused::cuda {

// Ends a message about a call that a GPU cannot run.
inline constexpr char kWayOut[] =
    ". Trace or save the model inside tf_fused.backend(\"reference\"), or hide the GPU with "
    "CUDA_VISIBLE_DEVICES=-1";

// Fails if the card or its driver is too old for the kernels.
Status CheckCard();
Status LaunchFailure(const char* cause);

}  // namespace tf_fused::cuda
