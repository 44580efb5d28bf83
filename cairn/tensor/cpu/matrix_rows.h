// Products of a vector and a matrix that is read where it lies, on one thread.
#pragma once

#include "cairn/tensor/cpu/lanes.h"

namespace cairn::cpu {

/// A matrix of floats or bf16 whose rows are contiguous.
template <class Stored>
struct MatrixRows {
  using V = Vec<float>;
  static constexpr int64_t kWidth = kLanes<float>;
  static constexpr int kGroup = std::min<int>(
      8, kWidth);  ///< Rows that are read side by side, which keeps as many streams of memory busy.

  const Stored* data;
  int64_t count, length, stride;

  /// y[row] += the dot product of the row and x, for rows [begin, end). x is padded with zeros.
  void add_dots(int64_t begin, int64_t end, const float* x, float* y) const {
    for (; begin + kGroup <= end; begin += kGroup) add_dots<kGroup>(begin, x, y);
    for (; begin < end; ++begin) add_dots<1>(begin, x, y);
  }
  /// y += x[row] times the row, likewise. y is padded.
  void add_scaled(int64_t begin, int64_t end, const float* x, float* y) const {
    for (; begin + kGroup <= end; begin += kGroup) add_scaled<kGroup>(begin, x, y);
    for (; begin < end; ++begin) add_scaled<1>(begin, x, y);
  }

  /// Calls `body(column, values)` for each vector of the `N` rows from `first` on. The last is padded with
  /// zeros.
  template <int N>
  [[gnu::always_inline]] void read(int64_t first, const auto& body) const {
    const Stored* const rows = data + first * stride;
    const int64_t vectorized_count = length / kWidth * kWidth;
    std::array<V, N> values;
    for (int64_t column = 0; column < vectorized_count; column += kWidth) {
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) {
        __builtin_prefetch(rows + (i + N) * stride + column);
        values[i] = load(rows + i * stride + column);
      }
      body(column, values);
    }
    if (vectorized_count == length) return;
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i)
      values[i] = load_first(rows + i * stride + vectorized_count, length - vectorized_count);
    body(vectorized_count, values);
  }

  template <int N>
  void add_dots(int64_t first, const float* x, float* y) const {
    std::array<V, N> sums{};
    read<N>(first, [&](int64_t column, const std::array<V, N>& values) {
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) sums[i] += values[i] * V::load(x + column);
    });
    // Halving the vectors in pairs shares the shuffles among the rows.
    for (int remaining = N; remaining > 1; remaining /= 2) {
#pragma GCC unroll 4
      for (int i = 0; i < remaining / 2; ++i)
        sums[i] = zip<0>(sums[i], sums[i + remaining / 2]) + zip<1>(sums[i], sums[i + remaining / 2]);
    }
    if constexpr (N == 1) y[first] += lane_sum(sums[0]);
    for (int i = 0; N > 1 && i < kWidth; i += N) {
      for (int j = 0; j < N; ++j) y[first + j] += sums[0].v[i + j];
    }
  }

  template <int N>
  void add_scaled(int64_t first, const float* x, float* y) const {
    std::array<V, N> factors;
    for (int i = 0; i < N; ++i) factors[i] = x[first + i];
    read<N>(first, [&](int64_t column, const std::array<V, N>& values) {
      V sum = V::load(y + column);
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) sum += values[i] * factors[i];
      sum.store(y + column);
    });
  }
};

}  // namespace cairn::cpu
