// Any call that validation accepts must be safe to plan and, if it is small, to run.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>

#include "cc/core/cpu/dispatch.h"
#include "cc/core/ops/registry.h"
#include "cc/fuzz/draw.h"
#include "cc/host/call_storage.h"

namespace tf_fused::fuzz {
namespace {

// Larger scratch is only planned for.
constexpr int64_t kMaxScratch = 1 << 24;

// Gives each task the next worker's scratch, without the time that threads would take.
class InTurns final : public cpu::ThreadPool {
  void Run(int64_t tasks, int workers, cpu::TaskFunction body) override {
    for (int64_t task = 0; task < tasks; ++task) body(task, static_cast<int>(task % workers));
  }
};

class Memory {
 public:
  // Exactly as long as asked for, so that ASan sees a step past the end.
  void* Take(int64_t bytes) {
    void* data = nullptr;
    if (posix_memalign(&data, cpu::kCacheLine, bytes)) std::abort();
    return blocks_.emplace_back(data, &std::free).get();
  }

 private:
  std::vector<std::unique_ptr<void, decltype(&std::free)>> blocks_;
};

// Says, when the fuzzer ends, how many calls each kernel completed. check_core.py reads that.
struct KernelRuns {
  ~KernelRuns() {
    for (const Op* op : kAllOps) std::printf("%s ran %d times\n", op->name, counts[op]);
  }
  std::map<const Op*, int> counts;
} kernel_runs;

host::Node DrawNode(Draw& draw) {
  host::Node node;
  node.op = kAllOps[draw.Below(std::size(kAllOps))];
  node.alias_count = draw.Below(3);
  for (const Input& input : node.op->inputs) {
    const int count = draw.Below(16) < 15 ? draw.Below(4) : draw.Below(40);
    node.input_counts.push_back(input.arity == Arity::kOne ? 1 : count);
  }
  for (const Attribute& attribute : node.op->attributes) {
    host::OwnedAttribute& value = node.attributes.emplace_back();
    if (attribute.kind == AttributeKind::kBool) {
      value.integer = draw.Below(2);
    } else if (attribute.kind == AttributeKind::kInteger) {
      value.integer = draw.Integer();
    } else if (attribute.kind == AttributeKind::kIntegers) {
      value.integers.resize(draw.Below(5));
      for (int64_t& integer : value.integers) integer = draw.Integer();
    } else {
      value.text = draw.Text();
    }
  }
  return node;
}

DType DrawType(TypeRule rule, DType shared, Draw& draw) {
  if (draw.Below(16) == 15)
    return static_cast<DType>(draw.Below(static_cast<int>(DType::kBool) + 1));
  if (rule == TypeRule::kIndex) return draw.Below(2) ? DType::kInt32 : DType::kInt64;
  if (rule == TypeRule::kBool) return DType::kBool;
  return rule == TypeRule::kAccumulator ? AccumulatorOf(shared) : shared;
}

// Floats are one byte repeated, which covers zeros, tiny and huge numbers, and NaN.
void Fill(const Tensor& tensor, Draw& draw) {
  const int64_t count = tensor.shape.elements();
  std::memset(tensor.data, draw.Below(256), count * SizeOf(tensor.dtype));
  for (int64_t i = 0; tensor.dtype > DType::kFloat64 && i < count; ++i) {
    if (tensor.dtype == DType::kBool) tensor.as<bool>()[i] = draw.Below(2) == 0;
    if (tensor.dtype == DType::kInt32)
      tensor.as<int32_t>()[i] = static_cast<int32_t>(draw.Integer());
    if (tensor.dtype == DType::kInt64) tensor.as<int64_t>()[i] = draw.Integer();
  }
}

void Attempt(Draw draw) {
  const host::Node node = DrawNode(draw);
  host::CallStorage storage(node);
  const DType shared = static_cast<DType>(draw.Below(4));
  const bool tracing = draw.Below(8) == 7;
  for (int i = 0; i < node.op->inputs.size(); ++i) {
    for (Tensor& tensor : storage.call.inputs[i]) {
      tensor = {DrawType(node.op->inputs[i].type, shared, draw), draw.NextShape(tracing)};
    }
  }
  if (!Infer(*node.op, storage.call).ok() || tracing) return;

  for (Tensor& tensor : storage.outputs)
    tensor.wanted = !node.op->is_gradient() || draw.Below(4) < 3;
  const auto instruction_sets = cpu::AvailableInstructionSets();
  const cpu::Kernel kernel =
      instruction_sets[draw.Below(instruction_sets.size())]->KernelFor(*node.op);
  const int workers = 1 + draw.Below(8);
  const int64_t scratch = cpu::ScratchBytes(kernel, storage.call, workers);
  if (scratch < 0) std::abort();
  if (scratch > kMaxScratch) return;

  Memory memory;
  for (Span<Tensor> tensors : {storage.inputs, storage.outputs}) {
    for (Tensor& tensor : tensors) {
      if (tensor.shape.elements() > kMaxElements) return;
      if (tensor.wanted) tensor.data = memory.Take(tensor.shape.elements() * SizeOf(tensor.dtype));
    }
  }
  for (const Tensor& tensor : storage.inputs) Fill(tensor, draw);
  InTurns pool;
  cpu::Context context(workers, pool, memory.Take(scratch));
  // A bad index or layout is refused only now.
  kernel_runs.counts[node.op] += kernel(storage.call, context).ok();
}

}  // namespace
}  // namespace tf_fused::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tf_fused::fuzz::Attempt({data, size});
  return 0;
}
