// Which thread takes which elements: pure functions of sizes and strides, never of the GPU.
#pragma once

#include <algorithm>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/gpu/pack.h"

namespace cairn::gpu {

inline constexpr int kWarp = 32;
inline constexpr int kBlockThreads = 256;  ///< Unless a kernel chooses.
inline constexpr int kMaxThreads = 512;
/// Blocks loop over their tasks, so this bounds no problem's size.
inline constexpr int kMaxBlocks = 1 << 20;

constexpr int count_blocks(int64_t tasks, int tasks_per_block) {
  return static_cast<int>(min_i64((tasks - 1) / tasks_per_block + 1, kMaxBlocks));
}
/// Whole warps, with a thread for each item if a block is large enough.
constexpr int choose_thread_count(int64_t items) {
  return static_cast<int>(round_up(max_i64(min_i64(items, kMaxThreads), 1), kWarp));
}

/// Divides by a fixed positive number. Below 2^31 that takes a multiplication (Granlund and Montgomery, 1994),
/// since a GPU has no instruction for division.
class Divisor {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  constexpr Divisor() = default;
  constexpr explicit Divisor(int64_t value) : value_(value) {
    if (value >> 31 != 0) return;
    shift_ = static_cast<uint32_t>(std::bit_width(static_cast<uint64_t>(value - 1)));
    magic_ = static_cast<uint32_t>((((int64_t{1} << shift_) - value) << 32) / value + 1);
  }

  constexpr int64_t value() const { return value_; }
  /// `n` is not negative.
  constexpr Result divide(int64_t n) const {
    if ((n | value_) >> 31 != 0) return {n / value_, n % value_};
    return divide_small(static_cast<uint32_t>(n));
  }
  /// Both numbers are below 2^31.
  constexpr Result divide_small(uint32_t n) const {
    const uint32_t quotient = (static_cast<uint32_t>(uint64_t{n} * magic_ >> 32) + n) >> shift_;
    return {quotient, n - quotient * static_cast<uint32_t>(value_)};
  }

 private:
  int64_t value_ = 1;
  uint32_t magic_ = 1, shift_ = 0;
};

/// N arrays of one shape, as `count` rows of `width` elements.
template <int N>
struct Rows {
  /// Each array's row.
  CAIRN_PORTABLE std::array<Run, N> operator[](int64_t row) const {
    std::array<Run, N> runs = first;
    for (int axis = 0; axis < axes; ++axis) {
      const Divisor::Result division = axis + 1 == axes ? Divisor::Result{0, row} : sizes[axis].divide(row);
      CAIRN_UNROLL
      for (int i = 0; i < N; ++i) runs[i].data += division.remainder * strides[axis][i];
      row = division.quotient;
    }
    return runs;
  }

  CAIRN_PORTABLE std::array<Run, N> at(int64_t row, int /*count*/) const { return (*this)[row]; }
  /// The same, for rows that are evenly spaced.
  CAIRN_PORTABLE std::array<Run, N> at(int64_t row, AlignedPack /*count*/) const {
    std::array<Run, N> runs = first;
    CAIRN_UNROLL
    for (int i = 0; i < N; ++i) runs[i].data += row * strides[0][i];
    return runs;
  }

  int64_t count = 1, width = 1;
  std::array<Run, N> first{};
  int axes = 0;  ///< Those that number the rows, innermost first.
  std::array<Divisor, kMaxRank> sizes{};
  std::array<std::array<int64_t, N>, kMaxRank> strides{};  ///< In bytes.
};

/// The part of a row that one pack holds.
struct PackRange {
  int64_t first;
  int count;
};

template <class T>
constexpr PackRange get_pack_range(int64_t pack, int64_t width) {
  return {pack * kLanes<T>, static_cast<int>(min_i64(kLanes<T>, width - pack * kLanes<T>))};
}
template <class T>
constexpr int64_t count_packs(int64_t width) {
  return ceil_div(width, kLanes<T>);
}

/// Numbers the packs of non-empty rows, one for each thread.
template <class T, int N>
struct Packs {
  struct Item {
    std::array<Run, N> runs;  ///< From the pack's first element on.
    int count;
    int64_t position;  ///< Of that element, in row-major order.
  };

  Packs() = default;
  explicit Packs(const Rows<N>& all) : rows(all) {
    for (int i = 0; i < N && rows.axes > 0; ++i)
      column_major = column_major || (rows.strides[0][i] > 0 && rows.strides[0][i] < rows.first[i].step);
    inner = Divisor(column_major ? rows.count : count_packs<T>(rows.width));
  }

  constexpr int64_t size() const { return rows.count * count_packs<T>(rows.width); }
  CAIRN_PORTABLE Item operator[](int64_t i) const {
    const Divisor::Result division = rows.axes == 0 ? Divisor::Result{0, i} : inner.divide(i);
    const int64_t row = column_major ? division.remainder : division.quotient;
    const PackRange range =
        get_pack_range<T>(column_major ? division.quotient : division.remainder, rows.width);
    Item item{rows[row], range.count, row * rows.width + range.first};
    CAIRN_UNROLL
    for (int j = 0; j < N; ++j) item.runs[j] = item.runs[j] + range.first;
    return item;
  }

  Rows<N> rows;
  /// If an array is transposed, neighbouring threads take neighbouring rows, so that its accesses coalesce.
  bool column_major = false;
  Divisor inner;
};

/// Whether the rows are evenly spaced, and so all aligned alike.
template <int N>
bool steps_by_words(const Rows<N>& rows) {
  const auto aligned = [](int64_t stride) { return stride % int64_t{sizeof(Words)} == 0; };
  return rows.axes <= 1 && std::ranges::all_of(rows.strides[0], aligned);
}

/// Whether the rows are evenly spaced, and every pack of `T` in them is `AlignedPack`.
template <class T, int N>
bool has_aligned_packs(const Rows<N>& rows) {
  const auto is_run_aligned = [](Run run) { return all_move_as_words<T>(run); };
  return rows.width % kLanes<T> == 0 && steps_by_words(rows) && std::ranges::all_of(rows.first, is_run_aligned);
}

/// `Packs` of f32 for aligned rows, which takes far fewer instructions and registers.
template <int N>
struct AlignedPacks {
  struct Item {
    std::array<Run, N> runs;
    AlignedPack count;
  };

  static bool can_index(const Rows<N>& rows) {
    return has_aligned_packs<float>(rows) && rows.count * count_packs<float>(rows.width) <= INT32_MAX;
  }
  AlignedPacks() = default;
  explicit AlignedPacks(const Rows<N>& rows)
      : first(rows.first), strides(rows.strides[0]), count(rows.count), inner(count_packs<float>(rows.width)) {}

  constexpr int64_t size() const { return count * inner.value(); }
  CAIRN_PORTABLE Item operator[](int64_t i) const {
    const Divisor::Result division = inner.divide_small(static_cast<uint32_t>(i));
    Item item{first, {}};
    CAIRN_UNROLL
    for (int j = 0; j < N; ++j) {
      const auto pack_bytes = static_cast<uint32_t>(first[j].step * kLanes<float>);
      item.runs[j].data += division.quotient * strides[j] + division.remainder * pack_bytes;
    }
    return item;
  }

  std::array<Run, N> first{};
  std::array<int64_t, N> strides{};
  int64_t count = 0;
  Divisor inner;
};

/// Partitions a row into packs among a block's threads. Addresses select how a pack is loaded, but never its
/// boundaries, since that would change the order of a sum.
template <class T>
class RowPartition {
 public:
  /// The first pack is shorter by `skew`. `runs` are all that will be read or written, from the row's start.
  template <class... R>
  CAIRN_PORTABLE RowPartition(int64_t width, int threads, int skew, R... runs)
      : width(width),
        stride_(threads * kLanes<T>),
        skew_(skew),
        aligned_(sizeof...(R) > 0 && all_move_as_words<T>((runs + -skew)...)) {}

  /// Calls `visit(first, count)` for each of the thread's packs.
  template <class F>
  CAIRN_PORTABLE void operator()(int thread, F visit) const {
    for (int64_t i = thread * kLanes<T> - skew_; i < width; i += stride_) {
      if constexpr (std::is_same_v<T, float>) {
        for (; aligned_ && i >= 0 && i + kLanes<T> <= width; i += stride_) visit(i, AlignedPack{});
        if (i >= width) break;
      }
      const int64_t first = max_i64(i, 0);
      visit(first, static_cast<int>(min_i64(i + kLanes<T>, width) - first));
    }
  }

  int64_t width;

 private:
  int stride_, skew_;
  bool aligned_;
};

/// The skew that aligns the full packs of rows that are `pitch` elements apart, such as 50,257 logits.
template <class T>
constexpr int compute_skew(int64_t row, int64_t pitch) {
  return static_cast<int>(row * pitch & (kLanes<T> - 1));
}

}  // namespace cairn::gpu
