// XLA's buffers and errors in the core's terms, for the handlers of custom calls.
#pragma once

#include "cc/tf/xla_call.h"
#include "xla/ffi/api/ffi.h"

namespace xla::ffi {
// TensorFlow exports this, but the header that declares it clashes with the public one above.
__attribute__((visibility("default"))) const XLA_FFI_Api* GetXlaFfiApi();
}  // namespace xla::ffi

namespace tf_fused::tf {

inline constexpr char kXlaMismatch[] = "the custom call's buffers do not match its op";

// What XLA passes to every handler: where to run, the buffers, and the encoded XlaCall.
template <class Context>
auto Binding() {
  return xla::ffi::Ffi::Bind()
      .Ctx<Context>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<xla::ffi::Span<const int64_t>>(kXlaAttribute);
}

inline Status Decode(xla::ffi::Span<const int64_t> encoded, XlaCall& call) {
  return Decode(Span<const int64_t>(encoded.begin(), static_cast<int>(encoded.size())), call);
}

// The code decides the type of the error in Python, which must be the one outside XLA.
inline xla::ffi::Error ToXla(const Status& status,
                             xla::ffi::ErrorCode code = xla::ffi::ErrorCode::kInvalidArgument) {
  if (status.ok()) return xla::ffi::Error::Success();
  return {code, std::string(status.message())};
}

// The signature admits no other types than these.
inline DType ToCore(xla::ffi::DataType type) {
  using Type = xla::ffi::DataType;
  constexpr Type kTypes[] = {Type::F16, Type::BF16, Type::F32, Type::F64,
                             Type::S32, Type::S64,  Type::PRED};
  return static_cast<DType>(std::find(kTypes, std::end(kTypes) - 1, type) - kTypes);
}

struct XlaScratch {
  void* data;
  int64_t bytes;
};

// Points the tensors of `storage` at the buffers of a custom call, and checks the call.
inline Status BindBuffers(const Node& node, xla::ffi::RemainingArgs operands,
                          xla::ffi::RemainingRets results, host::CallStorage& storage,
                          XlaScratch& scratch) {
  using xla::ffi::AnyBuffer;
  MarkResults(node, storage.call);
  const size_t wanted = std::count_if(storage.outputs.begin(), storage.outputs.end(),
                                      [](const Tensor& tensor) { return tensor.wanted; });
  TF_FUSED_REQUIRE(
      static_cast<int>(operands.size()) == storage.inputs.size() && results.size() == wanted + 1,
      kXlaMismatch);
  for (int i = 0; i < storage.inputs.size(); ++i) {
    const AnyBuffer buffer = operands.get<AnyBuffer>(i).value();
    const auto sizes = buffer.dimensions();
    Tensor& tensor = storage.inputs[i];
    tensor.dtype = ToCore(buffer.element_type());
    tensor.data = buffer.untyped_data();
    TF_FUSED_TRY(
        host::ReadShape(sizes.size(), [&](int axis) { return sizes[axis]; }, tensor.shape));
  }
  TF_FUSED_TRY(Infer(*node.op, storage.call));
  int next = 0;
  for (Tensor& tensor : storage.outputs) {
    if (tensor.wanted) tensor.data = results.get<AnyBuffer>(next++).value()->untyped_data();
  }
  const AnyBuffer bytes = *results.get<AnyBuffer>(next).value();
  const int64_t padding = -reinterpret_cast<uintptr_t>(bytes.untyped_data()) % kXlaScratchAlignment;
  scratch = {static_cast<char*>(bytes.untyped_data()) + padding,
             static_cast<int64_t>(bytes.size_bytes()) - padding};
  return {};
}

}  // namespace tf_fused::tf
