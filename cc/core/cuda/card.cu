// Checks the current GPU, and words the errors that name it.
#include "cc/core/cuda/card.h"

#include "cc/core/cuda/hardware.cuh"

namespace tf_fused::cuda {
namespace {

constexpr int kOldestMajor = 8;

// The current GPU's properties. Asking takes a millisecond, so only error messages do it.
cudaDeviceProp Properties() {
  cudaDeviceProp properties = {"this GPU"};
  int device;
  if (cudaGetDevice(&device) == cudaSuccess) cudaGetDeviceProperties(&properties, device);
  return properties;
}

}  // namespace

Status CheckCard() {
  int device, major;
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess) {
    error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  }
  if (error != cudaSuccess) return LaunchFailure(cudaGetErrorString(error));
  if (major >= kOldestMajor) return {};
  const cudaDeviceProp card = Properties();
  return Status::Invalid(card.name, " has compute capability ", card.major, ".", card.minor,
                         ", but tf_fused's GPU kernels need ", kOldestMajor, ".0", kWayOut);
}

Status LaunchFailure(const char* cause) {
  return Status::Invalid("tf_fused's kernel failed to launch on ", Properties().name, ": ", cause,
                         kWayOut);
}

}  // namespace tf_fused::cuda
