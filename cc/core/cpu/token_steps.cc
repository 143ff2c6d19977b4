// Computes the steps of token_steps.h. Their products run on the matrix engine.
#include "cc/core/cpu/token_steps.h"

#include <cmath>

#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/microkernel.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

constexpr double kNormEpsilon = 1e-5;

// Returns the mean of `width` numbers. term(j, lanes) must return the vector of them that starts at
// j, with zeros after its first `lanes` lanes.
template <class T, class Term>
TF_FUSED_INLINE T MeanOf(int64_t width, const Term& term) {
  Vec<T> even = {}, odd = {};
  int64_t j = 0;
  for (; j + 2 * kLanes<T> <= width; j += 2 * kLanes<T>) {
    even += term(j, kLanes<T>);
    odd += term(j + kLanes<T>, kLanes<T>);
  }
  for (; j < width; j += kLanes<T>) even += term(j, width - j);
  return SumOfLanes(even + odd) / static_cast<T>(Max(1, width));
}

void MultiplyMatrices(Product product, Axis rows, Axis columns, Axis depth, DType dtype,
                      Context& context) {
  product.loops = {{}, {rows}, {columns}, {depth}};
  product.loops.Simplify();
  Multiply(product, dtype, context);
}

}  // namespace

Rows Rows::Take(Arena& arena, DType dtype, int64_t count, int64_t width) {
  const int64_t stride = PaddedStride<float>(width);
  return {arena.Take<char>(SaturatingMul(count, stride), SizeOf(dtype)), dtype, count, width,
          stride};
}

template <class T>
Rows TokenSteps<T>::Factors(const Tensor* mask, int64_t tokens) const {
  T* const factors = context_.arena.Take<T>(tokens);
  context_.Once([&] {
    for (int64_t i = 0; i < tokens; ++i) factors[i] = !mask || mask->as<uint8_t>()[i];
  });
  return {factors, kType, tokens, 1, 1};
}

template <class T>
auto TokenSteps<T>::Standardize(Rows x) const -> Standardized {
  const int64_t width = x.width;
  const Standardized room = {Take(x.count, width + 1), context_.arena.Take<T>(x.count)};
  WithStorageTypeOf<T>(x.dtype, [&](auto tag) {
    ForEachRow(x, [&](int64_t i) {
      const auto* from = x.row<TF_FUSED_TYPE_OF(tag)>(i);
      T* const to = room.values.template row<T>(i);
      const T mean = MeanOf<T>(
          width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA { return LoadAs<T>(from + j, n); });
      const T variance = MeanOf<T>(width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        Vec<T> centred = LoadAs<T>(from + j, n) - mean;
        if (n < kLanes<T>) centred = SelectByBits(LowBits(n), centred, Vec<T>{});
        return centred * centred;
      });
      const T scale = room.scales[i] = 1 / std::sqrt(variance + static_cast<T>(kNormEpsilon));
      ForEachVector<T>(width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        Store(to + j, (LoadAs<T>(from + j, n) - mean) * scale, n);
      });
      to[width] = 1;
    });
  });
  return room;
}

template <class T>
void TokenSteps<T>::StandardizeBackward(Rows dy, const Standardized& y, Rows dx, bool adds) const {
  const int64_t width = dx.width;
  WithStorageTypeOf<T>(dx.dtype, [&](auto tag) {
    ForEachRow(dx, [&](int64_t i) {
      const T *upstream = dy.row<T>(i), *value = y.values.template row<T>(i);
      auto* const to = dx.row<TF_FUSED_TYPE_OF(tag)>(i);
      const T mean = MeanOf<T>(
          width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA { return Load(upstream + j, n); });
      const T along = MeanOf<T>(width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        return Load(upstream + j, n) * Load(value + j, n);
      });
      const T scale = y.scales[i];
      ForEachVector<T>(width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        const Vec<T> own = (Load(upstream + j, n) - mean - Load(value + j, n) * along) * scale;
        Store(to + j, adds ? own + LoadAs<T>(to + j, n) : own, n);
      });
    });
  });
}

template <class T>
void TokenSteps<T>::Affine(Rows x, Rows map, Rows y, Product product) const {
  const int64_t depth = map.count - 1;
  product.a = x.data, product.b = map.data, product.c = y.data, product.bias = map.At(depth);
  MultiplyMatrices(product, {y.count, {x.stride, 0, y.stride}}, {y.width, {0, 1, 1}},
                   {depth, {1, map.stride, 0}}, kType, context_);
}

template <class T>
void TokenSteps<T>::Gated(Rows x, Rows map, Rows gating, Rows gate_map, Rows y,
                          const void* factors) const {
  Product gate, gated;
  gate.activation = Activation::kSigmoid;
  Affine(gating, gate_map, y, gate);
  gated.gate = y.data, gated.mask = factors;
  Affine(x, map, y, gated);
}

template <class T>
void TokenSteps<T>::InputGradient(Rows dy, Rows map, Rows dx) const {
  MultiplyMatrices({{}, dy.data, map.data, dx.data}, {dy.count, {dy.stride, 0, dx.stride}},
                   {map.count - 1, {0, map.stride, 1}}, {dy.width, {1, 1, 0}}, kType, context_);
}

template <class T>
void TokenSteps<T>::InputGradient(Rows dy, Rows map, const Standardized& x, Rows dx,
                                  bool adds) const {
  const Arena::Scope scope(context_.arena);
  const Rows dstandardized = Take(dx.count, dx.width);
  InputGradient(dy, map, dstandardized);
  StandardizeBackward(dstandardized, x, dx, adds);
}

template <class T>
void TokenSteps<T>::MapGradient(Rows x, Rows dy, Rows dmap, bool adds) const {
  Product product = {{}, x.data, dy.data, dmap.data};
  if (adds) product.addend = dmap.data;
  MultiplyMatrices(product, {dmap.count, {1, 0, dmap.stride}}, {dmap.width, {0, 1, 1}},
                   {dy.count, {x.stride, dy.stride, 0}}, kType, context_);
}

template <class T>
void TokenSteps<T>::SumBlocks(Rows blocks, Rows total) const {
  ForEachRow(total, [&](int64_t i) {
    ForEachVector<T>(total.width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
      Vec<T> sum = {};
      for (int64_t row = i; row < blocks.count; row += total.count) {
        sum += Load(blocks.row<T>(row) + j, n);
      }
      Store(total.row<T>(i) + j, sum, n);
    });
  });
}

template <class T>
void TokenSteps<T>::GatedBackward(Rows dy, Rows y, const void* factors, Rows gate, Rows du) const {
  WithStorageTypeOf<T>(dy.dtype, [&](auto tag) {
    ForEachRow(dy, [&](int64_t i) {
      const auto* from = dy.row<TF_FUSED_TYPE_OF(tag)>(i);
      T *const gates = gate.row<T>(i), *const to = du.row<T>(i);
      const T* results = y.row<T>(i);
      const T factor = factors ? static_cast<const T*>(factors)[i] : 1;
      ForEachVector<T>(dy.width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        const Vec<T> upstream = LoadAs<T>(from + j, n), sigmoid = Load(gates + j, n);
        Store(gates + j, upstream * Load(results + j, n) * (1 - sigmoid), n);
        Store(to + j, upstream * sigmoid * factor, n);
      });
    });
  });
}

template <class T>
void TokenSteps<T>::Copy(Rows from, Rows to, const void* factors) const {
  WithStorageTypeOf<T>(from.dtype == kType ? to.dtype : from.dtype, [&](auto tag) {
    using S = TF_FUSED_TYPE_OF(tag);
    ForEachRow(to, [&](int64_t i) {
      const T factor = factors ? static_cast<const T*>(factors)[i] : 1;
      ForEachVector<T>(to.width, [&](int64_t j, int64_t n) TF_FUSED_LAMBDA {
        if (from.dtype == kType)
          return Store(to.row<S>(i) + j, Load(from.row<T>(i) + j, n) * factor, n);
        Store(to.row<T>(i) + j, LoadAs<T>(from.row<S>(i) + j, n) * factor, n);
      });
    });
  });
}

template class TokenSteps<float>;
template class TokenSteps<double>;

}  // namespace tf_fused::cpu::TF_FUSED_ISA
