// Launches kernels. A kernel is a struct that holds its arguments, and has these members:
//
//   static constexpr int kThreads;                    the threads of a block
//   static constexpr int kMinBlocks;                  how many blocks a multiprocessor must hold
//   struct Shared;                                    the shared memory of a block
//   void Run(int64_t block, Shared& shared) const;    what each thread does
#pragma once

#include "cc/core/base/tensor.h"
#include "cc/core/cuda/context.h"
#include "cc/core/cuda/hardware.cuh"

namespace tf_fused::cuda {

// The shared memory that every card since sm_80 can give a block.
inline constexpr int kMaxSharedBytes = 99 << 10;
// About how many blocks fill a large card. Sums are split according to this number and not to the
// card at hand, so that their order depends on shapes alone.
inline constexpr int64_t kEnoughBlocks = 512;

struct NoSharedMemory {};

// Launches `blocks` blocks of `kernel`. A kernel that leaves the end of its shared memory unused
// may ask for fewer `shared_bytes`.
template <class Kernel>
void Launch(const Kernel& kernel, int64_t blocks, Context& context,
            int shared_bytes = sizeof(typename Kernel::Shared)) {
  static_assert(sizeof(typename Kernel::Shared) <= kMaxSharedBytes);
  static_assert(sizeof(Kernel) + sizeof(int64_t) <= 4096, "the limit on a kernel's arguments");
  if (context.counts_only) return;
  for (int64_t first = 0; first < blocks && !context.launch_error; first += kMaxGridBlocks) {
    const cudaError_t error = LaunchGrid(kernel, first, Min(kMaxGridBlocks, blocks - first),
                                         shared_bytes, context.stream);
    if (error != cudaSuccess) context.launch_error = cudaGetErrorString(error);
  }
}

template <class Body>
struct EachThread {
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;
  using Shared = NoSharedMemory;

  TF_FUSED_DEVICE void Run(int64_t block, Shared&) const {
    const int64_t thread = block * kThreads + ThreadIndex();
    if (thread < count) body(thread);
  }

  Body body;
  int64_t count;
};

// Calls body(i) on the device, in one thread for each i below `count`. If the body exchanges values
// among lanes, `count` must be a whole number of warps.
template <class Body>
void LaunchThreads(int64_t count, Context& context, const Body& body) {
  Launch(EachThread<Body>{body, count}, CeilDiv(count, EachThread<Body>::kThreads), context);
}

// Calls visit(T()) for the storage type T of `dtype`.
template <class Visit>
void WithStorageType(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat16) return visit(Float16());
  if (dtype == DType::kBFloat16) return visit(BFloat16());
  visit(float());
}

}  // namespace tf_fused::cuda
