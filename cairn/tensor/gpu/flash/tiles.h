// The tiles of fused attention: their layout in shared memory and in registers, and one thread's view of them.
//
// A block retains `kRows` rows (queries, or keys) and streams the other side past them, `kColumns` at a time.
// A warpgroup of 128 threads owns 64 rows. All code is templated on a `Machine`, which supplies the copies and
// the tensor-core products: tensor_cores.cuh on a GPU, and an emulation in the tests.
#pragma once

#include <algorithm>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/gpu/flash/params.h"

namespace cairn::gpu::flash {

inline constexpr int kGroupThreads = 128, kGroupRows = 64;
inline constexpr int kPanelWidth = 64, kPanelRowBytes = 128;

/// `Rows` x `Width` 16-bit elements in shared memory, as panels of 64 columns with the 128-byte swizzle that
/// tensor cores read without bank conflicts.
template <int Rows, int Width>
struct SharedTile {
  static constexpr int kPanelBytes = Rows * kPanelRowBytes, kBytes = Rows * Width * 2;

  CAIRN_PORTABLE std::byte* find_vector(int row, int vector) const {
    return data + vector / 8 * kPanelBytes + row * kPanelRowBytes + ((vector % 8) ^ (row % 8)) * 16;
  }

  std::byte* data;  ///< Aligned to 1024 bytes.
};

/// One thread's part of a warpgroup's 64 x `Columns` matrix: two rows, and two adjacent columns of every eight.
template <int Columns>
using Fragment = std::array<float, Columns / 2>;
/// The same in 16 bits, as the left operand of a product.
template <int Columns>
using PackedFragment = std::array<uint32_t, Columns / 4>;

/// Calls `visit(i, row, column)` for each element `i` of a `Fragment`. `row` is 0 or 1, and `column` counts
/// from the thread's first column.
template <int Columns, class Visit>
CAIRN_PORTABLE void visit_fragment(Visit visit) {
  CAIRN_UNROLL
  for (int i = 0; i < Columns / 2; ++i) visit(i, i / 2 % 2, i / 4 * 8 + i % 2);
}

/// The compile-time settings of a kernel. Reading a mask or a bias takes many registers, even in a branch that
/// does not run, so only kernels with `ReadsScoreOperands` can.
template <Pass P, int Width, int Groups, int Columns, int ResidentBlocks, bool ReadsScoreOperands = false>
struct Tiling {
  using WithScoreOperands = Tiling<P, Width, Groups, Columns, ResidentBlocks, true>;
  static constexpr bool kReadsScoreOperands = ReadsScoreOperands;
  static constexpr Pass kPass = P;
  static constexpr int kWidth = Width, kRows = Groups * kGroupRows, kColumns = Columns;
  static constexpr int kThreads = Groups * kGroupThreads, kResidentBlocks = ResidentBlocks;
  static constexpr bool kRowsAreKeys = P == Pass::key_value_gradient;
  using RowTile = SharedTile<kRows, Width>;
  using ColumnTile = SharedTile<Columns, Width>;

  // Shared memory holds the retained tiles, and two stages of everything that is streamed.
  static constexpr int kDropoutWords = kRows * Columns / 32, kStatisticCount = kRowsAreKeys ? 2 * Columns : 0;
  static constexpr int kColumnTilesOffset = (P == Pass::forward ? 1 : 2) * RowTile::kBytes;
  static constexpr int kStatisticsOffset = kColumnTilesOffset + 4 * ColumnTile::kBytes;
  static constexpr int kDropoutOffset = kStatisticsOffset + 2 * 4 * kStatisticCount;
  static constexpr int kSharedBytes = kDropoutOffset + 2 * 4 * kDropoutWords;

  static constexpr int count_rows(const Params& p) {
    return static_cast<int>(kRowsAreKeys ? p.band.key_count : p.band.query_count);
  }
  static constexpr int count_heads(const Params& p) { return p.head_count / (kRowsAreKeys ? p.group_size : 1); }
  static constexpr int count_tiles(const Params& p) { return (count_rows(p) + kRows - 1) / kRows; }
  static constexpr int count_blocks(const Params& p) { return p.batch_size * count_heads(p) * count_tiles(p); }
};

/// One streamed tile.
struct Step {
  int query_head;
  int first_column;
  int stage;  ///< Which of the two buffers holds it.
};

/// One thread of a block: where the block is in the problem, and the steps that all three passes share.
template <class Machine, class Half, class T>
class BlockThread {
 public:
  using Scores = Fragment<T::kColumns>;
  static constexpr float kLog2E = 1.4426950408889634F;

  CAIRN_PORTABLE BlockThread(Machine& machine, const Params& params)
      : machine(machine),
        p(params),
        local_row(machine.thread() / 32 * 16 + machine.thread() % 32 / 4),
        local_column(machine.thread() % 4 * 2) {
    // Within a section, the tiles that a causal mask gives the most work start first.
    const int tile_count = T::count_tiles(p), head_count = T::count_heads(p);
    const int first_head = machine.block() / (p.section_head_count * tile_count) * p.section_head_count;
    const int section_size = std::min(p.section_head_count, p.batch_size * head_count - first_head);
    const int index = machine.block() - first_head * tile_count, tile = index / section_size;
    batch_index = (first_head + index % section_size) / head_count;
    head = (first_head + index % section_size) % head_count;
    first_row = (T::kRowsAreKeys ? tile : tile_count - 1 - tile) * T::kRows;

    const ColumnRange first = find_columns(first_row), last = find_columns(first_row + T::kRows - 1);
    columns_ = {first.begin / T::kColumns * T::kColumns, last.end};
    unmasked_columns_ = {last.begin, first.end};
    visible_ = {find_columns(get_row(0)), find_columns(get_row(1))};
  }

  /// The thread's row 0 or 1, which is past the end of the sequence in part of the last tile.
  CAIRN_PORTABLE int get_row(int row) const { return first_row + local_row + 8 * row; }
  CAIRN_PORTABLE bool has_row(int row) const { return get_row(row) < T::count_rows(p); }
  CAIRN_PORTABLE int64_t get_lse_index(int query_head, int query) const {
    return (int64_t{batch_index} * p.head_count + query_head) * p.band.query_count + query;
  }
  /// Row 0 or 1 of `Params::statistics` for one head.
  CAIRN_PORTABLE float* find_statistics(int query_head, int row) const {
    return p.statistics + ((int64_t{batch_index} * p.head_count + query_head) * 2 + row) *
                              round_up(p.band.query_count, kMaxTileRows);
  }

  CAIRN_PORTABLE typename T::RowTile get_row_tile(int index) const {
    return {machine.shared() + index * T::RowTile::kBytes};
  }
  CAIRN_PORTABLE typename T::ColumnTile get_column_tile(const Step& step, int index) const {
    return {machine.shared() + T::kColumnTilesOffset + (2 * step.stage + index) * T::ColumnTile::kBytes};
  }
  CAIRN_PORTABLE float* get_column_statistics(const Step& step) const {
    return reinterpret_cast<float*>(machine.shared() + T::kStatisticsOffset) + step.stage * T::kStatisticCount;
  }

  CAIRN_PORTABLE void load_rows(int index, const HeadOperand& x) const {
    load_tile(get_row_tile(index), x, head, first_row, T::count_rows(p));
  }

  /// Calls `compute(step, prefetch)` for each tile of columns that any row sees. `compute` calls `prefetch()`
  /// once, after it has started its first products, so that the next tile's loads overlap with them.
  template <class Compute>
  CAIRN_PORTABLE void stream_columns(Compute compute) const {
    const int head_count = T::kRowsAreKeys ? p.group_size : 1, end_head = (head + 1) * head_count;
    Step next{columns_.begin < columns_.end ? head * head_count : end_head, columns_.begin, 0};
    if (next.query_head < end_head) load_step(next);
    while (next.query_head < end_head) {
      const Step step = next;
      next = {step.query_head, step.first_column + T::kColumns, step.stage ^ 1};
      if (next.first_column >= columns_.end) next = {step.query_head + 1, columns_.begin, next.stage};
      machine.wait_for_copies();
      compute(step, [&] {
        if (next.query_head < end_head) load_step(next);
      });
    }
    machine.wait_for_copies();
  }

  CAIRN_PORTABLE bool has_bias() const { return T::kReadsScoreOperands && p.bias.data != nullptr; }
  /// Converts the results of `mask_scores` to exponents of 2.
  CAIRN_PORTABLE float get_exponent_factor() const { return has_bias() ? kLog2E : p.scale * kLog2E; }

  /// Sets hidden scores to -infinity. With a bias, also applies the scale and adds the bias.
  CAIRN_PORTABLE void mask_scores(Scores& scores, const Step& step) const {
    if (has_bias()) {
      if (p.is_bias_f32) {
        combine_scores<float>(scores, step, p.bias, [&](float x, float bias) { return x * p.scale + bias; });
      } else {
        combine_scores<Half>(scores, step, p.bias, [&](float x, Half b) { return x * p.scale + b.wide(); });
      }
    }
    if (T::kReadsScoreOperands && p.mask.data != nullptr)
      combine_scores<bool>(scores, step, p.mask,
                           [](float x, bool mask_value) { return mask_value ? x : -kInfinity<float>; });
    if (unmasked_columns_.begin <= step.first_column &&
        step.first_column + T::kColumns <= unmasked_columns_.end)
      return;
    visit_fragment<T::kColumns>([&](int i, int row, int column) {
      if (!is_visible(row, step.first_column + local_column + column)) scores[i] = -kInfinity<float>;
    });
  }

  /// Sets the elements that dropout removes to zero.
  CAIRN_PORTABLE void drop_elements(Scores& values, const Step& step) const {
    if (p.dropout_threshold == 0) return;
    const uint32_t* const words = get_dropout_words(step);
    visit_fragment<T::kColumns>([&](int i, int row, int column) {
      const uint32_t bit =
          T::kRowsAreKeys
              ? words[local_row / 32 * T::kColumns + local_column + column] & (1U << (local_row % 32 + 8 * row))
              : words[column / 32 * T::kRows + local_row + 8 * row] >> local_column & (1U << column % 32);
      if (bit == 0) values[i] = 0;
    });
  }

  template <size_t N>
  CAIRN_PORTABLE static std::array<uint32_t, N / 2> pack_fragment(const std::array<float, N>& values) {
    std::array<uint32_t, N / 2> words;
    CAIRN_UNROLL
    for (size_t i = 0; i < N / 2; ++i) words[i] = Half::nearest_pair(values[2 * i], values[2 * i + 1]);
    return words;
  }

  /// Writes the rows of `values`, times their `factors`, to `x`. They pass through retained tile `index`, so
  /// that global memory gets whole vectors.
  CAIRN_PORTABLE void store_rows(int index, Fragment<T::kWidth>& values, std::array<float, 2> factors,
                                 const HeadOperand& x) const {
    const typename T::RowTile tile = get_row_tile(index);
    visit_fragment<T::kWidth>([&](int i, int row, int /*column*/) { values[i] *= factors[row]; });
    const PackedFragment<T::kWidth> words = pack_fragment(values);
    CAIRN_UNROLL
    for (int i = 0; i < T::kWidth / 4; ++i)
      *reinterpret_cast<uint32_t*>(tile.find_vector(local_row + i % 2 * 8, i / 2) + 2 * local_column) =
          words[i];
    machine.synchronize();
    visit_vectors(tile, x, head, first_row, T::count_rows(p),
                  [](std::byte* shared, std::byte* global, bool exists) {
                    if (exists) store_words(global, load_words(shared));
                  });
  }

  Machine& machine;
  const Params& p;
  const int local_row, local_column;  ///< Of the thread's first element, within a tile.
  int batch_index, head, first_row;

 private:
  struct ColumnRange {
    int begin, end;
  };

  CAIRN_PORTABLE int clamp_row(int row) const { return std::min(row, T::count_rows(p) - 1); }
  CAIRN_PORTABLE ColumnRange find_columns(int row) const {
    const IndexRange range = T::kRowsAreKeys ? p.band.find_queries(batch_index, clamp_row(row))
                                             : p.band.find_keys(batch_index, clamp_row(row));
    return {static_cast<int>(range.begin), static_cast<int>(range.end)};
  }
  CAIRN_PORTABLE bool is_visible(int row, int column) const {
    return static_cast<uint32_t>(column - visible_[row].begin) <
           static_cast<uint32_t>(visible_[row].end - visible_[row].begin);
  }

  /// Replaces each visible score by `combine(score, the element create x)`.
  template <class Element, class Combine>
  CAIRN_PORTABLE void combine_scores(Scores& scores, const Step& step, const ScoreOperand& x,
                                     Combine combine) const {
    const int64_t row_stride = x.strides[T::kRowsAreKeys ? 3 : 2];
    const int64_t column_stride = x.strides[T::kRowsAreKeys ? 2 : 3];
    const int first_column = step.first_column + local_column;
    const std::byte* const data =
        x.data + batch_index * x.strides[0] + step.query_head * x.strides[1] + first_column * column_stride;
    visit_fragment<T::kColumns>([&](int i, int row, int column) {
      const std::byte* const element = data + clamp_row(get_row(row)) * row_stride + column * column_stride;
      if (is_visible(row, first_column + column))
        scores[i] = combine(scores[i], *reinterpret_cast<const Element*>(element));
    });
  }

  /// Calls `visit(shared address, global address, whether x has that vector)` for this thread's vectors.
  template <int Rows, class Visit>
  CAIRN_PORTABLE void visit_vectors(SharedTile<Rows, T::kWidth> tile, const HeadOperand& x, int x_head,
                                    int first, int row_count, Visit visit) const {
    constexpr int kRowVectors = T::kWidth / kVectorElements, kRowStep = T::kThreads / kRowVectors;
    const int vector = machine.thread() % kRowVectors, row = machine.thread() / kRowVectors;
    const int remaining_rows = vector * kVectorElements < x.width ? row_count - first - row : 0;
    std::byte* const shared = tile.find_vector(row, vector);
    std::byte* const global = x.find_row(batch_index, x_head, first + row) + 16 * vector;
    CAIRN_UNROLL
    for (int i = 0; i < Rows; i += kRowStep)
      visit(shared + i * kPanelRowBytes, global + i * x.strides[2], i < remaining_rows);
  }

  /// Starts the copy of a tile. What lies outside `x` becomes zeros.
  template <int Rows>
  CAIRN_PORTABLE void load_tile(SharedTile<Rows, T::kWidth> tile, const HeadOperand& x, int x_head, int first,
                                int64_t row_count) const {
    visit_vectors(
        tile, x, x_head, first, static_cast<int>(row_count),
        [&](std::byte* shared, std::byte* global, bool exists) { machine.start_copy(shared, global, exists); });
  }

  CAIRN_PORTABLE void load_step(const Step& step) const {
    if constexpr (T::kRowsAreKeys) {
      load_tile(get_column_tile(step, 0), p.q, step.query_head, step.first_column, p.band.query_count);
      load_tile(get_column_tile(step, 1), p.out_grad, step.query_head, step.first_column, p.band.query_count);
      if (const int i = 4 * machine.thread(); i < T::kStatisticCount) {
        const float* const from = find_statistics(step.query_head, i / T::kColumns) + step.first_column;
        machine.start_copy(get_column_statistics(step) + i, from + i % T::kColumns, true);
      }
    } else {
      load_tile(get_column_tile(step, 0), p.k, head / p.group_size, step.first_column, p.band.key_count);
      load_tile(get_column_tile(step, 1), p.v, head / p.group_size, step.first_column, p.band.key_count);
    }
    if (p.dropout_threshold != 0) draw_dropout(step);
  }

  /// [keys / 32, queries]: one bit for each weight of the tile, set if dropout retains it.
  CAIRN_PORTABLE uint32_t* get_dropout_words(const Step& step) const {
    return reinterpret_cast<uint32_t*>(machine.shared() + T::kDropoutOffset) + step.stage * T::kDropoutWords;
  }

  /// Draws the numbers that elementwise dropout would draw for the [B, H, Tq, Tk] weights.
  CAIRN_PORTABLE void draw_dropout(const Step& step) const {
    constexpr int kQueries = T::kRowsAreKeys ? T::kColumns : T::kRows;
    const int64_t first_head = (batch_index * p.head_partition.count + p.head_partition.index) * p.head_count;
    CAIRN_NO_UNROLL
    for (int i = machine.thread(); i < T::kDropoutWords; i += T::kThreads) {
      const int query = (T::kRowsAreKeys ? step.first_column : first_row) + i % kQueries;
      const int key = (T::kRowsAreKeys ? first_row : step.first_column) + i / kQueries * 32;
      uint32_t bits = 0;
      if (key - query <= p.band.max_offset) {
        const uint64_t position =
            ((first_head + step.query_head) * p.band.query_count + query) * p.band.key_count + key;
        const auto draw_four = [&](int block) {
          const Words words = philox(p.dropout_key, position / 4 + block);
          uint32_t four = 0;
          CAIRN_UNROLL
          for (int j = 0; j < 4; ++j) four |= words[j] >= p.dropout_threshold ? 1U << j : 0;
          return four;
        };
        CAIRN_UNROLL
        for (int block = 0; block < 8; ++block) bits |= draw_four(block) << 4 * block;
        if (const int skip = position % 4; skip != 0) bits = bits >> skip | draw_four(8) << (32 - skip);
      }
      get_dropout_words(step)[i] = bits;
    }
  }

  ColumnRange columns_;           ///< Those that any row sees, from the start of a tile.
  ColumnRange unmasked_columns_;  ///< Those that every row sees.
  std::array<ColumnRange, 2> visible_;
};

}  // namespace cairn::gpu::flash
