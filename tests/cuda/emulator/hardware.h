// Stands in for cc/core/cuda/hardware.cuh, so that the kernels compile for the host unchanged.
#pragma once

#include <cmath>
#include <cstdint>

#include "cc/core/cuda/half_types.h"
#include "tests/cuda/emulator/cuda_runtime.h"
#include "tests/cuda/emulator/scheduler.h"

#define __device__
#define TF_FUSED_DEVICE inline
#define TF_FUSED_UNROLL
#define TF_FUSED_UNROLL_BY(count)

namespace tf_fused::cuda {

// Far below a GPU's limit, so that small tests take several launches.
inline constexpr int64_t kMaxGridBlocks = 100;

inline int ThreadIndex() { return emulator::current_thread; }
inline void SyncBlock() { emulator::Barrier(); }
bool SyncBlockAndAny(bool condition);

uint32_t ShuffleBits(uint32_t bits, int lane);
uint32_t OrAcrossWarp(uint32_t bits);

// Poisons its target at once, and copies only when the thread waits: both as bad as a GPU may be.
void CopyAsync(void* shared, const void* global);
void WaitForCopies();

void LoadMatrices(uint32_t (&pairs)[4], const void* row);
void LoadMatricesTransposed(uint32_t (&pairs)[4], const void* row);
void MultiplyMatrices(Float16, float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4],
                      uint32_t b0, uint32_t b1);
void MultiplyMatrices(BFloat16, float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4],
                      uint32_t b0, uint32_t b1);

inline uint32_t BitsOf(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float FloatFromBits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

float Widen(Float16 x);
uint32_t RoundPair(Float16, float low, float high);
uint32_t RoundPair(BFloat16, float low, float high);

// These two drop low bits, as the approximate instructions may.
float Exp2(float x);
float CoarseTanh(float x);

// Shared memory starts out as NaN in every block. Blocks, warps and lanes run in reverse if the
// environment has TF_FUSED_EMULATOR_ORDER=reverse.
cudaError_t RunGrid(int64_t blocks, int threads, size_t shared_bytes, void* stream,
                    const std::function<void(int64_t block, void* shared)>& body);

template <class Kernel>
cudaError_t LaunchGrid(const Kernel& kernel, int64_t first_block, int64_t blocks, int shared_bytes,
                       void* stream) {
  using Shared = typename Kernel::Shared;
  return RunGrid(blocks, Kernel::kThreads, shared_bytes, stream, [&](int64_t block, void* shared) {
    kernel.Run(first_block + block, *static_cast<Shared*>(shared));
  });
}

}  // namespace tf_fused::cuda
