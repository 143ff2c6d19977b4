// The dots route, which computes each element of the result as one dot product, with vectors along
// the sum.
#include "cc/core/cpu/matmul/engine.h"
#include "cc/core/cpu/matmul/thin/unpacked.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

// Returns a vector whose lanes add up to the dot product of `size` elements of a and b.
template <class S>
TF_FUSED_INLINE Vec<ComputeType<S>> DotOfLanes(const Stretch<S>& a, const Stretch<S>& b,
                                               int64_t size) {
  constexpr int kCount = kLanes<ComputeType<S>>;
  constexpr int kAhead = 2048 / sizeof(S);
  Vec<ComputeType<S>> sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kCount <= size; i += 4 * kCount) {
    TF_FUSED_UNROLL
    for (int v = 0; v < 4; ++v) {
      a.Prefetch(i + v * kCount + kAhead);
      b.Prefetch(i + v * kCount + kAhead);
      sums[v] = Fma(a.At(i + v * kCount, kCount), b.At(i + v * kCount, kCount), sums[v]);
    }
  }
  for (; i < size; i += kCount) sums[0] = Fma(a.At(i, size - i), b.At(i, size - i), sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The plan of one product, and the code that runs it. Vectors run along `inner_`, the innermost
// loop of the sum. Each index of the sum's other loops, `outer_`, is called a line.
template <class S>
class Dots {
 public:
  using T = ComputeType<S>;

  Dots(const Product& product, DType dtype, Context& context)
      : product_(product),
        dtype_(dtype),
        results_(InReadingOrder(product.loops)),
        inner_(product.loops.depth.back()),
        outer_(WithoutLast(product.loops.depth)),
        transposes_(NeedsTransposing(inner_)),
        lines_{outer_.extent(), transposes_ ? kGroup : 1},
        stretches_(Stretches(inner_)),
        depth_(product.loops.depth.extent()),
        tasks_{results_.extent(), Clamp(kTaskSize / depth_, 12, 16 * kGroup)},
        split_(product, dtype, lines_.count() * stretches_.count(), tasks_.count(), context.arena) {
  }

  void Run(Context& context) const {
    if (transposes_) Report(Route::kTransposedDots);
    const int workers = WorkersToWrite(context, WorkOf(product_.loops), dtype_);
    context.ParallelForWithScratch(
        tasks_.count() * split_.pieces.count(), workers, [&](Arena& arena) {
          return Task{[&, tiles = Tiles<T>(arena, transposes_)](int64_t task) mutable {
            const Range own = tasks_[task % tasks_.count()];
            // Long sums take few results at a time, so that each operand is read in a few streams.
            const int64_t group = depth_ > stretches_.step ? 6 : kGroup;
            for (int64_t first = own.begin; first < own.end; first += group) {
              SumGroup({first, Min(first + group, own.end)}, task / tasks_.count(), tiles);
            }
          }};
        });
    split_.Finish(context);
  }

 private:
  // Returns the result's loops in the order in which they lie in the larger operand, so that this
  // operand is read from end to end.
  static Axes InReadingOrder(const Contraction& loops) {
    const Operand large = loops.rows.extent() >= loops.columns.extent() ? kA : kB;
    Axes axes = ResultLoops(loops);
    for (int i = 1; i < axes.size(); ++i) {
      for (int j = i; j > 0 && axes[j - 1].stride[large] < axes[j].stride[large]; --j) {
        std::swap(axes[j - 1], axes[j]);
      }
    }
    return axes;
  }

  static Axes WithoutLast(Axes axes) {
    axes.pop_back();
    return axes;
  }

  // Computes one piece of the sum for a group of results, and writes it.
  void SumGroup(Range group, int64_t piece, Tiles<T>& tiles) const {
    const Offsets offsets(results_, group);
    T sums[kGroup + kLanes<T>] = {};
    for (int64_t step = split_.pieces[piece].begin; step < split_.pieces[piece].end; ++step) {
      const Range stretch = stretches_[step % stretches_.count()];
      const Range lines = lines_[step / stretches_.count()];
      const auto start = [&](Operand x) {
        return stretch.begin * inner_.stride[x] + outer_.OffsetAt(x, lines.begin);
      };
      const int64_t a_start = start(kA), b_start = start(kB);
      for (int64_t i = 0; i < group.size(); ++i) {
        const S* a_data = static_cast<const S*>(product_.a) + offsets.of[kA][i];
        const S* b_data = static_cast<const S*>(product_.b) + offsets.of[kB][i];
        Vec<T> lanes = {};
        if (transposes_) {
          tiles.Fill(a_data, b_data, dtype_, outer_, lines, inner_, stretch);
          for (int64_t line = 0; line < lines.size(); ++line) {
            Stretch<T> a, b;
            tiles.Aim(line, a, b);
            lanes += DotOfLanes(a, b, stretch.size());
          }
        } else {
          Stretch<S> a, b;
          a.Aim(a_data + a_start, inner_.stride[kA] == 0);
          b.Aim(b_data + b_start, inner_.stride[kB] == 0);
          lanes = DotOfLanes(a, b, stretch.size());
        }
        sums[i] += SumOfLanes(lanes);
      }
    }
    T* const copy = split_.CopyFor(piece);
    if (copy || product_.has_epilogue()) {
      for (int64_t i = 0; i < group.size(); ++i) {
        const int64_t offset = offsets.of[kC][i];
        copy ? void(copy[offset] = sums[i]) : WriteRun(sums + i, product_, dtype_, offset, 1);
      }
      return;
    }
    S rounded[kGroup];
    for (int64_t i = 0; i < group.size(); i += kLanes<T>) Store(rounded + i, Load(sums + i));
    for (int64_t i = 0; i < group.size(); ++i) {
      static_cast<S*>(product_.c)[offsets.of[kC][i]] = rounded[i];
    }
  }

  const Product& product_;
  DType dtype_;
  Axes results_;
  Axis inner_;
  Axes outer_;
  bool transposes_;
  Partition lines_, stretches_;
  int64_t depth_;
  Partition tasks_;
  SplitSum<T> split_;
};

}  // namespace

void MultiplyByDots(const Product& product, DType dtype, Context& context) {
  const Arena::Scope scope(context.arena);
  WithStorageType(
      dtype, [&](auto tag) { Dots<TF_FUSED_TYPE_OF(tag)>(product, dtype, context).Run(context); });
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
