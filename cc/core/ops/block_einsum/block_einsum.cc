// The signatures and checks of block einsum and its gradient, and the planning of their products.
#include "cc/core/ops/block_einsum/block_einsum.h"

#include "cc/core/ops/registry.h"

namespace tf_fused {
namespace block_einsum {
namespace {

constexpr const char* kNames[] = {"a", "b", "the result"};

// A parsed equation, with the shapes that its three tensors would have if all were dense.
struct Parsed {
  Equation equation;
  EinsumTensor packed;
  Shape shapes[3];

  const Labels& LabelsOf(int tensor) const {
    return tensor == kResult ? equation.output : equation.operands[tensor];
  }
  // The label of the layout's rows if `side` is 0, or of its columns if `side` is 1.
  int BlockedLabel(int side) const { return LabelsOf(packed)[LabelsOf(packed).size() - 2 + side]; }
};

Status CheckFit(const Parsed& parsed, const Shape& dense) {
  for (int tensor : {kFirst, kSecond, kResult}) {
    const Labels& labels = parsed.LabelsOf(tensor);
    for (int i = 0; i < labels.size(); ++i) {
      const int64_t size = parsed.shapes[tensor][i];
      const bool may_broadcast = size == 1 && tensor != parsed.packed;
      for (int side : {0, 1}) {
        TF_FUSED_REQUIRE(labels[i] != parsed.BlockedLabel(side) || size == kUnknown ||
                             size == dense[side] || may_broadcast,
                         kNames[tensor], " has shape ", parsed.shapes[tensor],
                         ", which does not fit a layout of shape ", dense, ": its dimension ", i,
                         " must have size ", dense[side]);
      }
    }
  }
  return {};
}

Status Parse(const Call& call, Parsed& parsed) {
  const block_layout::Layout layout(call);
  TF_FUSED_TRY(layout.Check());
  const int64_t packed = call.attributes[kPacked].integer;
  TF_FUSED_REQUIRE(0 <= packed && packed <= kResult, "packed is ", packed,
                   ", but must be 0 for a, 1 for b or 2 for the result");
  parsed.packed = static_cast<EinsumTensor>(packed);
  for (int tensor : {kFirst, kSecond}) parsed.shapes[tensor] = call.input(kInputOf[tensor]).shape;
  Shape& unpacked = parsed.shapes[packed];
  if (packed != kResult) {
    TF_FUSED_TRY(layout.RequirePacked(kNames[packed], unpacked));
    // The last two sizes stay unknown at first. A dense tensor that does not fit the layout then
    // gets CheckFit's message, and not the parser's.
    unpacked = unpacked.DropLast(3).Append({kUnknown, kUnknown});
  }
  const std::string_view text = call.attributes[kEquation].text;
  TF_FUSED_TRY(ParseEquation(text, {parsed.shapes, 2}, parsed.equation));
  parsed.shapes[kResult] = parsed.equation.OutputShape();
  TF_FUSED_REQUIRE(unpacked.rank() >= 2, "the result has shape ", unpacked,
                   ", but needs two dimensions for a layout of shape ", layout.DenseShape());
  TF_FUSED_TRY(CheckFit(parsed, layout.DenseShape()));
  unpacked = unpacked.DropLast(2).Append(layout.DenseShape());
  if (packed == kResult) return {};
  TF_FUSED_TRY(ParseEquation(text, {parsed.shapes, 2}, parsed.equation));
  parsed.shapes[kResult] = parsed.equation.OutputShape();
  return {};
}

// The shape of a tensor as it is stored, which for the packed one differs from its dense shape.
Shape StoredShape(const Call& call, const Parsed& parsed, int tensor) {
  const Shape& shape = parsed.shapes[tensor];
  if (tensor != parsed.packed) return shape;
  return shape.DropLast(2).Append(block_layout::Layout(call).PackedShape());
}

Status InferForward(const Call& call) {
  Parsed parsed;
  TF_FUSED_TRY(Parse(call, parsed));
  call.output(kOutput).shape = StoredShape(call, parsed, kResult);
  return {};
}

Status InferBackward(const Call& call) {
  Parsed parsed;
  TF_FUSED_TRY(Parse(call, parsed));
  return RequireShape("upstream", call.input(kUpstream), StoredShape(call, parsed, kResult));
}

// The dense tensor that shares the label of the layout's rows or columns. Returns -1 unless just
// one has that label, and has it once and at its full size.
int PartnerOf(const Parsed& parsed, int side) {
  const int label = parsed.BlockedLabel(side);
  int partner = -1, uses = 0;
  for (int tensor : {kFirst, kSecond, kResult}) {
    const Labels& labels = parsed.LabelsOf(tensor);
    for (int i = 0; i < labels.size(); ++i) {
      if (labels[i] != label) continue;
      ++uses;
      const bool full = parsed.shapes[tensor][i] == parsed.equation.sizes[label];
      if (tensor != parsed.packed && full) partner = tensor;
    }
  }
  return uses == 2 ? partner : -1;
}

constexpr Input kInputs[] = {{"a"}, block_layout::kMaskInput, {"b"}, {"upstream"}};
constexpr Output kOutputs[] = {{"output"}};
constexpr Output kGradients[] = {GradientOf(kFirstOperand, "da"), GradientOf(kSecondOperand, "db")};
constexpr Attribute kAttributes[] = {block_layout::kLayoutAttributes[kBlockSize],
                                     block_layout::kLayoutAttributes[kNumBlocks],
                                     {"equation", AttributeKind::kText},
                                     {"packed", AttributeKind::kInteger}};

}  // namespace

Status MakePlan(const Call& call, EinsumTensor target, Plan& plan) {
  Parsed parsed;
  TF_FUSED_TRY(Parse(call, parsed));
  const int partners[] = {PartnerOf(parsed, 0), PartnerOf(parsed, 1)};
  TF_FUSED_REQUIRE(partners[0] >= 0 && partners[1] >= 0 && partners[0] != partners[1],
                   "block einsum '", call.attributes[kEquation].text,
                   "': one dense tensor must have the layout's rows, at their full size, and the "
                   "other its columns");
  plan.packed_result = target == parsed.packed;
  plan.transposed = target == partners[1];
  plan.a = static_cast<EinsumTensor>(plan.packed_result ? partners[0] : parsed.packed);
  plan.b = static_cast<EinsumTensor>(partners[plan.transposed ? 0 : 1]);

  const auto strides_of = [&](int tensor) {
    Labels labels = parsed.LabelsOf(tensor);
    for (int i = 0; i < 2 && tensor == parsed.packed; ++i) labels.pop_back();
    return LabelStrides(labels, StoredShape(call, parsed, tensor));
  };
  const LabelStrides tensors[] = {strides_of(plan.a), strides_of(plan.b), strides_of(target)};
  const int row = parsed.BlockedLabel(0), column = parsed.BlockedLabel(1);
  for (Operand x : {kA, kB, kC}) {
    plan.blocked_stride[x] = tensors[x].stride[row] + tensors[x].stride[column];
  }
  plan.writes_diagonal = tensors[kC].has_diagonal;
  for (int label = 0; label < kLabelCount; ++label) {
    const int64_t size = parsed.equation.sizes[label];
    if (size == 1 || label == row || label == column) continue;
    Axes& group = !tensors[kC].present[label]                        ? plan.depth
                  : plan.packed_result || tensors[kA].present[label] ? plan.batch
                                                                     : plan.columns;
    group.push_back(
        {size, {tensors[kA].stride[label], tensors[kB].stride[label], tensors[kC].stride[label]}});
  }
  for (Axes* axes : {&plan.batch, &plan.depth, &plan.columns}) {
    axes->Order(kB, kA);
    axes->Simplify();
  }
  return {};
}

}  // namespace block_einsum

const Op kBlockEinsum = {"BlockEinsum",
                         "Einsum in which one tensor is block-sparse.",
                         {block_einsum::kInputs, block_einsum::kUpstream},
                         block_einsum::kOutputs,
                         block_einsum::kAttributes,
                         block_einsum::InferForward};
const Op kBlockEinsumGrad = {"BlockEinsumGrad",
                             "The gradients of a block einsum. That of a packed operand is packed.",
                             block_einsum::kInputs,
                             block_einsum::kGradients,
                             block_einsum::kAttributes,
                             block_einsum::InferBackward};

}  // namespace tf_fused
