// The kernels that add up the parts of a SplitSum, and that fill a tensor with zeros.
#include "cc/core/cuda/split_sum.cuh"

#include "cc/core/cuda/warp.cuh"

namespace tf_fused::cuda {
namespace {

// The kernel that adds up the parts. Each lane takes one element, and each warp every eighth part.
struct AddParts {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kMinBlocks = 4;
  struct Shared {
    float totals[kWarps][kWarpSize];
  };

  TF_FUSED_DEVICE void Run(int64_t block, Shared& shared) const {
    const int64_t i = block * kWarpSize + Lane();
    float total = 0;
    for (int64_t part = Warp(); part < sum.parts && i < sum.size; part += kWarps) {
      total += sum.copies[part * sum.size + i];
    }
    shared.totals[Warp()][Lane()] = total;
    SyncBlock();
    if (Warp() > 0 || i >= sum.size) return;
    for (int warp = 1; warp < kWarps; ++warp) total += shared.totals[warp][Lane()];
    sum.result.Store(i, total);
  }

  SplitSum sum;
};

}  // namespace

SplitSum::SplitSum(const Tensor* tensor, int64_t parts, Context& context)
    : result(AnyArray::Of(tensor)),
      size(tensor ? tensor->shape.elements() : 0),
      parts(parts),
      copies(context.arena.Take<float>(size, parts == 1 ? 0 : parts)) {}

void SplitSum::Finish(Context& context) const {
  if (parts != 1) Launch(AddParts{*this}, CeilDiv(size, kWarpSize), context);
}

void FillWithZeros(const Tensor& tensor, Context& context) {
  // Zero is all zero bits in every type, so any tensor is cleared in units of 16 bits.
  using Unit = Float16;
  Unit* data = tensor.as<Unit>();
  const int64_t size = tensor.shape.elements() * SizeOf(tensor.dtype) / sizeof(Unit);
  LaunchThreads(CeilDiv(size, kVectorSize<Unit>), context, [=] __device__(int64_t vector) {
    const int64_t at = vector * kVectorSize<Unit>;
    Vector<Unit>().Store(data + at, size - at);
  });
}

}  // namespace tf_fused::cuda
