// Everything that the kernels ask of a GPU, sm_80 or later. No other file holds PTX or names a CUDA
// built-in, so the same kernels run on the host when tests/cuda/emulator replaces this file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cc/core/cuda/half_types.h"

#define TF_FUSED_DEVICE __device__ __forceinline__
#define TF_FUSED_PRAGMA(text) _Pragma(#text)
#define TF_FUSED_UNROLL TF_FUSED_PRAGMA(unroll)
#define TF_FUSED_UNROLL_BY(count) TF_FUSED_PRAGMA(unroll(count))

namespace tf_fused::cuda {

inline constexpr int64_t kMaxGridBlocks = (int64_t{1} << 31) - 1;

// This thread's index in its block. The read is volatile, or the compiler would keep every address
// that is computed from it in a register.
TF_FUSED_DEVICE int ThreadIndex() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(0 <= index && index < 1024);
  return index;
}
TF_FUSED_DEVICE void SyncBlock() { __syncthreads(); }
// A barrier for the block, which returns whether `condition` holds in any of its threads.
TF_FUSED_DEVICE bool SyncBlockAndAny(bool condition) { return __syncthreads_or(condition); }

// All lanes of a warp must call ShuffleBits together. The same goes for OrAcrossWarp and for the
// matrix operations below.
TF_FUSED_DEVICE uint32_t ShuffleBits(uint32_t bits, int lane) {
  return __shfl_sync(~0u, bits, lane);
}
TF_FUSED_DEVICE uint32_t OrAcrossWarp(uint32_t bits) { return __reduce_or_sync(~0u, bits); }

TF_FUSED_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 aligned bytes. Other threads see them after WaitForCopies and a barrier.
TF_FUSED_DEVICE void CopyAsync(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(SharedAddress(shared)), "l"(__cvta_generic_to_global(global))
               : "memory");
}
TF_FUSED_DEVICE void WaitForCopies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Loads four 8x8 matrices of 16-bit elements from shared memory. Lane l passes the address of row l
// % 8 of matrix l / 8. From row l / 4 of each matrix, it receives element 2 * (l % 4) and the one
// after it.
TF_FUSED_DEVICE void LoadMatrices(uint32_t (&pairs)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(SharedAddress(row))
               : "memory");
}
TF_FUSED_DEVICE void LoadMatricesTransposed(uint32_t (&pairs)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// c[16, 8] += a[16, 16] * b[16, 8] on the tensor cores.
#define TF_FUSED_DEFINE_MMA(Type, name)                                                     \
  TF_FUSED_DEVICE void MultiplyMatrices(Type, float& c0, float& c1, float& c2, float& c3,   \
                                        const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                     \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
                 : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));           \
  }
TF_FUSED_DEFINE_MMA(Float16, "f16")
TF_FUSED_DEFINE_MMA(BFloat16, "bf16")
#undef TF_FUSED_DEFINE_MMA

TF_FUSED_DEVICE uint32_t BitsOf(float x) { return __float_as_uint(x); }
TF_FUSED_DEVICE float FloatFromBits(uint32_t bits) { return __uint_as_float(bits); }

TF_FUSED_DEVICE float Widen(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Rounds two floats to the nearest values of a half type, and packs them into one word. PTX takes
// the upper half first.
TF_FUSED_DEVICE uint32_t RoundPair(Float16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
TF_FUSED_DEVICE uint32_t RoundPair(BFloat16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// 2^x, with an error of at most two roundings.
TF_FUSED_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// tanh(x), with a relative error of at most 2^-11.
TF_FUSED_DEVICE float CoarseTanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The entry point of every kernel. launch.cuh says what a Kernel must have.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    RunBlock(const __grid_constant__ Kernel kernel, int64_t first_block) {
  extern __shared__ __align__(128) char memory[];
  kernel.Run(first_block + blockIdx.x, *reinterpret_cast<typename Kernel::Shared*>(memory));
}

template <class Kernel>
cudaError_t LaunchGrid(Kernel kernel, int64_t first_block, int64_t blocks, int shared_bytes,
                       void* stream) {
  constexpr int kSharedBytes = sizeof(typename Kernel::Shared);
  // CUDA 12.0's template for cudaLaunchKernel accepts no function, so this calls the C form.
  const void* function = reinterpret_cast<const void*>(&RunBlock<Kernel>);
  if constexpr (kSharedBytes > 48 << 10) {
    // This is set on every launch, because the setting belongs to the current device.
    const cudaError_t error =
        cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
    if (error != cudaSuccess) return error;
  }
  void* arguments[] = {&kernel, &first_block};
  return cudaLaunchKernel(function, static_cast<unsigned>(blocks), Kernel::kThreads, arguments,
                          shared_bytes, static_cast<cudaStream_t>(stream));
}

}  // namespace tf_fused::cuda
