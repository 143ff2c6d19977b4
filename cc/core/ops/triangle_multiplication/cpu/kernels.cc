// Only the triangle itself needs whole tensors. All else runs chunk by chunk, and the backward pass
// computes the norms and the gates again.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/token_steps.h"
#include "cc/core/ops/triangle_multiplication/triangle_multiplication.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using namespace triangle_multiplication;

// The three tensors of the triangle. Each, or its gradient, is a product of the other two.
enum Corner { kLeftSide, kRightSide, kTriangle };

template <class T>
class Layer {
 public:
  Layer(const Call& call, Context& context)
      : call_(call),
        context_(context),
        steps_(context),
        pair_(Rows::Of(call.input(kPair))),
        projections_(Rows::Of(call.input(kProjections))),
        output_map_(Rows::Of(call.input(kOutputMap))),
        channels_(pair_.width),
        hidden_(output_map_.count - 1),
        chunks_(ChunksOf(pair_.count, Max(channels_, hidden_))),
        mask_(steps_.Factors(call.optional_input(kMask), pair_.count)),
        room_for_pair_(steps_.TakeStandardized(chunks_.step, channels_)),
        room_for_product_(steps_.TakeStandardized(chunks_.step, hidden_)),
        room_(steps_.Take(chunks_.step, Max(channels_, hidden_))) {}

  void Forward() const {
    const Rows corners[] = {Rows::Of(call_.output(kLeft)), Rows::Of(call_.output(kRight)),
                            Rows::Of(call_.output(kProduct))};
    context_.ForEachPiece(chunks_, [&](Range chunk) {
      const Rows x = steps_.Standardize(pair_[chunk], room_for_pair_).values;
      for (Corner side : {kLeftSide, kRightSide}) {
        const Rows maps = MapsOf(side, projections_);
        steps_.Gated(x, maps.Columns(0, hidden_), x, maps.Columns(hidden_, hidden_),
                     corners[side][chunk], mask_.At(chunk.begin));
      }
    });
    MultiplyInto(kTriangle, corners);
    context_.ForEachPiece(chunks_, [&](Range chunk) {
      const Rows x = steps_.Standardize(pair_[chunk], room_for_pair_).values;
      const Rows product = steps_.Standardize(corners[kTriangle][chunk], room_for_product_).values;
      steps_.Through(
          room_.Columns(0, channels_), Rows::Of(call_.output(kOutput))[chunk], [&](Rows y) {
            steps_.Gated(product, output_map_, x, OutputGateOf(projections_), y, nullptr);
          });
    });
  }

  void Backward() const {
    for (int map : {kDProjections, kDOutputMap}) {
      if (Wants(map)) FillWithZeros(call_.output(map), context_);
    }
    const Rows dproduct = TakeCorner(), dside = TakeCorner();
    const Rows gated = steps_.Take(chunks_.step, 2 * Max(channels_, hidden_));
    context_.ForEachPiece(chunks_, [&](Range chunk) { OutputBackward(chunk, gated, dproduct); });
    if (!Wants(kDPair) && !Wants(kDProjections)) return;
    for (Corner side : {kLeftSide, kRightSide}) {
      Rows corners[] = {Saved(kLeftSide), Saved(kRightSide), dproduct};
      corners[side] = dside;
      MultiplyInto(side, corners);
      context_.ForEachPiece(chunks_, [&](Range chunk) { SideBackward(side, chunk, gated, dside); });
    }
  }

 private:
  using Standardized = typename TokenSteps<T>::Standardized;

  void MultiplyInto(Corner target, const Rows (&corners)[3]) const {
    const Shape& shape = call_.input(kPair).shape;
    const int64_t residues = shape.dim(-2), across = hidden_, down = residues * hidden_;
    // The labels i, j and k, each with its stride in each corner.
    const int64_t outgoing[3][3] = {{down, 0, down}, {0, down, across}, {across, across, 0}};
    const int64_t incoming[3][3] = {{across, 0, down}, {0, across, across}, {down, down, 0}};
    const Corner a = target == kLeftSide ? kTriangle : kLeftSide;
    const Corner b = target == kRightSide ? kTriangle : kRightSide;
    Product product = {{}, corners[a].data, corners[b].data, corners[target].data};
    Contraction& loops = product.loops;
    const int64_t each = residues * down;
    loops.batch = {{shape.DropLast(3).elements(), {each, each, each}}, {hidden_, {1, 1, 1}}};
    for (const int64_t* strides : call_.attributes[kIncoming].integer ? incoming : outgoing) {
      Axes& group = !strides[target] ? loops.depth : strides[a] ? loops.rows : loops.columns;
      group.push_back({residues, {strides[a], strides[b], strides[target]}});
    }
    loops.Simplify();
    if (hidden_ > 0) Multiply(product, steps_.kType, context_);
  }

  void OutputBackward(Range chunk, Rows room, Rows dproduct) const {
    const Standardized x = steps_.Standardize(pair_[chunk], room_for_pair_);
    const Standardized product = steps_.Standardize(Saved(kTriangle)[chunk], room_for_product_);
    const Rows dlinear = room.First(chunk.size()).Columns(0, channels_);
    const Rows dgate = room.First(chunk.size()).Columns(channels_, channels_);
    Sigmoid(x, OutputGateOf(projections_), dgate);
    Product gated;
    gated.gate = dgate.data;
    steps_.Affine(product.values, output_map_, dlinear, gated);
    steps_.GatedBackward(Rows::Of(call_.input(kUpstream))[chunk], dlinear, nullptr, dgate, dlinear);

    if (Wants(kDOutputMap)) steps_.AddMapGradient(product.values, dlinear, Gradient(kDOutputMap));
    steps_.InputGradient(dlinear, output_map_, room_);
    steps_.StandardizeBackward(room_, product, dproduct[chunk], /*adds=*/false);
    ProjectionBackward(chunk, x, dgate, OutputGateOf(projections_),
                       OutputGateOf(Gradient(kDProjections)), /*adds=*/false);
  }

  void SideBackward(Corner side, Range chunk, Rows room, Rows dside) const {
    const Standardized x = steps_.Standardize(pair_[chunk], room_for_pair_);
    const Rows maps = MapsOf(side, projections_);
    const Rows both = room.First(chunk.size()).Columns(0, 2 * hidden_);
    const Rows dgate = both.Columns(hidden_, hidden_);
    Sigmoid(x, maps.Columns(hidden_, hidden_), dgate);
    steps_.GatedBackward(dside[chunk], Saved(side)[chunk], mask_.At(chunk.begin), dgate, both);
    ProjectionBackward(chunk, x, both, maps, MapsOf(side, Gradient(kDProjections)), /*adds=*/true);
  }

  void ProjectionBackward(Range chunk, const Standardized& x, Rows dy, Rows map, Rows dmap,
                          bool adds) const {
    if (Wants(kDProjections)) steps_.AddMapGradient(x.values, dy, dmap);
    if (!Wants(kDPair)) return;
    steps_.InputGradient(dy, map, room_);
    steps_.StandardizeBackward(room_, x, Gradient(kDPair)[chunk], adds);
  }

  void Sigmoid(const Standardized& x, Rows map, Rows y) const {
    Product epilogue;
    epilogue.activation = Activation::kSigmoid;
    steps_.Affine(x.values, map, y, epilogue);
  }

  Rows MapsOf(Corner side, Rows all) const { return all.Columns(2 * side * hidden_, 2 * hidden_); }
  Rows OutputGateOf(Rows all) const { return all.Columns(4 * hidden_, channels_); }
  Rows Saved(Corner corner) const { return Rows::Of(call_.input(kSavedLeft + int{corner})); }
  Rows Gradient(int output) const { return Rows::Of(call_.output(output)); }
  bool Wants(int output) const { return call_.output(output).wanted; }
  Rows TakeCorner() const {
    return {context_.arena.Take<T>(pair_.count, hidden_), steps_.kType, pair_.count, hidden_,
            hidden_};
  }

  const Call& call_;
  Context& context_;
  TokenSteps<T> steps_;
  Rows pair_, projections_, output_map_;
  int64_t channels_, hidden_;
  Partition chunks_;
  Rows mask_;
  Standardized room_for_pair_, room_for_product_;
  Rows room_;
};

template <class Pass>
Status Run(const Call& call, Context& context, Pass pass) {
  if (call.input(kPair).shape.elements() == 0) return ZeroOutputs(call, context);
  call.input(kPair).dtype == DType::kFloat64 ? pass(Layer<double>(call, context))
                                             : pass(Layer<float>(call, context));
  return {};
}

}  // namespace

Status RunTriangleMultiplication(const Call& call, Context& context) {
  return Run(call, context, [](const auto& layer) { layer.Forward(); });
}

Status RunTriangleMultiplicationGrad(const Call& call, Context& context) {
  return Run(call, context, [](const auto& layer) { layer.Backward(); });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
