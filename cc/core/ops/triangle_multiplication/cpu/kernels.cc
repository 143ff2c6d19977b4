// Triangle multiplication and its gradient. Only the product of the two sides, the triangle, needs
// whole tensors. All other steps run on chunks of tokens (see token_sweep.h), and the backward pass
// computes the norms and the gates again.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/token_sweep.h"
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
        pair_(Rows::Of(call.input(kPair))),
        projections_(Rows::Of(call.input(kProjections))),
        output_map_(Rows::Of(call.input(kOutputMap))),
        channels_(pair_.width),
        hidden_(output_map_.count - 1),
        sweep_(context, pair_.count, Max(channels_, hidden_)),
        mask_(Steps(context).Factors(call.optional_input(kMask), pair_.count)) {}

  void Forward() const {
    const Rows corners[] = {Rows::Of(call_.output(kLeft)), Rows::Of(call_.output(kRight)),
                            Rows::Of(call_.output(kProduct))};
    sweep_.Run([&](const Steps& steps, const Chunk& chunk) {
      const Rows x = steps.Standardize(pair_[chunk.tokens]).values;
      for (Corner side : {kLeftSide, kRightSide}) {
        const Rows maps = MapsOf(side, projections_);
        steps.Gated(x, maps.Columns(0, hidden_), x, maps.Columns(hidden_, hidden_),
                    corners[side][chunk.tokens], mask_.At(chunk.tokens.begin));
      }
    });
    MultiplyInto(kTriangle, corners);
    sweep_.Run([&](const Steps& steps, const Chunk& chunk) {
      const Rows x = steps.Standardize(pair_[chunk.tokens]).values;
      const Rows product = steps.Standardize(corners[kTriangle][chunk.tokens]).values;
      steps.Through(Rows::Of(call_.output(kOutput))[chunk.tokens], [&](Rows y) {
        steps.Gated(product, output_map_, x, OutputGateOf(projections_), y, nullptr);
      });
    });
  }

  void Backward() const {
    const Rows dproduct = TakeCorner(), dside = TakeCorner();
    OutputBackward(dproduct);
    if (!Wants(kDPair) && !Wants(kDProjections)) return;
    for (Corner side : {kLeftSide, kRightSide}) {
      Rows corners[] = {Saved(kLeftSide), Saved(kRightSide), dproduct};
      corners[side] = dside;
      MultiplyInto(side, corners);
      SideBackward(side, dside);
    }
  }

 private:
  using Steps = TokenSteps<T>;
  using Standardized = typename Steps::Standardized;
  using MapGradient = typename TokenSweep<T>::MapGradient;

  // Computes corners[target] as the product of the other two corners.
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
    if (hidden_ > 0) Multiply(product, Steps::kType, context_);
  }

  // Takes the upstream gradient back through the output's gate, map and norm, into `dproduct`.
  void OutputBackward(Rows dproduct) const {
    const Arena::Scope scope(context_.arena);
    const Rows gate_map = OutputGateOf(projections_);
    const MapGradient dmap(sweep_, Gradient(kDOutputMap), Wants(kDOutputMap));
    const MapGradient dgate_map(sweep_, OutputGateOf(Gradient(kDProjections)),
                                Wants(kDProjections));
    sweep_.Run([&](const Steps& steps, const Chunk& chunk) {
      const Range tokens = chunk.tokens;
      const Standardized x = steps.Standardize(pair_[tokens]);
      const Standardized product = steps.Standardize(Saved(kTriangle)[tokens]);
      const Rows dlinear = steps.Take(tokens.size(), channels_);
      const Rows dgate = steps.Take(tokens.size(), channels_);
      Sigmoid(steps, x, gate_map, dgate);
      Product gated;
      gated.gate = dgate.data;
      steps.Affine(product.values, output_map_, dlinear, gated);
      steps.GatedBackward(Rows::Of(call_.input(kUpstream))[tokens], dlinear, nullptr, dgate,
                          dlinear);

      dmap.Add(steps, chunk, product.values, dlinear);
      steps.InputGradient(dlinear, output_map_, product, dproduct[tokens], /*adds=*/false);
      dgate_map.Add(steps, chunk, x.values, dgate);
      if (Wants(kDPair))
        steps.InputGradient(dgate, gate_map, x, Gradient(kDPair)[tokens], /*adds=*/false);
    });
    dmap.Finish();
    dgate_map.Finish();
  }

  // Takes the gradient of one side back through its mask, gate and map, and through the norm.
  void SideBackward(Corner side, Rows dside) const {
    const Arena::Scope scope(context_.arena);
    const Rows maps = MapsOf(side, projections_);
    const MapGradient dmaps(sweep_, MapsOf(side, Gradient(kDProjections)), Wants(kDProjections));
    sweep_.Run([&](const Steps& steps, const Chunk& chunk) {
      const Range tokens = chunk.tokens;
      const Standardized x = steps.Standardize(pair_[tokens]);
      const Rows both = steps.Take(tokens.size(), 2 * hidden_);
      const Rows dgate = both.Columns(hidden_, hidden_);
      Sigmoid(steps, x, maps.Columns(hidden_, hidden_), dgate);
      steps.GatedBackward(dside[tokens], Saved(side)[tokens], mask_.At(tokens.begin), dgate, both);
      dmaps.Add(steps, chunk, x.values, both);
      if (Wants(kDPair))
        steps.InputGradient(both, maps, x, Gradient(kDPair)[tokens], /*adds=*/true);
    });
    dmaps.Finish();
  }

  static void Sigmoid(const Steps& steps, const Standardized& x, Rows map, Rows y) {
    Product epilogue;
    epilogue.activation = Activation::kSigmoid;
    steps.Affine(x.values, map, y, epilogue);
  }

  Rows MapsOf(Corner side, Rows all) const { return all.Columns(2 * side * hidden_, 2 * hidden_); }
  Rows OutputGateOf(Rows all) const { return all.Columns(4 * hidden_, channels_); }
  Rows Saved(Corner corner) const { return Rows::Of(call_.input(kSavedLeft + int{corner})); }
  Rows Gradient(int output) const { return Rows::Of(call_.output(output)); }
  bool Wants(int output) const { return call_.output(output).wanted; }
  Rows TakeCorner() const {
    return {context_.arena.Take<T>(pair_.count, hidden_), Steps::kType, pair_.count, hidden_,
            hidden_};
  }

  const Call& call_;
  Context& context_;
  Rows pair_, projections_, output_map_;
  int64_t channels_, hidden_;
  TokenSweep<T> sweep_;
  Rows mask_;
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
