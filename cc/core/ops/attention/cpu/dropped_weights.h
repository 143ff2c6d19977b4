// Applies dropout to the weights of a tile. ../dropout.h decides which weights are dropped.
#pragma once

#include "cc/core/ops/attention/cpu/rows.h"
#include "cc/core/ops/attention/dropout.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

template <class T>
class DroppedWeights {
 public:
  DroppedWeights(const Rows& rows, Arena& arena)
      : rows_(rows),
        problem_(rows.problem()),
        states_(arena.Take<uint32_t>(drops() ? RoundUp(rows.capacity(), kLanes<T>) : 0)) {}

  bool drops() const { return problem_.dropout_rate > 0; }
  // The factor by which dropout multiplies the weights that it keeps.
  T factor() const { return static_cast<T>(1 / (1 - problem_.dropout_rate)); }

  // Computes the random state of each row. Call it for each new band.
  void SelectRows() const {
    if (!drops()) return;
    const Problem& p = problem_;
    const uint32_t seed = dropout::SeedState(p.seed->IntegerAt(0), p.seed->IntegerAt(1));
    for (int64_t row = 0; row < rows_.count(); ++row) {
      const int64_t slice = rows_.band().batch * p.heads + rows_[row].head;
      states_[row] = dropout::Absorb(seed, slice * p.queries + rows_[row].query);
    }
  }

  // Zeroes the dropped weights. The caller must apply factor().
  void Drop(const Tile& tile, Matrix<T> weights) const {
    ForEachDraw(tile, [=](int64_t line, int64_t i, auto kept) TF_FUSED_LAMBDA {
      Store(weights.row(line) + i, kept ? Load(weights.row(line) + i) : 0);
    });
  }

  // Like Drop, for a transposed tile, which has a line for each key.
  [[gnu::noinline]] void DropTransposed(const Tile tile, const Matrix<T> weights) const {
    if (!drops()) return;
    const uint32_t threshold = dropout::Threshold(problem_.dropout_rate);
    for (int64_t row = 0; row < tile.rows.size(); row += kLanes<T>) {
      const auto states = LoadBits<Bits>(states_ + tile.rows.begin + row);
      for (int64_t line = 0; line < tile.keys.size(); ++line) {
        const Bits draws = dropout::Draw(states, static_cast<uint32_t>(tile.keys.begin + line));
        T* const at = weights.row(line) + row;
        Store(at, __builtin_convertvector(draws >= threshold, MaskOf<Vec<T>>) ? Load(at) : 0);
      }
    }
  }

  // Takes the gradient of the weights back through dropout. The softmax's gradient still needs the
  // dropped weights, so they are marked with a minus sign instead of being zeroed.
  void Mark(const Tile& tile, Matrix<T> weights, Matrix<T> dweights) const {
    ForEachDraw(tile, [=, factor = factor()](int64_t line, int64_t i, auto kept) TF_FUSED_LAMBDA {
      const Vec<T> weight = Load(weights.row(line) + i);
      Store(weights.row(line) + i, kept ? weight : -weight);
      Store(dweights.row(line) + i, kept ? Load(dweights.row(line) + i) * factor : 0);
    });
  }
  // Zeroes the weights that Mark has marked, without drawing the random bits again.
  void DropMarked(const Tile& tile, Matrix<T> weights) const {
    for (int64_t line = 0; drops() && line < tile.rows.size(); ++line) {
      T* const row = weights.row(line);
      for (int64_t i = 0, size = tile.keys.size(); i < size; i += kLanes<T>) {
        Store(row + i, Larger(Vec<T>{}, Load(row + i)));
      }
    }
  }

 private:
  using Bits = Vec<uint32_t, kLanes<T>>;

  // Calls visit(line, position in the line, kept) for each vector of the tile. `kept` has all bits
  // set in the lanes that dropout keeps.
  template <class Visit>
  [[gnu::noinline]] void ForEachDraw(const Tile tile, const Visit visit) const {
    if (!drops()) return;
    const uint32_t threshold = dropout::Threshold(problem_.dropout_rate);
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      const uint32_t state = states_[tile.rows.begin + line];
      Bits keys = LaneIndices<Bits>() + static_cast<uint32_t>(tile.keys.begin);
      for (int64_t i = 0; i < tile.keys.size(); i += kLanes<T>, keys += kLanes<T>) {
        visit(line, i,
              __builtin_convertvector(dropout::Draw(state, keys) >= threshold, MaskOf<Vec<T>>));
      }
    }
  }

  const Rows& rows_;
  const Problem& problem_;
  uint32_t* states_;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
