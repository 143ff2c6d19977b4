#include "cc/tests/harness.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <memory>
#include <random>

#include "cc/host/worker_pool.h"

namespace tf_fused::testing {
namespace {

// Ends at a page that cannot be touched, since sanitizers do not see masked vector accesses. It
// starts out as all ones, which is NaN in every float type.
class GuardedBuffer {
 public:
  explicit GuardedBuffer(int64_t bytes) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    size_ = RoundUp(bytes, page) + 2 * page;
    base_ = static_cast<char*>(mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    Check(base_ != MAP_FAILED, "out of memory");
    // QEMU refuses an empty range.
    Check(bytes == 0 || mprotect(base_ + page, size_ - 2 * page, PROT_READ | PROT_WRITE) == 0,
          "out of memory");
    data = base_ + size_ - page - bytes;
    std::memset(data, 0xFF, bytes);
  }
  GuardedBuffer(const GuardedBuffer&) = delete;
  ~GuardedBuffer() { munmap(base_, size_); }

  char* data;

 private:
  char* base_;
  int64_t size_;
};

// `value` is exact in every float type, and not subnormal.
void Write(const Tensor& tensor, int64_t i, double value) {
  const float narrow = static_cast<float>(value);
  uint32_t bits;
  std::memcpy(&bits, &narrow, sizeof bits);
  switch (tensor.dtype) {
    case DType::kFloat16:
      tensor.as<uint16_t>()[i] =
          value == 0 ? 0 : (bits >> 16 & 0x8000) | ((bits & 0x7FFFFFFF) - (112 << 23)) >> 13;
      break;
    case DType::kBFloat16:
      tensor.as<uint16_t>()[i] = bits >> 16;
      break;
    case DType::kFloat32:
      tensor.as<float>()[i] = narrow;
      break;
    default:
      tensor.as<double>()[i] = value;
  }
}

double Read(const Tensor& tensor, int64_t i) {
  if (tensor.dtype == DType::kInt64) return static_cast<double>(tensor.as<int64_t>()[i]);
  if (tensor.dtype == DType::kFloat64) return tensor.as<double>()[i];
  if (tensor.dtype == DType::kFloat32) return tensor.as<float>()[i];
  const int bits = tensor.as<uint16_t>()[i];
  const int mantissa_bits = tensor.dtype == DType::kFloat16 ? 10 : 7;
  const int top_exponent = 0x7FFF >> mantissa_bits;
  const int exponent = (bits & 0x7FFF) >> mantissa_bits;
  if (exponent == top_exponent) return NAN;
  const int mantissa = (bits & ((1 << mantissa_bits) - 1)) + ((exponent > 0) << mantissa_bits);
  return std::ldexp(bits >> 15 ? -mantissa : mantissa,
                    std::max(exponent, 1) - top_exponent / 2 - mantissa_bits);
}

class Session {
 public:
  Session(const Example& example, DType dtype, const cpu::InstructionSet& isa, int threads,
          const Observer& observe)
      : example_(example), dtype_(dtype), isa_(isa), threads_(threads), observe_(observe) {
    for (const Op* op : {example_.forward, example_.backward}) {
      for (const Input& input : op->inputs) {
        if (!named_[input.name].empty()) continue;
        // The signature cannot say that an optional input has the accumulation type.
        const TypeRule rule =
            std::string_view(input.name) == "ceiling" ? TypeRule::kAccumulator : input.type;
        for (const Operand& given : example_.inputs[input.name]) Add(input.name, rule, given);
      }
    }
  }

  std::string Refusal() {
    const host::Node node = NodeOf(*example_.forward);
    host::CallStorage storage(node);
    return std::string(Bind(*node.op, storage.call).message());
  }

  Results Evaluate() {
    Run(*example_.forward);
    // What the gradient ops take, beyond the forward op's inputs and outputs.
    const Output& first = example_.forward->outputs[0];
    Add("upstream", first.type, {named_[first.name][0].shape});
    for (const Output& output : example_.forward->outputs) {
      for (const Tensor& tensor : named_[output.name]) {
        Add(std::string("d") + output.name, TypeRule::kShared, {tensor.shape});
      }
    }
    for (const Tensor& source : named_["sources"]) {
      Add("source_shapes", TypeRule::kShared, {Shape{0}.Append(source.shape)});
    }
    Run(*example_.backward);
    return results_;
  }

 private:
  void Allocate(Tensor& tensor) {
    buffers_.push_back(
        std::make_unique<GuardedBuffer>(tensor.shape.elements() * SizeOf(tensor.dtype)));
    tensor.data = buffers_.back()->data;
  }

  void Add(const std::string& name, TypeRule rule, const Operand& operand) {
    Tensor tensor = {rule == TypeRule::kIndex         ? DType::kInt64
                     : rule == TypeRule::kBool        ? DType::kBool
                     : rule == TypeRule::kAccumulator ? AccumulatorOf(dtype_)
                                                      : dtype_,
                     operand.shape};
    Allocate(tensor);
    for (int64_t i = 0, count = tensor.shape.elements(); i < count; ++i) {
      const int64_t draw = random_();
      if (rule == TypeRule::kIndex) {
        tensor.as<int64_t>()[i] = draw % operand.limit;
      } else if (rule == TypeRule::kBool) {
        tensor.as<bool>()[i] = i % 4 != 3;
      } else {
        Write(tensor, i, (draw % 129 - 64) / 64.0);
      }
    }
    named_[name].push_back(tensor);
  }

  host::Node NodeOf(const Op& op) {
    host::Node node;
    node.op = &op;
    for (const Input& input : op.inputs) node.input_counts.push_back(named_[input.name].size());
    for (const Attribute& attribute : op.attributes) {
      node.attributes.push_back(example_.attributes[attribute.name]);
    }
    return node;
  }

  Status Bind(const Op& op, const Call& call) {
    for (int i = 0; i < op.inputs.size(); ++i) {
      const std::vector<Tensor>& tensors = named_[op.inputs[i].name];
      std::copy(tensors.begin(), tensors.end(), call.inputs[i].begin());
    }
    return Infer(op, call);
  }

  void Run(const Op& op) {
    const host::Node node = NodeOf(op);
    host::CallStorage storage(node);
    const Status inferred = Bind(op, storage.call);
    Check(inferred.ok(), inferred.message());
    if (observe_) observe_(node, storage.call);

    // Counted before the outputs exist, as a compiler would have to.
    const cpu::Kernel kernel = isa_.KernelFor(op);
    const GuardedBuffer scratch(cpu::ScratchBytes(kernel, storage.call, threads_));
    for (Tensor& tensor : storage.outputs) Allocate(tensor);
    host::WorkerPool pool = host::WorkerPool::OnNewThreads();
    cpu::Context context(threads_, pool, scratch.data);
    const Status ran = kernel(storage.call, context);
    Check(ran.ok(), ran.message());

    for (int i = 0; i < op.outputs.size(); ++i) {
      for (const Tensor& tensor : storage.call.outputs[i]) {
        named_[op.outputs[i].name].push_back(tensor);
        std::vector<double>& values = results_.emplace_back(tensor.shape.elements());
        for (size_t j = 0; j < values.size(); ++j) values[j] = Read(tensor, j);
      }
    }
  }

  Example example_;
  DType dtype_;
  const cpu::InstructionSet& isa_;
  int threads_;
  Observer observe_;
  std::minstd_rand random_;
  std::map<std::string, std::vector<Tensor>> named_;
  std::vector<std::unique_ptr<GuardedBuffer>> buffers_;
  Results results_;
};

}  // namespace

void Check(bool condition, std::string_view message) {
  if (condition) return;
  std::cerr << message << "\n";
  std::exit(1);
}

Results Evaluate(const Example& example, DType dtype, const cpu::InstructionSet& isa, int threads,
                 const Observer& observe) {
  return Session(example, dtype, isa, threads, observe).Evaluate();
}

std::string Refusal(const Example& example) {
  return Session(example, DType::kFloat32, *cpu::AvailableInstructionSets()[0], 1, {}).Refusal();
}

}  // namespace tf_fused::testing
