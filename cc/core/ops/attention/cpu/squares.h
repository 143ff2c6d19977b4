// Transposes tokens, one square of vectors at a time, between a tensor and a matrix with a line for
// each feature. The caller's function place(token) returns the address of a token's features, so
// tokens may lie anywhere.
#pragma once

#include "cc/core/cpu/matmul/microkernel.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Sets to[feature, token] = place(token)[feature] for one vector's worth of tokens. If there are
// fewer tokens, the last one is repeated.
template <class T, class Place>
TF_FUSED_INLINE void ReadTransposed(const Place place, const int64_t tokens, const int64_t features,
                                    const Matrix<T> to) {
  constexpr int kCount = kLanes<T>;
  ForEachVector<T>(features, [&](int64_t feature, int64_t count) TF_FUSED_LAMBDA {
    Vec<T> square[kCount];
    TF_FUSED_UNROLL
    for (int i = 0; i < kCount; ++i) square[i] = Load(place(Min(i, tokens - 1)) + feature, count);
    Transpose(square);
    TF_FUSED_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count) Store(to.row(feature + i), square[i]);
    }
  });
}

// Sets place(token)[feature] to lane `token` of line(feature), for up to one vector's worth of
// tokens.
template <class T, class Line, class Place>
TF_FUSED_INLINE void WriteTransposed(const Line& line, const int64_t tokens, const int64_t features,
                                     const Place place) {
  constexpr int kCount = kLanes<T>;
  ForEachVector<T>(features, [&](int64_t feature, int64_t count) TF_FUSED_LAMBDA {
    Vec<T> square[kCount];
    TF_FUSED_UNROLL
    for (int i = 0; i < kCount; ++i) square[i] = i < count ? line(feature + i) : Vec<T>{};
    Transpose(square);
    TF_FUSED_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < tokens) Store(place(i) + feature, square[i], count);
    }
  });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
