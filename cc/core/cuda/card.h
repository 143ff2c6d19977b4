// Errors that the current GPU causes, with advice on what the user can do about them.
#pragma once

#include "cc/core/base/status.h"

namespace tf_fused::cuda {

// The advice at the end of every message about a call that a GPU cannot run.
inline constexpr char kWayOut[] =
    ". Trace or save the model inside tf_fused.backend(\"reference\"), or hide the GPU with "
    "CUDA_VISIBLE_DEVICES=-1";

// Fails if the card or its driver is too old for the kernels.
Status CheckCard();
// The error for a kernel that could not be launched. It names the card and the cause.
Status LaunchFailure(const char* cause);

}  // namespace tf_fused::cuda
