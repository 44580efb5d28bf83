// The tiles of flash attention, and how one thread works through them.
//
// Scores are held transposed, with a row per key and a column per query. Each query then has a vector lane of
// its own, and softmax needs no sums across lanes.
//
// With `Pairs`, the products run on bf16 instructions, which take two neighbours in depth per 32-bit word. A
// matrix can therefore be packed two ways: as `rows`, pairing along each row, or `zipped`, pairing rows 2i and
// 2i + 1. Without `Pairs` a word is one number and the two are the same.
#pragma once

#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/cpu/tile.h"
#include "cairn/tensor/cpu/uniform.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/formulas.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace cairn::cpu {

/// One call's sizes and arguments.
struct AttentionProblem {
  AttentionProblem(const AttentionSpec& options, const AttentionInputs& in)
      : spec(options),
        band(spec.make_band(in.q.size(2), in.k.size(2))),
        batch(in.q.size(0)),
        heads(in.q.size(1)),
        kv_heads(in.k.size(1)),
        queries(in.q.size(2)),
        keys(in.k.size(2)),
        depth(in.q.size(3)),
        value_depth(in.v.size(3)),
        q(in.q),
        k(in.k),
        v(in.v) {
    const Shape scores{batch, heads, queries, keys};
    if (in.mask.defined()) mask = Elements(in.mask, in.mask.layout().expanded(scores));
    if (in.bias.defined()) bias = Elements(in.bias, in.bias.layout().expanded(scores));
  }

  /// Query tiles per key head, over all the query heads that share it.
  int64_t tiles() const { return heads / kv_heads * ceil_div(queries, kTile); }

  AttentionSpec spec;
  AttentionBand band;
  int64_t batch, heads, kv_heads, queries, keys, depth, value_depth;
  Elements q, k, v, mask, bias;
};

/// Up to `kTile` consecutive queries of one head.
struct QueryTile {
  QueryTile() = default;
  /// Tile `index` of key head `head`, which counts through the batch.
  QueryTile(const AttentionProblem& p, int64_t head, int64_t index) {
    const int64_t per_head = ceil_div(p.queries, kTile);
    position = index % per_head * kTile;
    row = (head * (p.heads / p.kv_heads) + index / per_head) * p.queries + position;
    count = std::min(kTile, p.queries - position);
    for (int64_t i = 0; i < kTile; ++i)
      visible_keys[i] = i < count ? p.band.find_keys(head / p.kv_heads, position + i) : visible_keys[i - 1];
    keys = {visible_keys.front().begin / 2 * 2, visible_keys.back().end};
  }

  int64_t position;  ///< Of the first query, in its sequence.
  int64_t row;       ///< Of the first query, among those of all heads.
  int64_t count;
  IndexRange keys;  ///< Those that any of the queries sees, from an even index, since keys are packed in pairs.
  std::array<IndexRange, kTile> visible_keys;  ///< Of each query. Lanes past `count` repeat the last.
};

/// Rows of q, k, v or a gradient, as operands of tile products. Padding is zero.
template <class T, bool Pairs>
class PackedRows {
 public:
  static constexpr int64_t kPack = Pairs ? 2 : 1;

  PackedRows(int64_t capacity, int64_t width, bool with_zipped)
      : width_(width),
        zipped_stride_(padded<T>(width)),
        zips_(Pairs && with_zipped),
        memory_(zips_ ? 2 : 1, round_up(capacity, kPack) * stride()) {}

  void load(const Elements& from, int64_t first_row, int64_t count) {
    if (width_ != zipped_stride_ || count % kPack != 0)
      std::fill_n(memory_[0], round_up(count, kPack) * stride(), T{0});
    for (int64_t i = 0; i < count; ++i) {
      from.copy_out((first_row + i) * width_, width_, memory_[0] + i * stride(),
                    Pairs ? DType::bf16 : dtype_of<T>());
    }
    if (!zips_) return;
    const auto* __restrict in = reinterpret_cast<const uint16_t*>(memory_[0]);
    auto* __restrict out = reinterpret_cast<uint32_t*>(memory_[1]);
    const int64_t n = zipped_stride_;
    for (int64_t i = 0; i < count; i += 2, in += 2 * n, out += n) {
      for (int64_t j = 0; j < n; ++j) out[j] = in[j] | uint32_t{in[n + j]} << 16;
    }
  }

  /// Words per row, without and with padding.
  int64_t words() const { return ceil_div(width_, kPack); }
  int64_t stride() const { return zipped_stride_ / kPack; }
  const T* rows(int64_t first = 0) const { return memory_[0] + first * stride(); }
  int64_t zipped_stride() const { return zipped_stride_; }
  const T* zipped(int64_t first = 0) const { return memory_[zips_ ? 1 : 0] + first * stride(); }
  int64_t width() const { return width_; }

 private:
  int64_t width_, zipped_stride_;
  bool zips_;
  Scratch<T> memory_;
};

/// A tile of queries, or of their gradient, which is also held transposed: a column per query.
template <class T, bool Pairs>
class PackedQueries : public PackedRows<T, Pairs> {
 public:
  PackedQueries(int64_t width, bool with_zipped)
      : PackedRows<T, Pairs>(kTile, width, with_zipped), columns_(1, this->words() * kTile) {}

  void load(const Elements& from, const QueryTile& tile) {
    PackedRows<T, Pairs>::load(from, tile.row, tile.count);
    if (tile.count < kTile) std::fill_n(columns_[0], this->words() * kTile, T{0});
    transpose(this->rows(), this->stride(), tile.count, this->words(), columns_[0], kTile);
  }
  const T* columns() const { return columns_[0]; }

 private:
  Scratch<T> columns_;
};

/// The steps that forward and backward share. One thread owns one of these.
template <class T, bool Pairs>
class AttentionWorker {
 protected:
  using V = Vec<T>;
  using Rows = PackedRows<T, Pairs>;
  using Queries = PackedQueries<T, Pairs>;
  static constexpr int64_t kPack = Rows::kPack;

  AttentionWorker(const AttentionProblem& problem, bool backward)
      : p_(problem),
        k_(p_.keys, p_.depth, backward),
        v_(p_.keys, p_.value_depth, !backward),
        tiles_(3, kTile * kTile),
        staging_(1, kTile * padded<T>(std::max({kTile, p_.depth, p_.value_depth}))) {}

  T* scores() const { return tiles_[0]; }
  /// With dropout, what each weight is multiplied by.
  T* dropout_scales() const { return tiles_[1]; }

  /// The weight of a score that has been shifted to at most 0.
  [[gnu::always_inline]] static V compute_weight(V score) {
    if constexpr (Pairs) return rough_exp(score);
    return exp(score);
  }

  void load_keys(int64_t head) {
    k_.load(p_.k, head * p_.keys, p_.keys);
    v_.load(p_.v, head * p_.keys, p_.keys);
  }

  /// out [keys, queries] = scale * (rows `key`... of k or v) * (the queries' columns).
  void keys_times_queries(const Rows& keys, int64_t key, int64_t count, const Queries& queries,
                          const QueryTile& tile, T scale, T* out) const {
    multiply<T, Pairs>({count, tile.count, keys.words(), keys.rows(key), keys.stride(), 1, queries.columns(),
                        kTile, out, kTile, scale});
  }

  /// out [width, queries] += scale * (rows `key`... of k or v, transposed) * (zipped weights [keys, queries]).
  void add_weighted_keys(const Rows& keys, int64_t key, int64_t count, const T* weights, const QueryTile& tile,
                         T scale, T* out) const {
    multiply<T, Pairs>({keys.width(), tile.count, count / kPack, keys.zipped(key), 1, keys.zipped_stride(),
                        weights, kTile, out, kTile, scale, true});
  }

  /// Fills `scores()` and `dropout_scales()` for the keys from `key` on, with -infinity where a key is hidden.
  /// Returns the number of rows, which is a whole number of words.
  int64_t score(const Queries& q, const QueryTile& tile, int64_t key) {
    const int64_t count = std::min(kTile, tile.keys.end - key);
    T* const s = scores();
    keys_times_queries(k_, key, count, q, tile, static_cast<T>(p_.spec.scale), s);
    const auto combine = [&](T* out, const auto& read_row, const auto& formula) {
      T* const other = tiles_[2];
      for (int64_t i = 0; i < tile.count; ++i)
        read_row((tile.row + i) * p_.keys + key, staging_[0] + i * kTile);
      if (tile.count < kTile) std::fill_n(other, count * kTile, T{0});
      transpose(staging_[0], kTile, tile.count, count, other, kTile);
      for (int64_t row = 0; row < count * kTile; row += kTile) {
        for_vectors<T>(tile.count, [&](int64_t i) {
          formula(V::load(s + row + i), V::load(other + row + i)).store(out + row + i);
        });
      }
    };
    const auto reader = [&](const Elements& from) {
      return [&from, count](int64_t first, T* to) { from.copy_out(first, count, to, dtype_of<T>()); };
    };
    if (p_.bias) combine(s, reader(p_.bias), [](V score, V bias) { return score + bias; });
    if (p_.mask)
      combine(s, reader(p_.mask),
              [](V score, V mask_values) { return where(mask_values != 0, score, -kInfinity<T>); });
    if (p_.spec.dropout > 0) {
      const int64_t shift = (p_.spec.heads.position(tile.row, p_.heads * p_.queries) - tile.row) * p_.keys;
      combine(
          dropout_scales(), [&](int64_t first, T* to) { fill_uniform(p_.spec.key, first + shift, count, to); },
          [&](V /*score*/, V u) { return formula::Dropout::value(V(1), u, V(p_.spec.dropout)); });
    }
    if (key < tile.visible_keys.back().begin || key + count > tile.visible_keys.front().end)
      hide_keys(tile, {key, key + count});
    if (count % kPack != 0) {
      std::fill_n(s + count * kTile, kTile, -kInfinity<T>);
      std::fill_n(dropout_scales() + count * kTile, kTile, T{0});
    }
    return round_up(count, kPack);
  }

  /// Sets the scores of the keys in `rows` to -infinity for each query that does not see them.
  void hide_keys(const QueryTile& tile, IndexRange rows) const {
    std::array<T, kTile> first_rows, end_rows;
    for (int64_t i = 0; i < kTile; ++i) {
      first_rows[i] = static_cast<T>(rows.clamp(tile.visible_keys[i].begin) - rows.begin);
      end_rows[i] = static_cast<T>(rows.clamp(tile.visible_keys[i].end) - rows.begin);
    }
    for_vectors<T>(tile.count, [&](int64_t i) {
      const V first_row = V::load(&first_rows[i]), end_row = V::load(&end_rows[i]);
      V row = 0;
      for (T* s = scores() + i; s < scores() + rows.size() * kTile; s += kTile, row += 1)
        where(row < first_row, -kInfinity<T>, where(row < end_row, V::load(s), -kInfinity<T>)).store(s);
    });
  }

  /// Writes a [width, queries] tile to the queries' rows of `to`.
  void write_columns(const T* columns, int64_t width, const QueryTile& tile, const Elements& to) const {
    transpose(columns, kTile, width, tile.count, staging_[0], width);
    to.copy_in(tile.row * width, tile.count * width, staging_[0], dtype_of<T>());
  }

  /// Stores lanes `i`... of `kPack` rows from `row` on into a tile in zipped form.
  static void store_zipped(const std::array<V, kPack>& values, T* tile, int64_t row, int64_t i) {
    T* const to = tile + row / kPack * kTile + i;
    if constexpr (!Pairs) values[0].store(to);
#ifdef __AVX512BF16__
    if constexpr (Pairs) {
      const __m512i interleave = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,
                                                  23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
      const auto halves = std::bit_cast<__m512i>(_mm512_cvtne2ps_pbh(values[1].v, values[0].v));
      _mm512_storeu_si512(to, _mm512_permutexvar_epi16(interleave, halves));
    }
#endif
  }

  /// Stores lanes `i`... of one row into a tile in the form of rows.
  static void store_row(V values, T* tile, int64_t row, int64_t i) {
    T* const to = tile + (row * kTile + i) / kPack;
    if constexpr (!Pairs) values.store(to);
#ifdef __AVX512BF16__
    if constexpr (Pairs)
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), std::bit_cast<__m256i>(_mm512_cvtneps_pbh(values.v)));
#endif
  }

  const AttentionProblem& p_;
  Rows k_, v_;
  Scratch<T> tiles_, staging_;
};

}  // namespace cairn::cpu
