// Computes the forward pass's tiles with the rows along the vectors.
#include "cc/core/ops/attention/cpu/forward/query_lanes.h"

#include "cc/core/ops/attention/cpu/register_tiles.h"
#include "cc/core/ops/attention/cpu/squares.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {
namespace {

// The epilogue (see ../register_tiles.h) that turns products into logits and stores them. It adds
// the terms in the same order as Addends, and tracks each row's largest logit.
template <class T>
struct StoreLogits {
  static constexpr bool kIsShort = false;
  static constexpr int kStrip = kPanelWidth<PlainMath<T>>;

  T scale;
  const T* of_keys;
  typename TransposedTerms<T>::Planes of_rows;
  T *logits, *largest;

  template <int kKeys, int kVectors>
  TF_FUSED_INLINE void operator()(Vec<T> (&sums)[kKeys][kVectors], int64_t key, int64_t) const {
    // The usual case of one term has its own code, with no loop between the keys' loads.
    if (of_rows.count == 1) return Finish(sums, key, std::integral_constant<int, 1>());
    Finish(sums, key, of_rows.count);
  }

  template <int kKeys, int kVectors, class Count>
  TF_FUSED_INLINE void Finish(Vec<T> (&sums)[kKeys][kVectors], int64_t key, Count count) const {
    const T* term = of_rows.data + key * count * kStrip;
    T* const to = logits + key * kStrip;
    TF_FUSED_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      Vec<T> terms[kVectors];
      TF_FUSED_UNROLL
      for (Vec<T>& each : terms) each = Splat(of_keys[key + k]);
      for (int t = 0; t < count; ++t, term += kStrip) {
        TF_FUSED_UNROLL
        for (int v = 0; v < kVectors; ++v) terms[v] += Load(term + v * kLanes<T>);
      }
      TF_FUSED_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[k][v] = Fma(sums[k][v], Splat(scale), terms[v]);
        Store(to + k * kStrip + v * kLanes<T>, sums[k][v]);
      }
    }
    TF_FUSED_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec<T> most = Load(largest + v * kLanes<T>);
      TF_FUSED_UNROLL
      for (int k = 0; k < kKeys; ++k) most = Larger(sums[k][v], most);
      Store(largest + v * kLanes<T>, most);
    }
  }
};

}  // namespace

template <class T>
QueryLanes<T>::QueryLanes(const Call& call, const ForwardSchedule& schedule, const Parts& parts,
                          Arena& arena)
    : parts_(parts),
      query_(call.input(kQuery)),
      key_size_(parts.rows.problem().key_size),
      value_size_(parts.rows.problem().value_size),
      terms_(parts.rows, parts.terms, schedule, arena),
      keys_(parts.rows, call.input(kKey), schedule.blocks.step, arena),
      values_(parts.rows, call.input(kValue), schedule.blocks.step, arena),
      queries_(arena.Take<T>(RoundUp(parts.rows.capacity(), kStrip), key_size_)),
      sums_(arena.Take<T>(RoundUp(parts.rows.capacity(), kStrip), value_size_)),
      has_sums_(arena.Take<bool>(CeilDiv(parts.rows.capacity(), kStrip))),
      logits_{arena.Take<T>(kWord, kStrip), kStrip},
      sights_(arena.Take<Bits>(kWord / kBits, kStrip)) {}

template <class T>
void QueryLanes<T>::SelectRows(bool has_new_terms) {
  Report(Route::kQueryLanes);
  if (has_new_terms) terms_.Forget();
  const int64_t size = key_size_, rows = parts_.rows.count();
  WithOperandType<Math>(query_.dtype, [&](auto tag) {
    const auto* const query = query_.as<TF_FUSED_TYPE_OF(tag)>();
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      const Rows::Row* const table = &parts_.rows[row];
      ReadTransposed([=](int64_t i) { return query + table[i].token * size; }, rows - row, size,
                     LinesOf(queries_, size, row));
    }
  });
}

template <class T>
void QueryLanes<T>::SelectKeys(Range keys, T finite_factor) {
  keys_.Select(keys);
  values_.Select(keys, finite_factor);
}

template <class T>
void QueryLanes<T>::AttendTo(const Tile& tile, const TileWork<T>&) {
  const auto terms = terms_.Of(tile);
  for (int64_t key = tile.keys.begin, end; key < tile.keys.end; key = end) {
    end = Min(RoundUp(key + 1, kWord), tile.keys.end);
    const Tile word =
        tile.whole ? Tile{tile.rows, {key, end}, true} : ReadSights(tile.rows, {key, end});
    if (!word.hidden()) AttendToWord(word, key, terms.From(word.keys.begin - tile.keys.begin));
  }
}

// Fills `sights_` for one word of keys, and returns the tile of those keys that any row sees.
template <class T>
Tile QueryLanes<T>::ReadSights(Range rows, Range keys) {
  uint64_t any = 0, all = ~uint64_t{0};
  for (int64_t line = 0; line < rows.size(); ++line) {
    const uint64_t bits = parts_.visible.BitsFrom(rows.begin + line, keys.begin);
    any |= bits, all &= bits;
    for (int i = 0; i < kWord / kBits; ++i)
      sights_[i * kStrip + line] = static_cast<Bits>(bits >> i * kBits);
  }
  any &= LowBits(keys.size());
  if (!any) return {};
  const Range seen = {__builtin_ctzll(any), 64 - __builtin_clzll(any)};
  return {rows,
          {keys.begin + seen.begin, keys.begin + seen.end},
          __builtin_popcountll(all & any) == seen.size()};
}

// Takes one word of keys through both products and the softmax. `first_key` is the key that bit 0
// of `sights_` stands for.
template <class T>
void QueryLanes<T>::AttendToWord(const Tile& word, int64_t first_key,
                                 typename TransposedTerms<T>::Planes terms) {
  const int64_t first_row = word.rows.begin, rows = word.rows.size();
  alignas(kVectorBytes) T largest[kStrip];
  std::fill_n(largest, kStrip, -kInfinity<T>);
  MultiplyInTiles(
      Factors<Math>{keys_.From(word.keys.begin).AsLeft(),
                    LinesOf(queries_, key_size_, first_row).AsPanels(), word.keys.size(), rows,
                    key_size_},
      StoreLogits<T>{static_cast<T>(parts_.rows.problem().scale),
                     parts_.terms.SharedFrom(word.keys.begin), terms, logits_.data, largest},
      parts_.lookahead);
  if (!word.whole) Hide(word, first_key, largest);

  const Matrix<T> sums = LinesOf(sums_, value_size_, first_row);
  const bool adds = std::exchange(has_sums_[first_row / kStrip], true);
  parts_.softmax.AbsorbTransposed(word, largest, logits_, sums, adds ? value_size_ : 0);
  parts_.dropout.DropTransposed(word, logits_);
  TileProduct<Math>{values_.From(word.keys.begin).AsLeftTransposed(),
                    logits_.AsPanels(),
                    sums,
                    value_size_,
                    rows,
                    word.keys.size(),
                    adds ? Into::kAdd : Into::kOverwrite}
      .Run(parts_.lookahead);
}

// Puts -inf wherever a row does not see a key, and finds the largest logits again.
template <class T>
void QueryLanes<T>::Hide(const Tile& word, int64_t first_key, T* largest) const {
  Report(Route::kPartialWords);
  const Matrix<T> logits = logits_;
  const Bits* const sights = sights_;
  for (int64_t row = 0; row < word.rows.size(); row += kLanes<T>) {
    Vec<T> most = Splat(-kInfinity<T>);
    for (int64_t line = 0, lines = word.keys.size(); line < lines; ++line) {
      const uint64_t bit = word.keys.begin - first_key + line;
      const auto sight = LoadBits<Vec<Bits>>(sights + bit / kBits * kStrip + row);
      const auto is_seen = (sight & static_cast<Bits>(uint64_t{1} << bit % kBits)) != 0;
      const Vec<T> logit = is_seen ? Load(logits.row(line) + row) : -kInfinity<T>;
      Store(logits.row(line) + row, logit);
      most = Larger(logit, most);
    }
    Store(largest + row, most);
  }
}

template <class T>
bool QueryLanes<T>::Write(const T factor, void* output, DType dtype) const {
  const int64_t size = value_size_, rows = parts_.rows.count();
  bool finite = true;
  WithOperandType<Math>(dtype, [&](auto tag) {
    auto* const tensor = static_cast<TF_FUSED_TYPE_OF(tag)*>(output);
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      const Vec<T> totals = parts_.softmax.TotalsFrom(row), factors = factor / totals;
      const auto has_weights = totals != 0 && LaneIndices<Vec<T>>() < static_cast<T>(rows - row);
      const Matrix<T> sums = LinesOf(sums_, size, row);
      const Rows::Row* const table = &parts_.rows[row];
      Vec<T> probe = {};
      const auto mean = [&](int64_t feature) TF_FUSED_LAMBDA {
        const Vec<T> sum = Load(sums.row(feature));
        probe += Probe(sum);
        return has_weights ? sum * factors : 0;
      };
      WriteTransposed<T>(mean, rows - row, size,
                         [=](int64_t i) { return tensor + table[i].token * size; });
      finite &= SumOfLanes(has_weights ? probe : 0) == 0;
    }
  });
  return finite;
}

template <class T>
void QueryLanes<T>::Finish() const {
  for (int64_t row = 0; row < parts_.rows.count(); row += kStrip) {
    if (!has_sums_[row / kStrip]) Zero(LinesOf(sums_, value_size_, row), value_size_);
  }
}

template <class T>
void QueryLanes<T>::Settle() const {
  const Matrix<T> to = parts_.softmax.sums();
  const int64_t rows = parts_.rows.count();
  Zero(to, rows);
  for (int64_t row = 0; row < rows; row += kLanes<T>) {
    const Matrix<T> sums = LinesOf(sums_, value_size_, row);
    WriteTransposed<T>([=](int64_t feature) { return Load(sums.row(feature)); }, rows - row,
                       value_size_, [=](int64_t i) { return to.row(row + i); });
  }
}

#if !defined(TF_FUSED_EXTENDS)
template class QueryLanes<float>;
template class QueryLanes<double>;
#endif

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
