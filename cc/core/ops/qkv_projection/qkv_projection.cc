// The signatures and checks of QKV projection and its gradient, and the products that compute them.
#include "cc/core/ops/qkv_projection/qkv_projection.h"

#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace qkv_projection {
namespace {

constexpr int kProjections = 3;

struct Heads {
  int64_t count;
  int64_t size;
};

bool IsPacked(const Call& call) { return call.inputs[kKernels].size() == 1; }
int KernelOf(const Call& call, int projection) { return IsPacked(call) ? 0 : projection; }

Heads HeadsOf(const Call& call, int projection) {
  const Shape& kernel = call.inputs[kKernels][KernelOf(call, projection)].shape;
  if (kernel.rank() == 3) return {kernel.dim(1), kernel.dim(2)};
  const int64_t count = call.attributes[kNumHeads].integer;
  if (kernel.dim(1) == kUnknown) return {count, kUnknown};
  return {count, kernel.dim(1) / count / (IsPacked(call) ? kProjections : 1)};
}

Shape ProjectedShape(const Call& call, int projection) {
  const Shape& x = call.input(kX).shape;
  const Heads heads = HeadsOf(call, projection);
  return x.DropLast(2).Append(call.attributes[kHeadsFirst].integer
                                  ? Shape{heads.count, x.dim(-2), heads.size}
                                  : Shape{x.dim(-2), heads.count, heads.size});
}

Status CheckKernel(const Call& call, int position) {
  const Shape& kernel = call.inputs[kKernels][position].shape;
  const Entry name = {"kernels", position};
  const int64_t num_heads = call.attributes[kNumHeads].integer;
  TF_FUSED_REQUIRE(kernel.rank() == 2 || (kernel.rank() == 3 && !IsPacked(call)), name,
                   " has shape ", kernel, ", but must be ",
                   IsPacked(call) ? "[C, 3 * num_heads * D]" : "[C, num_heads * D] or [C, H, D]");
  int64_t channels = call.input(kX).shape.dim(-1);
  TF_FUSED_REQUIRE(Unify(channels, kernel.dim(0)), name, " has shape ", kernel,
                   ", but must start with the ", channels, " channels of x");
  if (kernel.rank() == 3) {
    // Only the query's kernel must have num_heads heads. With grouped heads, the others have fewer.
    int64_t heads = kernel.dim(1);
    TF_FUSED_REQUIRE(position > 0 || num_heads == 0 || Unify(heads, num_heads), name, " has shape ",
                     kernel, ", but num_heads is ", num_heads);
    return {};
  }
  TF_FUSED_REQUIRE(num_heads > 0, "num_heads must be given and positive, because ", name,
                   " has shape ", kernel, " and not [C, H, D]");
  const int64_t multiple = SaturatingMul(num_heads, IsPacked(call) ? kProjections : 1);
  TF_FUSED_REQUIRE(kernel.dim(1) == kUnknown || kernel.dim(1) % multiple == 0, name, " has shape ",
                   kernel, ", but its last size must be a multiple of ",
                   IsPacked(call) ? "3 * num_heads = " : "num_heads = ", multiple);
  return {};
}

Status CheckBiases(const Call& call) {
  const Span<Tensor> kernels = call.inputs[kKernels];
  const Span<Tensor> biases = call.inputs[kBiases];
  const Span<const int64_t> owners = call.attributes[kBiasOwners].integers;
  TF_FUSED_REQUIRE(owners.size() == biases.size(), "bias_owners has ", owners.size(),
                   " entries, but must have one for each of the ", biases.size(), " biases");
  for (int i = 0; i < biases.size(); ++i) {
    TF_FUSED_REQUIRE(owners[i] > (i ? owners[i - 1] : -1) && owners[i] < kernels.size(),
                     Entry{"bias_owners", i}, " is ", owners[i],
                     ", but the entries must be ascending positions in kernels");
    const int owner = static_cast<int>(owners[i]);
    const Shape expected = kernels[owner].shape.DropFirst(1);
    TF_FUSED_REQUIRE(Compatible(biases[i].shape, expected), Entry{"biases", owner}, " has shape ",
                     biases[i].shape, ", but must have shape ", expected,
                     ": that of its kernel without the first dimension");
  }
  return {};
}

Status CheckInputs(const Call& call) {
  TF_FUSED_TRY(RequireMinRank("x", call.input(kX), 2, "[..., L, C]"));
  const int kernels = call.inputs[kKernels].size();
  TF_FUSED_REQUIRE(kernels == 1 || kernels == kProjections, "kernels holds ", kernels,
                   " tensors, but must hold three, or be one packed tensor");
  for (int i = 0; i < kernels; ++i) TF_FUSED_TRY(CheckKernel(call, i));
  return CheckBiases(call);
}

Status InferForward(const Call& call) {
  TF_FUSED_TRY(CheckInputs(call));
  for (int i = 0; i < kProjections; ++i) call.output(kQuery + i).shape = ProjectedShape(call, i);
  return {};
}

constexpr Input kInputs[] = {{"x"},
                             {"kernels", TypeRule::kShared, Arity::kList},
                             {"biases", TypeRule::kShared, Arity::kList},
                             {"dquery"},
                             {"dkey"},
                             {"dvalue"},
                             {"dresidual", TypeRule::kShared, Arity::kOptional}};

Status InferBackward(const Call& call) {
  TF_FUSED_TRY(CheckInputs(call));
  for (int i = 0; i < kProjections; ++i) {
    TF_FUSED_TRY(
        RequireShape(kInputs[kDQuery + i].name, call.input(kDQuery + i), ProjectedShape(call, i)));
  }
  const Tensor* residual = call.optional_input(kDResidual);
  return residual ? RequireShape("dresidual", *residual, call.input(kX).shape) : Status();
}

constexpr Output kOutputs[] = {
    {"query"}, {"key"}, {"value"}, {"residual", TypeRule::kShared, kNoInput, kNoInput, kX}};
constexpr Output kGradients[] = {GradientOf(kX, "dx", /*reuses=*/kDResidual),
                                 GradientOf(kKernels, "dkernels"), GradientOf(kBiases, "dbiases")};
constexpr Attribute kAttributes[] = {{"bias_owners", AttributeKind::kIntegers},
                                     {"num_heads", AttributeKind::kInteger},
                                     {"heads_first", AttributeKind::kBool}};

// The loops of one projection, y = x @ kernel + bias. Each loop has its strides in x, kernel and y,
// in that order.
class Projection {
 public:
  Projection(const Call& call, int index) : kernel_(KernelOf(call, index)) {
    const Shape& x = call.input(kX).shape;
    const int64_t length = x.dim(-2);
    const int64_t depth = x.dim(-1);
    const Heads heads = HeadsOf(call, index);
    const int64_t width = heads.count * heads.size;
    const bool heads_first = call.attributes[kHeadsFirst].integer;
    tokens = {{x.DropLast(2).elements(), {length * depth, 0, length * width}},
              {length, {depth, 0, heads_first ? heads.size : width}}};
    channels = {{depth, {1, IsPacked(call) ? kProjections * width : width, 0}}};
    features = {{heads.count, {0, heads.size, heads_first ? length * heads.size : heads.size}},
                {heads.size, {0, 1, 1}}};
    start_ = IsPacked(call) ? index * width * SizeOf(call.input(kX).dtype) : 0;
    const Span<const int64_t> owners = call.attributes[kBiasOwners].integers;
    bias_ = static_cast<int>(std::find(owners.begin(), owners.end(), kernel_) - owners.begin());
  }

  // These find this projection's part of the kernels or the biases, or of their gradients.
  bool HasKernel(Span<Tensor> kernels) const { return kernels[kernel_].wanted; }
  bool HasBias(Span<Tensor> biases) const { return bias_ < biases.size() && biases[bias_].wanted; }
  void* Kernel(Span<Tensor> kernels) const { return Start(kernels[kernel_]); }
  void* Bias(Span<Tensor> biases) const { return HasBias(biases) ? Start(biases[bias_]) : nullptr; }

  Axes tokens;
  Axes channels;
  Axes features;

 private:
  void* Start(const Tensor& tensor) const {
    return tensor.data ? tensor.as<char>() + start_ : nullptr;
  }

  int kernel_;
  int bias_;
  int64_t start_;
};

enum Role { kInX, kInKernel, kInY };

// The loops of a product whose tensors a, b and c play the given roles.
Contraction Loops(const Axes& rows, const Axes& columns, const Axes& depth, Role a, Role b,
                  Role c) {
  Contraction loops = {{}, rows, columns, depth};
  for (Axes* axes : {&loops.rows, &loops.columns, &loops.depth}) {
    for (Axis& axis : *axes) axis = {axis.size, {axis.stride[a], axis.stride[b], axis.stride[c]}};
  }
  loops.Simplify();
  return loops;
}

// The products for the projections whose kernels are trained, or without `with_kernel`, for those
// in which only the bias is. The latter have no rows, and give only their column sums.
Products ParameterGradients(const Call& call, bool with_kernel) {
  Products products;
  for (int i = 0; i < kProjections; ++i) {
    Projection projection(call, i);
    if (projection.HasKernel(call.outputs[kDKernels]) != with_kernel) continue;
    if (!with_kernel && !projection.HasBias(call.outputs[kDBiases])) continue;
    if (!with_kernel) projection.channels[0].size = 0;
    Product product;
    product.loops =
        Loops(projection.channels, projection.features, projection.tokens, kInX, kInY, kInKernel);
    product.a = call.input(kX).data;
    product.b = call.input(kDQuery + i).data;
    product.c = projection.Kernel(call.outputs[kDKernels]);
    product.column_sums = projection.Bias(call.outputs[kDBiases]);
    products.sums_columns |= projection.HasBias(call.outputs[kDBiases]);
    products.parts.push_back(product);
  }
  return products;
}

}  // namespace

Products Forward(const Call& call) {
  Products products;
  for (int i = 0; i < kProjections; ++i) {
    const Projection projection(call, i);
    Product product;
    product.loops =
        Loops(projection.tokens, projection.features, projection.channels, kInX, kInKernel, kInY);
    product.a = call.input(kX).data;
    product.b = projection.Kernel(call.inputs[kKernels]);
    product.c = call.output(kQuery + i).data;
    product.bias = projection.Bias(call.inputs[kBiases]);
    products.parts.push_back(product);
  }
  return products;
}

Products InputGradient(const Call& call) {
  Products products;
  products.join = Join::kDepth;
  for (int i = 0; i < kProjections && call.wanted_output(kDX); ++i) {
    const Projection projection(call, i);
    Product product;
    product.loops =
        Loops(projection.tokens, projection.channels, projection.features, kInY, kInKernel, kInX);
    product.a = call.input(kDQuery + i).data;
    product.b = projection.Kernel(call.inputs[kKernels]);
    product.c = call.output(kDX).data;
    if (const Tensor* residual = call.optional_input(kDResidual)) product.addend = residual->data;
    products.parts.push_back(product);
  }
  return products;
}

Products KernelGradients(const Call& call) { return ParameterGradients(call, true); }
Products LoneBiasGradients(const Call& call) { return ParameterGradients(call, false); }

}  // namespace qkv_projection

const Op kQkvProjection = {"QkvProjection",
                           "Projects one input to query, key and value heads.",
                           {qkv_projection::kInputs, qkv_projection::kDQuery},
                           qkv_projection::kOutputs,
                           qkv_projection::kAttributes,
                           qkv_projection::InferForward};
const Op kQkvProjectionGrad = {"QkvProjectionGrad",         "The gradients of a QKV projection.",
                               qkv_projection::kInputs,     qkv_projection::kGradients,
                               qkv_projection::kAttributes, qkv_projection::InferBackward};

}  // namespace tf_fused
