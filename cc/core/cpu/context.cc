// Runs tasks in a fixed floating-point mode, and fills tensors with zeros.
#include "cc/core/cpu/context.h"

#include <cstring>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tf_fused::cpu {
namespace {

// KernelMode changes a mode to round to nearest and flush denormals, as TensorFlow's own threads
// do.
#if defined(__x86_64__)
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
uint64_t KernelMode(uint64_t mode) { return (mode & ~0x6000u) | 0x8040u; }
#elif defined(__aarch64__)
uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
uint64_t KernelMode(uint64_t mode) { return (mode & ~uint64_t{3 << 22}) | 1 << 24; }
#else
#error "tf_fused supports x86-64 and aarch64"
#endif

}  // namespace

void TaskFunction::operator()(int64_t task, int worker) const {
  const uint64_t mode = FloatMode();
  const bool differs = KernelMode(mode) != mode;
  if (differs) SetFloatMode(KernelMode(mode));
  wrapper_ ? wrapper_(call_, body_, task, worker) : call_(body_, task, worker);
  if (differs) SetFloatMode(mode);
}

void FillWithZeros(const Tensor& tensor, Context& context) {
  const Partition pieces = {tensor.shape.elements(), kElementsPerTask};
  const int size = SizeOf(tensor.dtype);
  context.ParallelFor(
      pieces.count(), WorkersToWrite(context, pieces.total, tensor.dtype), [&](int64_t task) {
        std::memset(tensor.as<char>() + pieces[task].begin * size, 0, pieces[task].size() * size);
      });
}

}  // namespace tf_fused::cpu
