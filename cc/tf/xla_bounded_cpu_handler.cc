// Runs a custom call with bounded sizes on the CPU: at its true sizes, on dense copies.
#include <cstdlib>
#include <memory>

#include "cc/host/huge_pages.h"
#include "cc/host/padding.h"
#include "cc/tf/xla_cpu_threads.h"

namespace tf_fused::tf {
namespace {

namespace ffi = xla::ffi;

// The memory of one call. XLA's cannot serve, since a smaller call may need more scratch.
class Heap {
 public:
  Status Take(int64_t bytes, void*& data) {
    constexpr int64_t kAlignment = kXlaScratchAlignment;
    data = bytes < kMaxSize / 2
               ? std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment)
               : nullptr;
    is_exhausted_ = !data;
    TF_FUSED_REQUIRE(data, "out of memory: cannot allocate ", bytes, " bytes");
    blocks_.emplace_back(data, std::free);
    host::AdviseHugePages(data, bytes);
    return {};
  }

  bool is_exhausted() const { return is_exhausted_; }

 private:
  bool is_exhausted_ = false;
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
};

Status ReadBounds(const ffi::AnyBuffer& buffer, Shape& bounds) {
  const auto sizes = buffer.dimensions();
  return host::ReadShape(sizes.size(), [&](int axis) { return sizes[axis]; }, bounds);
}

Status BindInputs(ffi::RemainingArgs operands, Span<Tensor> inputs, Heap& heap) {
  const ffi::AnyBuffer sizes = operands.get<ffi::AnyBuffer>(inputs.size()).value();
  size_t next = 0;
  for (int i = 0; i < inputs.size(); ++i) {
    const ffi::AnyBuffer buffer = operands.get<ffi::AnyBuffer>(i).value();
    Tensor& tensor = inputs[i];
    Shape bounds;
    TF_FUSED_TRY(ReadBounds(buffer, bounds));
    TF_FUSED_REQUIRE(next + bounds.rank() <= sizes.element_count(), kXlaMismatch);
    for (int64_t bound : bounds) {
      const int64_t size = static_cast<const int32_t*>(sizes.untyped_data())[next++];
      // XLA does not cut the size of a slice that reaches beyond its tensor.
      tensor.shape.push_back(size == kXlaStaticSize ? bound : Clamp(size, 0, bound));
    }
    tensor.dtype = ToCore(buffer.element_type());
    tensor.data = buffer.untyped_data();
    const host::PaddedRuns runs(tensor.dtype, tensor.shape, bounds);
    if (runs.is_contiguous()) continue;
    TF_FUSED_TRY(heap.Take(runs.dense_bytes(), tensor.data));
    runs.Compact(static_cast<const char*>(buffer.untyped_data()), tensor.as<char>());
  }
  return {};
}

// Each output starts out dense, at the start of its buffer. This also reports their sizes.
Status BindOutputs(ffi::RemainingRets results, const std::vector<Tensor*>& outputs,
                   std::vector<host::PaddedRuns>& paddings) {
  const ffi::AnyBuffer sizes = *results.get<ffi::AnyBuffer>(outputs.size()).value();
  size_t next = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ffi::AnyBuffer buffer = *results.get<ffi::AnyBuffer>(i).value();
    Tensor& tensor = *outputs[i];
    Shape bounds;
    TF_FUSED_TRY(ReadBounds(buffer, bounds));
    TF_FUSED_REQUIRE(
        bounds.rank() == tensor.shape.rank() && next + bounds.rank() <= sizes.element_count(),
        kXlaMismatch);
    for (int axis = 0; axis < bounds.rank(); ++axis) {
      TF_FUSED_REQUIRE(tensor.shape[axis] <= bounds[axis], "a result has shape ", tensor.shape,
                       ", but XLA has room for only ", bounds,
                       "; give the sizes that depend on values the same bound");
      // Only bounded sizes are read, and those fit.
      static_cast<int32_t*>(sizes.untyped_data())[next++] = Min(tensor.shape[axis], INT32_MAX);
    }
    tensor.data = buffer.untyped_data();
    paddings.emplace_back(tensor.dtype, tensor.shape, bounds);
  }
  return {};
}

Status Run(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
           ffi::Span<const int64_t> encoded, Heap& heap) {
  XlaCall compiled;
  TF_FUSED_TRY(Decode(encoded, compiled));
  host::CallStorage storage(compiled.node);
  MarkResults(compiled.node, storage.call);
  std::vector<Tensor*> outputs;
  for (Tensor& output : storage.outputs) {
    if (output.wanted) outputs.push_back(&output);
  }
  TF_FUSED_REQUIRE(static_cast<int>(operands.size()) == storage.inputs.size() + 1 &&
                       results.size() == outputs.size() + 1,
                   kXlaMismatch);
  std::vector<host::PaddedRuns> paddings;
  TF_FUSED_TRY(BindInputs(operands, storage.inputs, heap));
  TF_FUSED_TRY(Infer(*compiled.node.op, storage.call));
  TF_FUSED_TRY(BindOutputs(results, outputs, paddings));
  TF_FUSED_TRY(RunOnXlaThreads(threads, compiled, storage.call,
                               [&](int64_t bytes, void*& data) { return heap.Take(bytes, data); }));
  for (size_t i = 0; i < outputs.size(); ++i) paddings[i].SpreadInPlace(outputs[i]->as<char>());
  return {};
}

ffi::Error Handle(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Span<const int64_t> encoded) {
  Heap heap;
  const Status status = Run(threads, operands, results, encoded, heap);
  return heap.is_exhausted() ? ToXla(status, ffi::ErrorCode::kResourceExhausted) : ToXla(status);
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle, Binding<ffi::ThreadPool>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), kXlaBoundedTarget, "Host", kHandler);

}  // namespace
}  // namespace tf_fused::tf
