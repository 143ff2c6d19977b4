// Additive (Bahdanau) attention scores, and their gradient:
//
//   scores[i, j] = sum over channels of weight * tanh(query[i] + keys[j] + bias)
#pragma once

#include "cc/core/base/op.h"

namespace tf_fused::additive_scores {

enum Inputs { kQuery, kKeys, kWeight, kBias, kUpstream };
enum Outputs { kScores };
enum Gradients { kDQuery, kDKeys, kDWeight, kDBias };

// The sizes of a valid call, forward or backward.
struct Problem {
  explicit Problem(const Call& call);

  int64_t batches;
  int64_t queries;
  int64_t keys;
  int64_t channels;
};

}  // namespace tf_fused::additive_scores
