// NVIDIA's management library. XLA insists on it, but does without the answers that are missing.
#include <cstdio>

#include "tests/cuda/driver/nvidia.h"

nvmlReturn_t nvmlInit() { return NVML_SUCCESS; }
const char* nvmlErrorString(nvmlReturn_t) { return "the stand-in driver lacks this call"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned size) {
  std::snprintf(version, size, "555.42.6");
  return NVML_SUCCESS;
}
