// cuda_core: the CUDA kernels without TensorFlow, for checks and benchmarks. It is not installed,
// and it trusts the addresses that it is given.
#include <cuda_runtime.h>
#include <pybind11/numpy.h>

#include "cc/core/cuda/dispatch.h"
#include "cc/python/arguments.h"

namespace tf_fused::python {
namespace {

using Bytes = py::array_t<uint8_t, py::array::c_style>;

void CheckCuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// An allocation of its own for each, so that a memory checker knows where it ends.
class Buffer {
 public:
  explicit Buffer(size_t size) : size_(size) { CheckCuda(cudaMalloc(&data_, size)); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }
  void Fill(int byte) {
    if (size_) CheckCuda(cudaMemset(data_, byte, size_));
  }
  void Write(const Bytes& bytes, size_t offset) {
    Copy(At(offset, bytes.size()), bytes.data(), bytes.size());
  }
  Bytes Read(size_t count, size_t offset) {
    const char* from = At(offset, count);
    Bytes bytes(count);
    Copy(bytes.mutable_data(), from, count);
    return bytes;
  }

 private:
  char* At(size_t offset, size_t count) {
    if (offset > size_ || count > size_ - offset) throw py::index_error("past the buffer's end");
    return static_cast<char*>(data_) + offset;
  }
  static void Copy(void* to, const void* from, size_t count) {
    if (count) CheckCuda(cudaMemcpy(to, from, count, cudaMemcpyDefault));
  }

  void* data_ = nullptr;
  size_t size_;
};

// A checked call, which can be launched again and again at little cost.
class DeviceCall {
 public:
  DeviceCall(const std::string& name, const py::dict& named, const std::vector<int>& skip)
      : arguments_(name, named), storage_(arguments_.node) {
    InferCall(arguments_, storage_);
    for (const Tensor& tensor : storage_.inputs) RequireKnown(tensor.shape);
    for (int i : skip) {
      if (!op().is_gradient() || i < 0 || i >= storage_.outputs.size()) {
        throw py::value_error("skip must hold positions of gradients");
      }
      storage_.outputs[i].wanted = false;
    }
    // Counted before any tensor has an address, as a compiler would have to.
    Check(cuda::ScratchBytes(op(), storage_.call, scratch_bytes));
    for (int i = 0; i < storage_.inputs.size(); ++i) {
      storage_.inputs[i].data = Pointer(arguments_.items[i].attr("address").cast<uintptr_t>());
    }
  }

  py::list Outputs() const {
    py::list outputs;
    for (const Tensor& tensor : storage_.outputs) {
      const py::tuple shape = py::cast(std::vector(tensor.shape.begin(), tensor.shape.end()));
      outputs.append(py::make_tuple(NameOf(tensor.dtype), shape));
    }
    return outputs;
  }

  void Launch(const std::vector<uintptr_t>& outputs, uintptr_t scratch, uintptr_t stream) {
    if (static_cast<int>(outputs.size()) != storage_.outputs.size()) {
      throw py::value_error("outputs must hold one address for each output");
    }
    for (int i = 0; i < storage_.outputs.size(); ++i) {
      storage_.outputs[i].data = storage_.outputs[i].wanted ? Pointer(outputs[i]) : nullptr;
    }
    const Status status = cuda::Enqueue(op(), storage_.call, Pointer(stream), Pointer(scratch));
    if (!status.ok()) throw std::runtime_error(std::string(status.message()));
  }

  int64_t scratch_bytes = 0;

 private:
  static void* Pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }
  const Op& op() const { return *arguments_.node.op; }

  Arguments arguments_;
  host::CallStorage storage_;
};

}  // namespace

PYBIND11_MODULE(cuda_core, module) {
  py::class_<Buffer>(module, "Buffer", "Uninitialised device memory.")
      .def(py::init<size_t>(), py::arg("size"))
      .def_property_readonly("address", &Buffer::address)
      .def("fill", &Buffer::Fill, py::arg("byte"))
      .def("write", &Buffer::Write, py::arg("bytes"), py::arg("offset") = 0)
      .def("read", &Buffer::Read, py::arg("count"), py::arg("offset") = 0);
  py::class_<DeviceCall>(module, "Call",
                         "An op on arguments given by name. A tensor is anything with a "
                         "`dtype.name`, a `shape` and an `address` on the device.")
      .def(py::init<const std::string&, const py::dict&, const std::vector<int>&>(), py::arg("op"),
           py::arg("arguments"), py::arg("skip") = std::vector<int>())
      .def_property_readonly("outputs", &DeviceCall::Outputs, "The type and shape of each.")
      .def_readonly("scratch_bytes", &DeviceCall::scratch_bytes)
      .def("launch", &DeviceCall::Launch, py::arg("outputs"), py::arg("scratch"),
           py::arg("stream") = 0, "Takes addresses, and returns without waiting.");
  module.def("synchronize", [] { CheckCuda(cudaDeviceSynchronize()); });
}

}  // namespace tf_fused::python
