// Who owns what in attention's backward pass, so that it needs no atomics.
//
// A task owns the dquery, dkey and dvalue of its units. Two cuts give partial sums, in copies that
// are then added in order. Both depend on the shapes alone, so threads change no bit:
//
//   chunks  of the units that share a trained bias, each with a copy of the bias's gradient;
//   bands   of the rows, if they far outnumber the keys, each with a copy of dkey and dvalue.
//
// If that leaves threads idle, the work is done in two sweeps of finer tasks instead of one: over
// ranges of keys for dkey, dvalue and the biases, and over ranges of rows for dquery. That takes
// seven products for five, but no memory, and every sum keeps its order.
#pragma once

#include "cc/core/cpu/simd/streaming.h"
#include "cc/core/ops/attention/cpu/window.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

// A strip is the depth of the dkey and dvalue products, and must repay loading their sums.
inline constexpr int64_t kBackwardStrip = 4 * kStripRows;
inline constexpr int64_t kBackwardKeys = 128;

enum class Sweep { kAll, kAllButDQuery, kDQuery };

template <class T>
class BackwardSchedule {
 public:
  struct Task {
    Range own;      // Indices into the axes that no trained bias is shared over.
    Range members;  // Indices into the other axes.
    Range rows;
    Range keys;
    int64_t chunk;
    int64_t band;
  };

  // The sums for one trained bias. It has a copy for each chunk or band that it is shared over.
  struct BiasSums {
    int bias;
    int64_t size;
    int64_t chunks = 1;
    int64_t bands = 1;
    T* data = nullptr;

    int64_t copies() const { return chunks * bands; }
    T* Of(const Task& task) const {
      return data + ((chunks > 1 ? task.chunk * bands : 0) + (bands > 1 ? task.band : 0)) * size;
    }
  };

  BackwardSchedule(const Call& call, const Problem& problem, int workers, Arena& arena)
      : call_(call), problem_(problem), workers_(workers) {
    for (int b = 0; b < problem.biases.size(); ++b) {
      // Softmax ignores a bias that is the same for all keys, so its gradient is zero.
      if (call.wanted_output(attention::kDBiases, b) && problem.biases[b].key_stride != 0) {
        bias_sums_.push_back({b, problem.biases[b].tensor->shape.elements()});
      }
    }
    SortAxes();
    CutChunks();
    CutBands();
    TakeCopies(arena);
  }

  // The tasks of one sweep.
  struct Tasks {
    Sweep sweep;
    Partition owns, members, rows, keys;

    int64_t count() const { return owns.count() * members.count() * rows.count() * keys.count(); }
    Task operator[](int64_t index) const {
      const auto take = [&index](const Partition& p) {
        return std::exchange(index, index / p.count()) % p.count();
      };
      const int64_t own = take(owns), chunk = take(members), band = take(rows);
      return {owns[own], members[chunk], rows[band], keys[index], chunk, band};
    }
  };

  InlineVector<Tasks, 2> Sweeps() const {
    const Partition owns = Partition::Into(own_axes_.extent(), 64 * workers_);
    const Partition all_keys = Partition::Into(Max(problem_.keys, 1), 1);
    const Tasks all = {Sweep::kAll, owns, chunks_, bands_, all_keys};
    // Two sweeps cost half as much again.
    if (3 * all.count() >= 2 * RoundUp(all.count(), workers_)) return {all};

    const int64_t pieces = CeilDiv(8 * workers_, all.count());
    const Partition keys = Partition::Into(all_keys.total, pieces, kBackwardKeys);
    if (keys.count() == 1) return {all};
    Report(Route::kTwoSweeps);
    InlineVector<Tasks, 2> sweeps = {{Sweep::kAllButDQuery, owns, chunks_, bands_, keys}};
    if (!call_.wanted_output(attention::kDQuery)) return sweeps;
    const int64_t row_pieces = Max(bands_.count(), CeilDiv(8 * workers_, UnitsOf(problem_)));
    sweeps.push_back({Sweep::kDQuery,
                      owns,
                      {shared_axes_.extent(), 1},
                      Partition::Into(bands_.total, row_pieces, kBackwardStrip),
                      all_keys});
    return sweeps;
  }

  // The task's units, one after another, and then kNoUnit.
  int64_t Unit(const Task& task, int64_t position) const {
    const int64_t own = task.own.begin + position / task.members.size();
    if (own == task.own.end) return kNoUnit;
    return own_axes_.OffsetAt(kA, own) +
           shared_axes_.OffsetAt(kA, task.members.begin + position % task.members.size());
  }
  Span<const BiasSums> bias_sums() const { return bias_sums_.span(); }
  // The task's copy of kDKey or kDValue; null if it writes the gradient itself.
  T* CopyOf(int gradient, const Task& task) const {
    if (bands_.count() == 1) return nullptr;
    return key_copies_[gradient - attention::kDKey] +
           task.band * call_.output(gradient).shape.elements();
  }

  void ZeroSums(Context& context) const {
    for (int b = 0; b < problem_.biases.size(); ++b) {
      const Tensor* dbias = call_.wanted_output(attention::kDBiases, b);
      if (dbias && problem_.biases[b].key_stride == 0) FillWithZeros(*dbias, context);
    }
    for (const BiasSums& sums : bias_sums_) {
      FillWithZeros({kSumType, {sums.copies(), sums.size}, sums.data}, context);
    }
  }

  void AddUpCopies(Context& context) const {
    for (const BiasSums& sums : bias_sums_) {
      if (sums.copies() > 1) Report(Route::kBiasCopies);
      if (!InPlace(sums)) SumCopies(sums.data, sums.copies(), sums.size, Gradient(sums), context);
    }
    for (int gradient : {attention::kDKey, attention::kDValue}) {
      const Tensor* target = call_.wanted_output(gradient);
      if (!target || bands_.count() == 1) continue;
      Report(Route::kKeyCopies);
      SumCopies(CopyOf(gradient, {}), bands_.count(), target->shape.elements(), *target, context);
    }
  }

 private:
  static constexpr DType kSumType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  // The most that the copies of one bias may take, unless there is only one.
  static constexpr int64_t kCopyBudget = (64 << 20) / sizeof(T);
  static constexpr int64_t kEnoughTasks = 32;

  const Tensor& Gradient(const BiasSums& sums) const {
    return call_.outputs[attention::kDBiases][sums.bias];
  }
  bool InPlace(const BiasSums& sums) const {
    return sums.copies() == 1 && Gradient(sums).dtype == kSumType;
  }

  // The axes of the units are the leading ones and then the key heads.
  Shape UnitShape() const { return problem_.leading.Append({problem_.key_heads}); }
  bool IsSharedOver(const BiasSums& sums, int axis) const {
    const attention::LogitTerm& bias = problem_.biases[sums.bias];
    return UnitShape()[axis] > 1 && bias.leading_strides.Append({bias.head_stride})[axis] == 0;
  }
  bool IsShared(const BiasSums& sums) const {
    for (int axis = 0; axis <= problem_.leading.rank(); ++axis) {
      if (IsSharedOver(sums, axis)) return true;
    }
    return false;
  }

  void SortAxes() {
    const Shape sizes = UnitShape();
    for (int axis = 0; axis < sizes.rank(); ++axis) {
      const bool shared = std::any_of(bias_sums_.begin(), bias_sums_.end(),
                                      [&](const BiasSums& s) { return IsSharedOver(s, axis); });
      (shared ? shared_axes_ : own_axes_).push_back({sizes[axis], {sizes.Strides()[axis]}});
    }
  }

  // Zeroing and adding up a copy must stay small beside the work that goes into it.
  void CutChunks() {
    constexpr int64_t kMinMembers = 4;
    int64_t chunks = Min(CeilDiv(kEnoughTasks, Max(1, own_axes_.extent())),
                         CeilDiv(shared_axes_.extent(), kMinMembers));
    for (const BiasSums& sums : bias_sums_) {
      if (IsShared(sums)) chunks = Min(chunks, kCopyBudget / Max(1, sums.size));
    }
    chunks_ = Partition::Into(shared_axes_.extent(), chunks);
    for (BiasSums& sums : bias_sums_) sums.chunks = IsShared(sums) ? chunks_.count() : 1;
  }

  void CutBands() {
    const auto is_shared = [&](const BiasSums& s) {
      return problem_.biases[s.bias].query_stride == 0;
    };
    const int64_t tasks = Max(1, own_axes_.extent() * chunks_.count());
    int64_t bands = Min(kEnoughTasks / tasks, problem_.queries / Max(256, 4 * problem_.keys));
    for (const BiasSums& sums : bias_sums_) {
      if (is_shared(sums)) bands = Min(bands, kCopyBudget / Max(1, sums.size * sums.chunks));
    }
    // Whole queries, since the heads of a group may share a row of a bias.
    bands_ =
        Partition::Into(Max(RowsOf(problem_), 1), bands, kBackwardStrip * Max(problem_.group, 1));
    for (BiasSums& sums : bias_sums_) sums.bands = is_shared(sums) ? bands_.count() : 1;
  }

  void TakeCopies(Arena& arena) {
    for (BiasSums& sums : bias_sums_) {
      sums.data =
          InPlace(sums) ? Gradient(sums).template as<T>() : arena.Take<T>(sums.copies(), sums.size);
    }
    for (int i = 0; i < 2 && bands_.count() > 1; ++i) {
      const Tensor* target = call_.wanted_output(attention::kDKey + i);
      if (target) key_copies_[i] = arena.Take<T>(bands_.count(), target->shape.elements());
    }
  }

  const Call& call_;
  const Problem& problem_;
  int workers_;
  InlineVector<BiasSums, attention::kMaxBiases> bias_sums_;
  Axes own_axes_, shared_axes_;
  Partition chunks_, bands_;
  T* key_copies_[2] = {};
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
