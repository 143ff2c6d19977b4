// tf_fused._core: the core without TensorFlow. It reports the instruction sets, checks calls, and
// runs any op on NumPy arrays, with the instruction set and thread count of the caller's choice.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "cc/core/cpu/dispatch.h"
#include "cc/core/cpu/matmul/route.h"
#include "cc/core/ops/attention/attention.h"
#include "cc/core/ops/einsum/planner.h"
#include "cc/host/worker_pool.h"
#include "cc/python/arguments.h"

namespace tf_fused::python {
namespace {

const cpu::InstructionSet& FindInstructionSet(const std::optional<std::string>& name) {
  const cpu::InstructionSet* active = nullptr;
  Check(cpu::ActiveInstructionSet(active));
  if (!name) return *active;
  for (const cpu::InstructionSet* candidate : cpu::AvailableInstructionSets()) {
    if (*name == candidate->name) return *candidate;
  }
  throw py::value_error("this machine has no instruction set '" + *name + "'");
}

void CheckCall(const std::string& name, const py::dict& named) {
  const Arguments arguments(name, named);
  host::CallStorage storage(arguments.node);
  InferCall(arguments, storage);
}

void CheckThreads(int threads) {
  if (threads < 1 || threads > 1024) throw py::value_error("threads must be from 1 to 1024");
}

int64_t ScratchBytes(const std::string& name, const py::dict& named, int threads) {
  CheckThreads(threads);
  const Arguments arguments(name, named);
  host::CallStorage storage(arguments.node);
  InferCall(arguments, storage);
  for (const Tensor& tensor : storage.inputs) RequireKnown(tensor.shape);
  const cpu::Kernel kernel = FindInstructionSet(std::nullopt).KernelFor(*arguments.node.op);
  return cpu::ScratchBytes(kernel, storage.call, threads);
}

py::tuple ParseEinsum(const std::string& text, const py::sequence& operand_shapes) {
  std::vector<Shape> shapes;
  for (const py::handle shape : operand_shapes) shapes.push_back(ReadShape(shape));
  Equation equation;
  Check(ParseEquation(text, {shapes.data(), static_cast<int>(shapes.size())}, equation));
  const auto as_list = [](const Labels& labels) {
    return std::vector<int>(labels.begin(), labels.end());
  };
  py::list operands;
  for (const Labels& labels : equation.operands) operands.append(as_list(labels));
  return py::make_tuple(operands, as_list(equation.output));
}

py::dict DescribePlan(const std::string& text, py::handle first, py::handle second) {
  const Shape shapes[] = {ReadShape(first), ReadShape(second)};
  for (const Shape& shape : shapes) RequireKnown(shape);
  EinsumPlan plan;
  Check(PlanEinsum(text, shapes, kResult, plan));
  const auto sizes = [](const Axes& axes) {
    std::vector<int64_t> list;
    for (const Axis& axis : axes) list.push_back(axis.size);
    return list;
  };
  using namespace py::literals;
  return py::dict("route"_a = cpu::NameOf(cpu::ChooseRoute(plan.loops)),
                  "batch"_a = sizes(plan.loops.batch), "rows"_a = sizes(plan.loops.rows),
                  "columns"_a = sizes(plan.loops.columns), "sum"_a = sizes(plan.loops.depth));
}

// Runs one task after another, and notes the seconds of each.
class TaskTimer final : public cpu::ThreadPool {
 public:
  void Run(int64_t tasks, int, cpu::TaskFunction body) override {
    std::vector<double>& seconds = loops.emplace_back();
    for (int64_t task = 0; task < tasks; ++task) {
      const auto start = std::chrono::steady_clock::now();
      body(task, 0);
      seconds.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }

  std::vector<std::vector<double>> loops;
};

// It starts on a cache line, as TensorFlow's tensors do.
py::array NewArray(const py::dtype& dtype, const Shape& shape) {
  const int64_t bytes = SaturatingMul(shape.elements(), dtype.itemsize());
  py::array_t<uint8_t> memory(SaturatingAdd(bytes, cpu::kCacheLine));
  uint8_t* start = memory.mutable_data();
  start += -reinterpret_cast<uintptr_t>(start) % cpu::kCacheLine;
  return py::array(dtype, std::vector<py::ssize_t>(shape.begin(), shape.end()), start, memory);
}

void Execute(cpu::Kernel kernel, const Call& call, int threads, cpu::ThreadPool& pool) {
  py::array scratch = NewArray(py::dtype("uint8"), {cpu::ScratchBytes(kernel, call, threads)});
  cpu::Context context(threads, pool, scratch.mutable_data());
  const py::gil_scoped_release release;
  Check(kernel(call, context));
}

py::list RunOn(cpu::ThreadPool& pool, const std::string& name, const py::dict& named,
               const std::optional<std::string>& isa, int threads) {
  CheckThreads(threads);
  const Arguments arguments(name, named);
  const Op& op = *arguments.node.op;
  host::CallStorage storage(arguments.node);
  const py::object require = py::module_::import("numpy").attr("require");
  std::vector<py::array> contiguous;
  for (int i = 0; i < storage.inputs.size(); ++i) {
    contiguous.push_back(require(arguments.items[i], py::none(), "CA"));
    Describe(contiguous.back(), storage.inputs[i]);
    storage.inputs[i].data = const_cast<void*>(contiguous.back().data());
  }
  Check(Infer(op, storage.call));

  const py::object skipped = named.attr("get")("skip", py::list());
  py::list results;
  for (Tensor& tensor : storage.outputs) {
    tensor.wanted = !(op.is_gradient() && skipped.contains(results.size()));
    py::array result =
        NewArray(py::dtype(NameOf(tensor.dtype)), tensor.wanted ? tensor.shape : Shape{0});
    if (tensor.wanted) tensor.data = result.mutable_data();
    results.append(result);
  }
  Execute(FindInstructionSet(isa).KernelFor(op), storage.call, threads, pool);
  return results;
}

py::list Run(const std::string& name, const py::dict& named, const std::optional<std::string>& isa,
             int threads) {
  host::WorkerPool pool = host::WorkerPool::OnNewThreads();
  return RunOn(pool, name, named, isa, threads);
}

std::vector<std::vector<double>> TimeTasks(const std::string& name, const py::dict& named,
                                           int threads) {
  TaskTimer timer;
  RunOn(timer, name, named, std::nullopt, threads);
  return timer.loops;
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.attr("ELEMENT_BITS") = kElementBits;
  module.attr("MAX_GPU_HEAD_SIZE") = attention::kMaxGpuHeadSize;
  module.def(
      "active_isa", [] { return FindInstructionSet(std::nullopt).name; },
      "The instruction set in use.");
  module.def(
      "available_isas",
      [] {
        const auto names = cpu::InstructionSetsOfProcessor();
        return std::vector<std::string>(names.begin(), names.end());
      },
      "The instruction sets that this processor has, oldest first.");
  module.def("check", &CheckCall, py::arg("op"), py::arg("arguments"),
             "Raises ValueError unless the op accepts these types, shapes and attributes.");
  module.def("scratch_bytes", &ScratchBytes, py::arg("op"), py::arg("arguments"), py::kw_only(),
             py::arg("threads") = 1,
             "The memory that the op needs beyond its inputs and outputs. Reads only shapes.");
  module.def("parse_einsum", &ParseEinsum, py::arg("equation"), py::arg("shapes"),
             "The labels of each operand and of the output, as numbers, with ellipses expanded.");
  module.def("plan_einsum", &DescribePlan, py::arg("equation"), py::arg("first"), py::arg("second"),
             "The route of a two-operand einsum on these shapes, and the sizes of its loops.");
  module.def("run", &Run, py::arg("op"), py::arg("arguments"), py::kw_only(),
             py::arg("isa") = py::none(), py::arg("threads") = 1,
             "Runs an op on inputs and attributes given by name; returns its outputs in order.");
  module.def(
      "time_tasks", &TimeTasks, py::arg("op"), py::arg("arguments"), py::kw_only(),
      py::arg("threads"),
      "For each parallel loop of the op on that many threads, the seconds of each of its tasks.");
  module.def(
      "multiply_add_loop",
      [](const std::string& dtype, int64_t steps) {
        const auto loop = FindInstructionSet(std::nullopt).multiply_add_loop;
        const DType type = FindType(dtype);
        const py::gil_scoped_release release;
        return loop(type, steps);
      },
      py::arg("dtype"), py::arg("steps"),
      "Runs multiply-adds in registers on this thread; returns the number of operations.");
}

}  // namespace tf_fused::python
