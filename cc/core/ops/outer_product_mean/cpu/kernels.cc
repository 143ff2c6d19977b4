// The outer product mean and its gradient. The outer products of all pairs of residues would be
// large, so they are computed for one square of pairs at a time. The backward pass computes them
// again.
#include "cc/core/cpu/kernels.h"
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/token_sweep.h"
#include "cc/core/ops/outer_product_mean/outer_product_mean.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using namespace outer_product_mean;

constexpr double kCountEpsilon = 1e-3;
// The most rows and columns in the matrix product that makes a square, which then takes 4 MB in
// float32.
constexpr int64_t kSquareEdge = 1024;

// The three tensors of the outer product. Each, or its gradient, is a product of the other two.
enum Factor { kLeft, kRight, kOuter };

// A rectangle of pairs of residues, in one batch entry.
struct Square {
  int64_t batch;
  // The residues on the left side and on the right side of the pairs.
  Range of[2];

  int64_t pairs() const { return of[kLeft].size() * of[kRight].size(); }
};

template <class T>
class Layer {
 public:
  Layer(const Call& call, Context& context)
      : call_(call),
        context_(context),
        steps_(context),
        msa_(Rows::Of(call.input(kMsa))),
        projections_(Rows::Of(call.input(kProjections))),
        output_map_(Rows::Of(call.input(kOutputMap))),
        sequences_(call.input(kMsa).shape.dim(-3)),
        hidden_(projections_.width / 2),
        residues_(Partition::AtMost(call.input(kMsa).shape.dim(-2),
                                    Clamp(kSquareEdge / Max(1, hidden_), 1, 64))),
        sweep_(context, msa_.count, Max(msa_.width, projections_.width)),
        mask_(steps_.Factors(call.optional_input(kMask), msa_.count)),
        outer_(steps_.Take(residues_.step * residues_.step, output_map_.count)),
        pairs_(steps_.Take(outer_.count, output_map_.width)),
        divisors_(context.arena.Take<T>(outer_.count)) {}

  void Forward() const {
    const Rows sides = Rows::Of(call_.output(kSides));
    sweep_.Run([&](const TokenSteps<T>& steps, const Chunk& chunk) {
      Product masked;
      masked.mask = mask_.At(chunk.tokens.begin);
      steps.Affine(steps.Standardize(msa_[chunk.tokens]).values, projections_, sides[chunk.tokens],
                   masked);
    });
    ForEachSquare([&](const Square& square) {
      MultiplyInto(kOuter, square, sides, sides);
      Product mean;
      mean.mask = divisors_;
      steps_.Affine(outer_, output_map_, pairs_.First(square.pairs()), mean);
      CopyPairs(square, Rows::Of(call_.output(kOutput)), /*reads=*/false);
    });
  }

  void Backward() const {
    const Rows sides = Rows::Of(call_.input(kSavedSides));
    Tensor dsides = call_.input(kSavedSides);
    dsides.data = context_.arena.Take<T>(sides.count, sides.width);
    FillWithZeros(dsides, context_);
    if (Wants(kDOutputMap)) FillWithZeros(call_.output(kDOutputMap), context_);
    // The last column is set to ones, which gives the gradient of the bias. The products overwrite
    // only the other columns.
    steps_.ForEachRow(outer_.Columns(0, 1),
                      [&](int64_t i) { outer_.row<T>(i)[outer_.width - 1] = 1; });
    ForEachSquare([&](const Square& square) {
      CopyPairs(square, Rows::Of(call_.input(kUpstream)), /*reads=*/true);
      const Rows dpairs = pairs_.First(square.pairs());
      if (Wants(kDOutputMap)) {
        MultiplyInto(kOuter, square, sides, sides);
        steps_.MapGradient(outer_, dpairs, Gradient(kDOutputMap), /*adds=*/true);
      }
      if (!Wants(kDMsa) && !Wants(kDProjections)) return;
      steps_.InputGradient(dpairs, output_map_, outer_);
      for (Factor side : {kLeft, kRight}) MultiplyInto(side, square, sides, Rows::Of(dsides));
    });
    if (Wants(kDMsa) || Wants(kDProjections)) ProjectionBackward(Rows::Of(dsides));
  }

 private:
  // Sets `divisors_` for each square in turn, and calls visit(square).
  template <class Visit>
  void ForEachSquare(const Visit& visit) const {
    const Partition batches = {call_.input(kMsa).shape.DropLast(3).elements(), 1};
    context_.ForEachPiece(batches, [&](Range batch) {
      context_.ForEachPiece(residues_, [&](Range left) {
        context_.ForEachPiece(residues_, [&](Range right) {
          const Square square = {batch.begin, {left, right}};
          SetDivisors(square);
          visit(square);
        });
      });
    });
  }

  // Sets each pair's divisor to 1 / (epsilon + the number of sequences in which the mask keeps both
  // residues).
  void SetDivisors(const Square& square) const {
    const int64_t height = square.of[kLeft].size(), width = square.of[kRight].size();
    Product counts = {{{},
                       {{height, {1, 0, width}}},
                       {{width, {0, 1, 1}}},
                       {{sequences_, {residues_.total, residues_.total, 0}}}},
                      CornerOf(mask_, square, kLeft),
                      CornerOf(mask_, square, kRight),
                      divisors_};
    counts.loops.Simplify();
    Multiply(counts, steps_.kType, context_);
    context_.Once([&] {
      ForEachVector<T>(square.pairs(), [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        Store(divisors_ + j, 1 / (static_cast<T>(kCountEpsilon) + Load(divisors_ + j, n)), n);
      });
    });
  }

  // Computes `target` from the other two factors. For kOuter it overwrites `outer_`. For a side,
  // `outer_` must hold a gradient, and the product is added to that side of `results`.
  void MultiplyInto(Factor target, const Square& square, Rows sides, Rows results) const {
    const auto data = [&](Factor factor, Rows rows) {
      if (factor == kOuter) return outer_.data;
      return CornerOf(rows.Columns(factor * hidden_, hidden_), square, factor);
    };
    const int64_t token = sides.stride, sequence = residues_.total * token;
    const int64_t width = square.of[kRight].size();
    // The loops of outer[i, j, c, d] = sum over s of left[s, i, c] * right[s, j, d], in the order
    // i, c, j, d, s, with their strides in the three factors.
    const Axis labels[] = {{square.of[kLeft].size(), {token, 0, width * outer_.stride}},
                           {hidden_, {1, 0, hidden_}},
                           {width, {0, token, outer_.stride}},
                           {hidden_, {0, 1, 1}},
                           {sequences_, {sequence, sequence, 0}}};
    const Factor a = target == kLeft ? kRight : kLeft, b = target == kOuter ? kRight : kOuter;
    Product product = {{}, data(a, sides), data(b, sides), data(target, results)};
    if (target != kOuter) product.addend = product.c;
    for (const auto& [size, strides] : labels) {
      Contraction& loops = product.loops;
      Axes& group = !strides[target] ? loops.depth : strides[a] ? loops.rows : loops.columns;
      group.push_back({size, {strides[a], strides[b], strides[target]}});
    }
    product.loops.Simplify();
    if (hidden_ > 0) Multiply(product, steps_.kType, context_);
  }

  // Copies `pairs_` to its square in `all`, a tensor [..., N, N, E]. With `reads` it copies the
  // other way, and multiplies by `divisors_`.
  void CopyPairs(const Square& square, Rows all, bool reads) const {
    const int64_t width = square.of[kRight].size();
    for (int64_t i = 0; i < square.of[kLeft].size(); ++i) {
      const int64_t row = square.batch * residues_.total + square.of[kLeft].begin + i;
      const int64_t first = row * residues_.total + square.of[kRight].begin;
      const Rows own = pairs_[{i * width, (i + 1) * width}], theirs = all[{first, first + width}];
      const Rows divisors = {divisors_, steps_.kType, square.pairs(), 1, 1};
      reads ? steps_.Copy(theirs, own, divisors.At(i * width)) : steps_.Copy(own, theirs);
    }
  }

  void ProjectionBackward(Rows dsides) const {
    const typename TokenSweep<T>::MapGradient dmap(sweep_, Gradient(kDProjections),
                                                   Wants(kDProjections));
    sweep_.Run([&](const TokenSteps<T>& steps, const Chunk& chunk) {
      const Range tokens = chunk.tokens;
      const auto x = steps.Standardize(msa_[tokens]);
      steps.Copy(dsides[tokens], dsides[tokens], mask_.At(tokens.begin));
      dmap.Add(steps, chunk, x.values, dsides[tokens]);
      if (!Wants(kDMsa)) return;
      steps.InputGradient(dsides[tokens], projections_, x, Gradient(kDMsa)[tokens], /*adds=*/false);
    });
    dmap.Finish();
  }

  // The address in `tokens` of the square's first residue on `side`, in the first sequence. It is
  // null if there are no sequences.
  void* CornerOf(Rows tokens, const Square& square, Factor side) const {
    if (sequences_ == 0) return nullptr;
    return tokens.At(square.batch * sequences_ * residues_.total + square.of[side].begin);
  }
  Rows Gradient(int output) const { return Rows::Of(call_.output(output)); }
  bool Wants(int output) const { return call_.output(output).wanted; }

  const Call& call_;
  Context& context_;
  TokenSteps<T> steps_;
  Rows msa_, projections_, output_map_;
  int64_t sequences_, hidden_;
  Partition residues_;
  TokenSweep<T> sweep_;
  Rows mask_;
  Rows outer_, pairs_;
  T* divisors_;
};

template <class Pass>
Status Run(const Call& call, const Tensor& pairs, Context& context, Pass pass) {
  if (pairs.shape.elements() == 0) return ZeroOutputs(call, context);
  call.input(kMsa).dtype == DType::kFloat64 ? pass(Layer<double>(call, context))
                                            : pass(Layer<float>(call, context));
  return {};
}

}  // namespace

Status RunOuterProductMean(const Call& call, Context& context) {
  return Run(call, call.output(kOutput), context, [](const auto& layer) { layer.Forward(); });
}

Status RunOuterProductMeanGrad(const Call& call, Context& context) {
  return Run(call, call.input(kUpstream), context, [](const auto& layer) { layer.Backward(); });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
