// The logit terms, which turn the product of a query and a key into a logit. The forward and the
// backward pass both use this code, so they compute the same logits bit for bit.
//
//   logit = cap(scale * product) + (((first bias + second) + ...) + the relative bias)
#pragma once

#include "cc/core/ops/attention/cpu/rows.h"
#include "cc/core/ops/attention/cpu/tile_product.h"

namespace tf_fused::cpu::TF_FUSED_ISA::attending {

// Maps one row's keys, counted from the first of them, to the table of a relative bias. The keys of
// `inside` use consecutive entries from `entry` on. Keys before them use the table's first entry,
// and keys after them its last.
struct RelativeRow {
  RelativeRow(const Distances& distances, int64_t table_size, int64_t query, Range keys) {
    const int64_t first = distances.Unclipped(query, keys.begin);
    inside = {Clamp(-first, 0, keys.size()), Clamp(table_size - first, 0, keys.size())};
    entry = distances.Entry(query, keys.begin);
  }

  Range inside;
  int64_t entry;
};

// Gathers the terms of each tile. Call SelectRows for each band, SelectKeys for each block, and
// Compute for each tile.
template <class T>
class LogitTerms {
 public:
  LogitTerms(const Rows& rows, Terms terms, int64_t max_strip, int64_t max_block, Arena& arena)
      : rows_(rows),
        problem_(rows.problem()),
        caps_(terms == Terms::kOwn && problem_.soft_cap > 0),
        has_table_(terms == Terms::kOwn && problem_.table_size > 0),
        shared_sum_(arena.Take<T>(RoundUp(max_block, kLanes<T>))),
        zeros_(arena.Take<T>(caps() ? RoundUp(max_block, kLanes<T>) : 0)),
        relative_(TakeMatrix<T>(arena, has_table_ ? max_strip : 0, max_block + kLanes<T>)) {
    ForEachBias(problem_, terms, [&](const LogitTerm& bias, bool is_shared) {
      if (is_shared) {
        shared_.push_back({&bias});
      } else {
        per_row_.push_back({&bias, TakeMatrix<T>(arena, max_strip, max_block)});
        of_rows_.push_back({arena.Take<const T*>(max_strip)});
      }
    });
    if (has_table_) of_rows_.push_back({arena.Take<const T*>(max_strip)});
  }

  bool caps() const { return caps_; }
  // How many terms differ from row to row.
  int count_of_rows() const { return of_rows_.size(); }

  void SelectRows() {
    for (auto* biases : {&shared_, &per_row_}) {
      for (Bias& bias : *biases) bias.entry = problem_.BatchOffset(*bias.term, rows_.band().batch);
    }
  }

  // Sums the biases that all rows share, for these keys.
  void SelectKeys(Range keys) {
    first_key_ = keys.begin;
    T* const sum = shared_sum_;
    for (int64_t i = 0; i < keys.size(); i += kLanes<T>) Store(sum + i, Vec<T>{});
    for (int64_t i = 0; caps() && i < keys.size(); i += kLanes<T>) Store(zeros_ + i, Vec<T>{});
    for (const Bias& bias : shared_) {
      ReadRow(bias, 0, keys, 0, [=](int64_t i, Vec<T> x) { Store(sum + i, Load(sum + i) + x); });
    }
  }

  // The sum of the terms that all rows share, starting at `key`, which must be a selected key.
  const T* SharedFrom(int64_t key) const { return shared_sum_ + key - first_key_; }
  // Returns where a tile's other terms lie. The result is valid until the next call.
  Span<const typename Addends<T>::OfRows> LocateRows(const Tile& tile) {
    for (int i = 0; i < per_row_.size(); ++i) Locate(per_row_[i], tile, of_rows_[i]);
    if (has_table_) SpellOutRelativeBias(tile, of_rows_.back().starts);
    return of_rows_.span();
  }

  // Computes a tile's logits. multiply(addends) must compute the tile's products, apply `addends`,
  // and store the result in `logits`. With a soft cap, `slopes` receives the cap's derivative,
  // unless it is null.
  template <class Multiply>
  void Compute(const Tile& tile, Matrix<T> logits, Matrix<T> slopes, const Multiply& multiply) {
    LocateRows(tile);
    const T* shared = SharedFrom(tile.keys.begin);
    if (!caps()) return multiply({static_cast<T>(problem_.scale), shared, of_rows_.span()});
    multiply({static_cast<T>(problem_.scale / problem_.soft_cap), zeros_});
    Cap(tile, {static_cast<T>(problem_.soft_cap), shared, of_rows_.span()}, logits, slopes);
  }

  // Takes the gradient of the logits back through the soft cap.
  [[gnu::noinline]] static void Uncap(const Tile tile, Matrix<T> slopes, Matrix<T> dlogits) {
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      for (int64_t i = 0; i < tile.keys.size(); i += kLanes<T>) {
        Store(dlogits.row(line) + i, Load(dlogits.row(line) + i) * Load(slopes.row(line) + i));
      }
    }
  }

 private:
  struct Bias {
    const LogitTerm* term;
    // Room for the bias's rows of a tile, for when they cannot be read in place.
    Matrix<T> copy;
    int64_t entry;  // Where the band's batch entry starts.
  };

  [[gnu::noinline]] static void Cap(const Tile tile, const Addends<T> addends, Matrix<T> logits,
                                    Matrix<T> slopes) {
    Report(Route::kSoftCap);
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      for (int64_t i = 0; i < tile.keys.size(); i += kLanes<T>) {
        const Vec<T> tanh = Tanh<Precision::kFull>(Load(logits.row(line) + i));
        if (slopes.data) Store(slopes.row(line) + i, Fma(-tanh, tanh, Splat(T{1})));
        Vec<T> logit[1][1] = {{tanh}};
        addends.AddTo(logit, line, i);
        Store(logits.row(line) + i, logit[0][0]);
      }
    }
  }

  // Writes out the relative bias for each row and key of a tile, and points `starts` at the rows.
  [[gnu::noinline]] void SpellOutRelativeBias(const Tile tile, const T** starts) const {
    Report(Route::kRelativeBias);
    const LogitTerm& term = problem_.relative_bias;
    const int64_t size = problem_.table_size, batch = rows_.band().batch;
    const Distances distances = problem_.DistancesOf(batch);
    WithStorageTypeOf<T>(term.tensor->dtype, [&](auto tag) {
      const auto* tables =
          term.tensor->as<TF_FUSED_TYPE_OF(tag)>() + problem_.BatchOffset(term, batch);
      for (int64_t line = 0; line < tile.rows.size(); ++line) {
        const Rows::Row row = rows_[tile.rows.begin + line];
        const auto* table = tables + row.head * term.head_stride;
        const RelativeRow place(distances, size, row.query, tile.keys);
        const Vec<T> before = Splat(LoadScalar<T>(table)),
                     after = Splat(LoadScalar<T>(table + size - 1));
        T* const to = relative_.row(line);
        // Whole vectors may run past the end of a part, and the next part then overwrites the
        // excess.
        for (int64_t i = 0; i < place.inside.begin; i += kLanes<T>) Store(to + i, before);
        ForEachVector<T>(place.inside.size(), [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
          Store(to + place.inside.begin + i, LoadAs<T>(table + place.entry + i, count));
        });
        for (int64_t i = place.inside.end; i < tile.keys.size(); i += kLanes<T>)
          Store(to + i, after);
        starts[line] = to;
      }
    });
  }

  // Points `located` at the bias's rows for a tile, and copies those that cannot be read in place.
  [[gnu::noinline]] void Locate(const Bias& bias, const Tile tile,
                                typename Addends<T>::OfRows& located) const {
    const Tensor& tensor = *bias.term->tensor;
    // A bias with a row for each query is seldom in L2. It is prefetched one strip ahead if it is
    // copied, and two register tiles ahead if it is read in place.
    const int64_t queries = rows_[tile.rows.end - 1].query - rows_[tile.rows.begin].query + 1;
    const int64_t ahead = queries * bias.term->query_stride;
    const bool fits = SizeOf(tensor.dtype) == sizeof(T) && bias.term->key_stride;
    // A row is read in whole vectors, which may run into the next row but not past the tensor.
    const int64_t last_start =
        tensor.shape.elements() - tile.keys.begin - RoundUp(tile.keys.size(), kLanes<T>);
    Report(fits ? Route::kBiasInPlace : Route::kBiasCopied);
    located.ahead = fits ? kStripRows * bias.term->query_stride : 0;
    const LogitTerm& term = *bias.term;
    const int64_t entry = bias.entry;
    const T** const starts = located.starts;
    for (int64_t line = 0; line < tile.rows.size(); ++line) {
      const int64_t start = entry + rows_.OffsetIn(term, tile.rows.begin + line);
      if (__builtin_expect(fits && start <= last_start, 1)) {
        starts[line] = tensor.as<T>() + start + tile.keys.begin;
        continue;
      }
      T* const copy = bias.copy.row(line);
      ReadRow(bias, tile.rows.begin + line, tile.keys, ahead,
              [=](int64_t i, Vec<T> x) { Store(copy + i, x); });
      starts[line] = copy;
    }
  }

  // Calls use(position among the keys, vector) along one row of a bias.
  template <class Use>
  TF_FUSED_INLINE void ReadRow(const Bias& bias, int64_t row, Range keys, int64_t ahead,
                               const Use& use) const {
    const LogitTerm& term = *bias.term;
    WithStorageTypeOf<T>(term.tensor->dtype, [&](auto tag) TF_FUSED_LAMBDA {
      const auto* from =
          term.tensor->as<TF_FUSED_TYPE_OF(tag)>() + bias.entry + rows_.OffsetIn(term, row);
      if (term.key_stride == 0) {
        for (int64_t i = 0; i < keys.size(); i += kLanes<T>) use(i, Splat(LoadScalar<T>(from)));
        return;
      }
      ForEachVector<T>(keys.size(), [&](int64_t i, int64_t count) TF_FUSED_LAMBDA {
        PrefetchIntoL2(from + keys.begin + i, ahead);
        use(i, LoadAs<T>(from + keys.begin + i, count));
      });
    });
  }

  const Rows& rows_;
  const Problem& problem_;
  bool caps_, has_table_;
  InlineVector<Bias, kMaxBiases> shared_, per_row_;
  InlineVector<typename Addends<T>::OfRows, kMaxBiases + 1> of_rows_;
  T *shared_sum_, *zeros_;
  Matrix<T> relative_;
  int64_t first_key_ = 0;
};

}  // namespace tf_fused::cpu::TF_FUSED_ISA::attending
