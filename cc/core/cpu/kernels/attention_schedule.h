// Who owns what in attention's backward pass, so that it needs no atomics.
//
// A task owns the dkey and dvalue of its units. Units that share a trained bias are cut into
// *chunks*, and each chunk sums the bias's gradient into a copy of its own. If that leaves too few
// tasks, the keys are *split* as well, and each split sums into its own copy of dquery. The cuts
// depend on the shapes alone and the copies are added in order, so threads change no bit.
#pragma once

#include "cc/core/cpu/kernels/attention_window.h"
#include "cc/core/cpu/kernels/streaming.h"

namespace tf_fused::cpu::TF_FUSED_ISA {

template <class T>
class BackwardSchedule {
 public:
  struct Task {
    Range own;  // Indices into the axes that no trained bias is shared over.
    int64_t chunk;
    int64_t split;
  };

  // The sums for one trained bias.
  struct BiasSums {
    int bias;
    int64_t size;
    int64_t copies;
    T* data;

    T* OfChunk(int64_t chunk) const { return data + (copies > 1 ? chunk * size : 0); }
  };

  BackwardSchedule(const Call& call, const Problem& problem, int64_t key_block, Arena& arena)
      : call_(call), problem_(problem) {
    for (int b = 0; b < problem.biases.size(); ++b) {
      // Softmax ignores a bias that is the same for all keys, so its gradient is zero.
      if (!call.wanted_output(attention::kDBiases, b) || problem.biases[b].key_stride == 0)
        continue;
      bias_sums_.push_back({b, problem.biases[b].tensor->shape.elements(), 1, nullptr});
    }
    SortAxes();
    owns_ = Partition::Into(own_axes_.extent(), 8 * kEnoughTasks);
    CutChunks(arena);
    SplitKeys(key_block, arena);
  }

  int64_t count() const { return owns_.count() * chunks_.count() * splits_.count(); }
  Task operator[](int64_t task) const {
    const int64_t rest = task / owns_.count();
    return {owns_[task % owns_.count()], rest % chunks_.count(), rest / chunks_.count()};
  }

  // The task's units, one after another, and then kNoUnit.
  int64_t Unit(const Task& task, int64_t position) const {
    const Range members = chunks_[task.chunk];
    const int64_t own = task.own.begin + position / members.size();
    if (own == task.own.end) return kNoUnit;
    return own_axes_.OffsetAt(kA, own) +
           shared_axes_.OffsetAt(kA, members.begin + position % members.size());
  }
  Range Keys(const Task& task) const {
    return {splits_[task.split].begin, Min(splits_[task.split].end, problem_.keys)};
  }
  Span<const BiasSums> bias_sums() const { return bias_sums_.span(); }
  // Null if the task writes dquery itself.
  T* DQueryCopy(const Task& task) const {
    return splits_.count() > 1 ? dquery_copies_ + task.split * query_size() : nullptr;
  }

  void ZeroSums(Context& context) const {
    for (int b = 0; b < problem_.biases.size(); ++b) {
      const Tensor* dbias = call_.wanted_output(attention::kDBiases, b);
      if (dbias && problem_.biases[b].key_stride == 0) FillWithZeros(*dbias, context);
    }
    for (const BiasSums& sums : bias_sums_) {
      FillWithZeros({kSumType, {sums.copies, sums.size}, sums.data}, context);
    }
  }

  void AddUpCopies(Context& context) const {
    for (const BiasSums& sums : bias_sums_) {
      if (!InPlace(sums)) SumCopies(sums.data, sums.copies, sums.size, Gradient(sums), context);
    }
    const Tensor* dquery = call_.wanted_output(attention::kDQuery);
    if (dquery && splits_.count() > 1) {
      SumCopies(dquery_copies_, splits_.count(), query_size(), *dquery, context);
    }
  }

 private:
  static constexpr DType kSumType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  // The most that the copies of one tensor may take, beyond the first.
  static constexpr int64_t kCopyBudget = (64 << 20) / sizeof(T);
  static constexpr int64_t kEnoughTasks = 16;

  int64_t query_size() const { return call_.input(attention::kQuery).shape.elements(); }
  const Tensor& Gradient(const BiasSums& sums) const {
    return call_.outputs[attention::kDBiases][sums.bias];
  }
  bool InPlace(const BiasSums& sums) const {
    return sums.copies == 1 && Gradient(sums).dtype == kSumType;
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

  void CutChunks(Arena& arena) {
    // Zeroing and adding up a copy must stay small beside the work that goes into it.
    constexpr int64_t kMinMembers = 4;
    int64_t chunks = Min(CeilDiv(2 * kEnoughTasks, Max(1, own_axes_.extent())),
                         CeilDiv(shared_axes_.extent(), kMinMembers));
    for (const BiasSums& sums : bias_sums_) {
      if (IsShared(sums)) chunks = Min(chunks, kCopyBudget / Max(1, sums.size));
    }
    chunks_ = Partition::Into(shared_axes_.extent(), chunks);
    for (BiasSums& sums : bias_sums_) {
      if (IsShared(sums)) sums.copies = chunks_.count();
      sums.data =
          InPlace(sums) ? Gradient(sums).template as<T>() : arena.Take<T>(sums.copies, sums.size);
    }
  }

  void SplitKeys(int64_t key_block, Arena& arena) {
    const int64_t tasks = Max(1, own_axes_.extent() * chunks_.count());
    // Either the copies are small, or they are no more than each thread's scratch would be.
    const int64_t affordable =
        Max(kCopyBudget / Max(1, query_size()), kEnoughTasks / Max(1, UnitsOf(problem_)));
    // Every split packs all the queries again, so it should have a few blocks of keys.
    const int64_t worthwhile = CeilDiv(problem_.keys, tasks > 1 ? 4 * key_block : key_block);
    splits_ =
        Partition::Into(Max(problem_.keys, 1),
                        Min(CeilDiv(kEnoughTasks, tasks), Min(affordable, worthwhile)), key_block);
    const bool copies = splits_.count() > 1 && call_.wanted_output(attention::kDQuery);
    dquery_copies_ = arena.Take<T>(copies ? splits_.count() : 0, query_size());
  }

  const Call& call_;
  const Problem& problem_;
  InlineVector<BiasSums, attention::kMaxBiases> bias_sums_;
  Axes own_axes_, shared_axes_;
  Partition owns_, chunks_, splits_;
  T* dquery_copies_ = nullptr;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA
