// Attention, backward, in one pass of five products. For each block of keys and strip of rows:
//
//   weights  = exp(logits(query @ key^T) - largest) / total
//   dlogits  = weights * (upstream @ value^T - sum(upstream * output))
//   dvalue^T += upstream^T @ weights
//   dkey^T   += query^T @ dlogits
//   dquery   += dlogits @ key
//
// Keeping dkey and dvalue transposed puts the keys along the vectors in four of the five, so that
// a small or odd head size wastes no lanes there.
#include "cc/core/cpu/kernels.h"
#include "cc/core/ops/attention/cpu/logits.h"
#include "cc/core/ops/attention/cpu/operands.h"
#include "cc/core/ops/attention/cpu/schedule.h"

namespace tf_fused::cpu::TF_FUSED_ISA {
namespace {

using namespace attention;

constexpr int64_t kStrip = kBackwardStrip;
constexpr int64_t kKeyBlock = kBackwardKeys;

// The queries or the upstream gradient of a unit, packed for a product over the features and for
// one over the rows. Only pairs need a second copy for that.
template <class Math>
class PackedRows {
 public:
  using Word = typename Math::Word;

  PackedRows(Arena& arena, int64_t rows, int64_t features)
      : by_row_(TakeMatrix<Word>(arena, rows, WordsFor<Math>(features))),
        by_feature_(kPairs ? TakeMatrix<Word>(arena, WordsFor<Math>(rows), features) : by_row_) {}

  void Pack(const Window<typename Math::Sum>& window, const Tensor& tensor) const {
    PackRows<Math>(window.RowsOf(tensor, false), by_row_);
    if (kPairs) PackPanels<Math>(window.RowsOf(tensor, true), by_feature_.AsPanels());
  }

  Matrix<Word> From(int64_t row) const { return by_row_.From(row); }
  Left<Word> TransposedFrom(int64_t row) const {
    return by_feature_.From(WordsFor<Math>(row)).AsLeftTransposed();
  }

 private:
  static constexpr bool kPairs = Math::kDepthPerWord == 2;
  Matrix<Word> by_row_, by_feature_;
};

template <class Math>
class Worker {
 public:
  using T = typename Math::Sum;
  using Word = typename Math::Word;
  using Schedule = BackwardSchedule<T>;

  Worker(const Call& call, const Problem& p, const Schedule& schedule,
         const typename Schedule::Tasks& tasks, Arena& arena)
      : call_(call),
        problem_(p),
        schedule_(schedule),
        tasks_(tasks),
        dquery_(tasks.sweep != Sweep::kAllButDQuery ? call.wanted_output(kDQuery) : nullptr),
        dkey_(tasks.sweep != Sweep::kDQuery ? call.wanted_output(kDKey) : nullptr),
        dvalue_(tasks.sweep != Sweep::kDQuery ? call.wanted_output(kDValue) : nullptr),
        trained_(tasks.sweep != Sweep::kDQuery ? schedule.bias_sums() : decltype(trained_)()),
        max_rows_(Min(tasks.rows.step, RowsOf(p))),
        window_(p, max_rows_, kKeyBlock, arena),
        row_terms_(arena.Take<RowTerms>(max_rows_)),
        queries_(arena, max_rows_, p.key_size),
        upstream_(arena, max_rows_, p.value_size),
        transposed_keys_(arena, kKeyBlock, p.key_size),
        transposed_values_(arena, kKeyBlock, p.value_size),
        keys_(arena, kKeyBlock, p.key_size),
        dquery_sums_(TakeMatrix<T>(arena, max_rows_, KeysAsDepth<Math>::SumColumns(p.key_size))),
        dkey_sums_(TakeMatrix<T>(arena, p.key_size, kKeyBlock)),
        dvalue_sums_(TakeMatrix<T>(arena, p.value_size, kKeyBlock)),
        products_(TakeMatrix<T>(arena, kStrip, kKeyBlock)),
        dweights_(TakeMatrix<T>(arena, kStrip, kKeyBlock)),
        paired_along_keys_(arena.Take<Word>(kRowsPerWord == 2 ? kStrip : 0, kKeyBlock / 2)),
        keep_scale_(static_cast<T>(1 / (1 - p.dropout_rate))),
        sums_means_(SizeOf(call.input(kQuery).dtype) == 2 && p.keys <= kKeyTile) {}

  void Run(int64_t index) {
    task_ = tasks_[index];
    // A task runs even without keys, to write the zero dquery.
    const Range keys = {task_.keys.begin, Min(task_.keys.end, problem_.keys)};
    const Range rows = {task_.rows.begin, Min(task_.rows.end, RowsOf(problem_))};
    const auto block_from = [&](int64_t key) { return Range{key, Min(key + kKeyBlock, keys.end)}; };
    for (int64_t i = 0, unit = schedule_.Unit(task_, 0), next; unit != kNoUnit; unit = next) {
      next = schedule_.Unit(task_, ++i);
      window_.SelectRows(unit, rows);
      PrepareRows();
      for (Range block = block_from(keys.begin); block.size() > 0; block = block_from(block.end)) {
        const bool last = block.end == keys.end;
        lookahead_.Clear();
        for (int input : {kKey, kValue}) {
          ExpectKeys(problem_, &call_.input(input), last ? next : unit,
                     block_from(last ? keys.begin : block.end), lookahead_);
        }
        for (const Tensor* out : {dkey_, dvalue_})
          ExpectKeys(problem_, out, unit, block, lookahead_);
        if (block.begin == keys.begin) ExpectInputRows({kQuery, kSavedOutput}, next, rows);
        if (last) {
          ExpectInputRows({kUpstream}, next, rows);
          ExpectRows(problem_, dquery_, unit, rows, lookahead_);
        }
        DifferentiateBlock(block);
      }
      if (dquery_) WriteDQuery();
    }
  }

 private:
  static constexpr int kRowsPerWord = Math::kDepthPerWord;

  struct RowTerms {
    T largest;
    T inverse_total;  // Zero for a row that sees no key.
    T mean_dweight;   // sum(weights * dweights), which equals sum(upstream * output).
  };

  bool needs_dlogits() const { return dquery_ || dkey_ || !trained_.empty(); }

  void ExpectInputRows(std::initializer_list<int> inputs, int64_t unit, Range rows) {
    for (int input : inputs) {
      ExpectRows(problem_, &call_.input(input), unit, rows, lookahead_);
    }
  }

  [[gnu::noinline]] void PrepareRows() {
    const int64_t size = problem_.value_size;
    WithOperandType<Math>(call_.input(kQuery).dtype, [&](auto tag) {
      using S = TF_FUSED_TYPE_OF(tag);
      for (int64_t row = 0; row < window_.rows(); ++row) {
        const int64_t token = window_.Token(row);
        const T* statistics = call_.input(kSavedStatistics).template as<T>() + 2 * token;
        const S* output = call_.input(kSavedOutput).template as<S>() + token * size;
        const S* upstream = call_.input(kUpstream).template as<S>() + token * size;
        Vec<T> dot = {};
        for (int64_t i = 0; i < size && !sums_means_; i += kLanes<T>) {
          dot = Fma(Load(output + i, size - i), Load(upstream + i, size - i), dot);
        }
        row_terms_[row] = {statistics[0], 1 / statistics[1], SumOfLanes(dot)};
        if (statistics[1] != 0) continue;
        row_terms_[row] = {};
        window_.HideRow(row);
      }
    });
    queries_.Pack(window_, call_.input(kQuery));
    upstream_.Pack(window_, call_.input(kUpstream));
    Zero(dquery_sums_, window_.rows());
  }

  void DifferentiateBlock(Range keys) {
    Zero(dkey_sums_, problem_.key_size);
    Zero(dvalue_sums_, problem_.value_size);
    if (window_.SelectKeys(keys)) {
      transposed_keys_.Pack(window_, call_.input(kKey));
      transposed_values_.Pack(window_, call_.input(kValue));
      if (dquery_) keys_.Pack(window_, call_.input(kKey), problem_.causal || problem_.mask.tensor);
      for (int64_t row = 0; row < window_.rows(); row += kStrip) {
        const Range strip = {row, Min(row + kStrip, window_.rows())};
        window_.ForEachVisibleRun(strip, [&](Range run) { DifferentiateStrip(strip, run); });
      }
    }
    if (dkey_) WriteTransposed(dkey_sums_, window_.scale(), kDKey);
    if (dvalue_) WriteTransposed(dvalue_sums_, keep_scale_, kDValue);
  }

  // Weights and dlogits take the place of what they come from. A word that pairs two rows goes to
  // the first of them.
  static Matrix<Word> PairedAcrossRows(Matrix<T> buffer) {
    return {reinterpret_cast<Word*>(buffer.data), kRowsPerWord * buffer.row_stride};
  }
  Matrix<Word> DLogitsAlongKeys() const {
    if constexpr (kRowsPerWord == 1) {
      return dweights_;
    } else {
      return {paired_along_keys_, kKeyBlock / 2};
    }
  }

  void DifferentiateStrip(Range strip, Range run) {
    const int64_t rows = strip.size();
    transposed_keys_.Multiply(queries_.From(strip.begin), rows, run, products_);
    if (needs_dlogits()) {
      transposed_values_.Multiply(upstream_.From(strip.begin), rows, run, dweights_);
    }
    WithRowLogits<Math>(problem_,
                        [&](auto tag) { DifferentiateSoftmax<TF_FUSED_TYPE_OF(tag)>(strip, run); });
    if (dvalue_) {
      MultiplyPacked<Math>(upstream_.TransposedFrom(strip.begin),
                           PairedAcrossRows(products_).AsPanels(), dvalue_sums_.From(0, run.begin),
                           problem_.value_size, run.size(), WordsFor<Math>(rows), Into::kAdd);
    }
    if (dkey_) {
      MultiplyPacked<Math>(queries_.TransposedFrom(strip.begin),
                           PairedAcrossRows(dweights_).AsPanels(), dkey_sums_.From(0, run.begin),
                           problem_.key_size, run.size(), WordsFor<Math>(rows), Into::kAdd);
    }
    if (dquery_) keys_.MultiplyAdd(DLogitsAlongKeys(), rows, run, dquery_sums_.From(strip.begin));
  }

  template <class Logits>
  [[gnu::noinline]] void DifferentiateSoftmax(Range strip, Range run) {
    for (int64_t line = 0; line < strip.size(); ++line) {
      lookahead_.Step();
      if (sums_means_) SumMeanDWeight<Logits>(strip.begin + line, line, run);
      DifferentiateRow<Logits>(strip.begin + line, line, run);
    }
    if constexpr (kRowsPerWord == 2) {
      // A last row without a partner is paired with zeros.
      for (T* row : {products_.row(strip.size() - 1), dweights_.row(strip.size() - 1)}) {
        for (int64_t i = 0; i < run.size() && strip.size() % 2; i += kLanes<T>) {
          StoreBits(row + i, Math::PairAcross(Load(row + i), Vec<T>{}));
        }
      }
    }
  }

  template <class Logits>
  TF_FUSED_INLINE static void Weigh(const Logits& logits, const RowTerms& terms, int64_t key,
                                    const T* products, Chunk<T>& weights) {
    logits.Compute(key, products, weights);
    TF_FUSED_UNROLL
    for (Vec<T>& x : weights) x = Exp<Math::kPrecision>(x - terms.largest) * terms.inverse_total;
  }

  // `run` holds all of the row's keys.
  template <class Logits>
  [[gnu::noinline]] void SumMeanDWeight(int64_t row, int64_t line, Range run) const {
    Report(Route::kMeansFromWeights);
    const Logits logits(window_, row);
    Vec<T> sum = {};
    for (int64_t i = 0, key = run.begin; key < run.end; i += kChunkKeys<T>, key += kChunkKeys<T>) {
      Chunk<T> terms;
      Weigh(logits, row_terms_[row], key, products_.row(line) + i, terms);
      TF_FUSED_UNROLL
      for (int v = 0; v < kChunkVectors; ++v) {
        terms[v] *= Load(dweights_.row(line) + i + v * kLanes<T>);
        if (window_.drops()) {
          terms[v] = KeptByDropout(window_, row, key + v * kLanes<T>) ? terms[v] : 0;
        }
      }
      logits.Hide(key, 0, terms);
      sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
    }
    row_terms_[row].mean_dweight = SumOfLanes(sum) * keep_scale_;
  }

  template <class Logits>
  TF_FUSED_INLINE void DifferentiateRow(int64_t row, int64_t line, Range run) const {
    const Logits logits(window_, row);
    const RowTerms terms = row_terms_[row];
    const bool drops = window_.drops();
    const auto trained = trained_;
    const auto dbias_row = [&](int i) {
      return trained[i].Of(task_) + window_.BiasOffset(row, trained[i].bias);
    };
    T* const first_dbias = trained.empty() ? nullptr : dbias_row(0);
    T* const products = products_.row(line);
    T* const dweights = dweights_.row(line);
    Word* const along_keys = DLogitsAlongKeys().row(line);
    const int64_t keys = window_.keys().size();
    const BiasAhead<T> ahead(window_, row + kStrip, run.begin);

    for (int64_t i = 0, key = run.begin; key < run.end; i += kChunkKeys<T>, key += kChunkKeys<T>) {
      Chunk<T> weights, dlogits;
      ahead.Prefetch(i);
      Weigh(logits, terms, key, products + i, weights);
      const auto finish = [&](bool with_dropout) TF_FUSED_LAMBDA {
        TF_FUSED_UNROLL
        for (int v = 0; v < kChunkVectors; ++v) {
          const Vec<T> weight = weights[v];
          Vec<T> dweight = Load(dweights + i + v * kLanes<T>);
          if (with_dropout) {
            const auto kept = KeptByDropout(window_, row, key + v * kLanes<T>);
            weights[v] = kept ? weight : 0;
            dweight = kept ? dweight * keep_scale_ : 0;
          }
          dlogits[v] = weight * (dweight - terms.mean_dweight);
        }
      };
      drops ? finish(true) : finish(false);
      logits.Hide(key, 0, dlogits);
      for (int t = 0; t < trained.size(); ++t) {
        T* dbias = (t == 0 ? first_dbias : dbias_row(t)) + key;
        ForEachVectorOfChunk<T>(keys - key, [&](int v, int64_t lanes) TF_FUSED_LAMBDA {
          Store(dbias + v * kLanes<T>, Load(dbias + v * kLanes<T>, lanes) + dlogits[v], lanes);
        });
      }
      if constexpr (kRowsPerWord == 2) StoreAlongKeys<Math>(along_keys, i, dlogits);
      StoreAcrossRows(products + i, line, weights);
      StoreAcrossRows(dweights + i, line, dlogits);
    }
  }

  // With pairs, an even line waits in its own place for the odd one below it.
  TF_FUSED_INLINE static void StoreAcrossRows(T* to, int64_t line, const Chunk<T>& chunk) {
    if constexpr (kRowsPerWord == 2) {
      if (line % 2) {
        T* above = to - PaddedStride<T>(kKeyBlock);
        TF_FUSED_UNROLL
        for (int v = 0; v < kChunkVectors; ++v, above += kLanes<T>) {
          StoreBits(above, Math::PairAcross(Load(above), chunk[v]));
        }
        return;
      }
    }
    StoreAlongKeys<PlainMath<T>>(to, 0, chunk);
  }

  // gradient[key, feature] = factor * sums[feature, key], and exactly zero for a key unseen.
  void WriteTransposed(Matrix<T> sums, T factor, int gradient) const {
    constexpr int kCount = kLanes<T>;
    const Tensor& target = call_.output(gradient);
    const int64_t size = target.shape.dim(-1);
    const int64_t keys = window_.keys().size();
    const int64_t key_stride = problem_.key_heads * size;
    T* const copy = schedule_.CopyOf(gradient, task_);
    const DType dtype = copy ? AccumulatorOf(target.dtype) : target.dtype;
    WithStorageTypeOf<T>(dtype, [&](auto tag) {
      auto* data = static_cast<TF_FUSED_TYPE_OF(tag)*>(copy ? copy : target.data);
      for (int64_t key = 0; key < keys; key += kCount) {
        auto* rows = data + window_.KeyToken(key) * size;
        const uint64_t seen = window_.SeenFrom(key);
        for (int64_t feature = 0; feature < size; feature += kCount) {
          Vec<T> square[kCount];
          TF_FUSED_UNROLL
          for (int i = 0; i < kCount; ++i) {
            square[i] = SelectByBits(
                seen, Load(sums.row(Min(feature + i, size - 1)) + key) * factor, Vec<T>{});
          }
          Transpose(square);
          for (int i = 0; i < Min(kCount, keys - key); ++i) {
            Store(rows + i * key_stride + feature, square[i], size - feature);
          }
        }
      }
    });
  }

  [[gnu::noinline]] void WriteDQuery() const {
    WithOperandType<Math>(dquery_->dtype, [&](auto tag) {
      for (int64_t row = 0; row < window_.rows(); ++row) {
        keys_.StoreSums(
            row_terms_[row].inverse_total == 0 ? nullptr : dquery_sums_.row(row), window_.scale(),
            dquery_->as<TF_FUSED_TYPE_OF(tag)>() + window_.Token(row) * problem_.key_size);
      }
    });
  }

  const Call& call_;
  const Problem& problem_;
  const Schedule& schedule_;
  const typename Schedule::Tasks& tasks_;
  const Tensor *dquery_, *dkey_, *dvalue_;
  Span<const typename Schedule::BiasSums> trained_;
  int64_t max_rows_;
  Window<T> window_;
  RowTerms* row_terms_;
  PackedRows<Math> queries_, upstream_;
  KeysAsColumns<Math> transposed_keys_, transposed_values_;
  KeysAsDepth<Math> keys_;
  Matrix<T> dquery_sums_, dkey_sums_, dvalue_sums_;
  Matrix<T> products_, dweights_;
  Word* paired_along_keys_;
  T keep_scale_;
  // Over few keys an output is as large as a value, and in a half type its rounding would be the
  // gradients' largest error. So mean_dweight then comes from the weights, in one more pass.
  bool sums_means_;
  Lookahead lookahead_;
  typename Schedule::Task task_ = {};
};

}  // namespace

Status RunAttentionGrad(const Call& call, Context& context) {
  if (call.input(kUpstream).shape.elements() == 0) return ZeroOutputs(call, context);
  const Problem problem(call);
  WithMath(call.input(kQuery).dtype, [&](auto math) {
    using Math = decltype(math);
    const int workers = context.WorkersFor(2.5 * ForwardCycles(problem));
    const BackwardSchedule<typename Math::Sum> schedule(call, problem, workers, context.arena);
    schedule.ZeroSums(context);
    for (const auto& tasks : schedule.Sweeps()) {
      context.ParallelForWithScratch(tasks.count(), workers, [&](Arena& arena) {
        return Worker<Math>(call, problem, schedule, tasks, arena);
      });
    }
    schedule.AddUpCopies(context);
  });
  return {};
}

}  // namespace tf_fused::cpu::TF_FUSED_ISA
