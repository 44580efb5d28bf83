#pragma once

#include <cstdint>

namespace cairn {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

/// The first item of partition `index`, when `total` items are split into `partition_count` partitions whose
/// sizes differ by at most one, larger first.
constexpr int64_t get_partition_begin(int64_t total, int64_t partition_count, int64_t index) {
  return total / partition_count * index + (index < total % partition_count ? index : total % partition_count);
}

/// Whether a sum of squares that was computed in f32 has neither overflowed nor lost terms to underflow.
constexpr bool is_accurate_f32_sum_of_squares(double sum) { return 1e-20 <= sum && sum <= 1e38; }

}  // namespace cairn
