// The kernels that clear a RunningSum's copies and add them up.
#include "cc/core/cuda/indices/running_sum.cuh"

namespace tf_fused::cuda {
namespace {

void Clear(float* data, int64_t size, Context& context) {
  LaunchThreads(CeilDiv(size, kVectorSize<float>), context, [=] __device__(int64_t vector) {
    const int64_t at = vector * kVectorSize<float>;
    Vector<float>().Store(data + at, size - at);
  });
}

}  // namespace

RunningSum::RunningSum(const Tensor* tensor, int64_t copies, Context& context)
    : result(AnyArray::Of(tensor)),
      width(tensor ? tensor->shape.dim(-1) : 0),
      pitch(RoundUp(width, 2)),
      rows(width ? tensor->shape.elements() / width : 0),
      copies(copies),
      data(context.arena.Take<float>(size(), copies)) {
  Clear(data, size() * copies, context);
}

void RunningSum::Finish(float factor, Context& context) const {
  LaunchThreads(size() / 2, context, [sum = *this, factor] __device__(int64_t pair) {
    float low = 0, high = 0;
    for (int64_t copy = 0; copy < sum.copies; ++copy) {
      const auto terms = Pair<float>::LoadAligned(sum.data + copy * sum.size() + 2 * pair);
      low += terms[0];
      high += terms[1];
    }
    // An odd width has one element of padding in each row. Only then is the division needed.
    const int64_t padding = sum.pitch > sum.width ? 2 * pair / sum.pitch : 0;
    const int64_t at = 2 * pair - padding;
    sum.result.Store(at, low * factor);
    if (sum.pitch == sum.width || at + 1 < (padding + 1) * sum.width) {
      sum.result.Store(at + 1, high * factor);
    }
  });
}

}  // namespace tf_fused::cuda
