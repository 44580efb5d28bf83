// The enumerations and limits that kernels share with the rest of Cairn. This header must compile under nvcc.
#pragma once

#include <cstdint>

namespace cairn {

/// The maximum number of dimensions of a tensor.
inline constexpr int kMaxRank = 10;

/// Element types, in order of promotion.
enum class DType : uint8_t { boolean, u8, i32, i64, f16, bf16, f32, f64 };

/// What `Backend::reduce` computes.
enum class Reduction : uint8_t { sum, sum_of_squares, max, min };

/// How a `Resampling` combines pixels. Except for `sum`, the values of a row tap and a column tap add up to a
/// code for their position in the window.
enum class ResampleMode : uint8_t {
  sum,      ///< Weighted by the product of the taps' values.
  max,      ///< Also writes the code of the first maximum. NaN propagates.
  gather,   ///< The pixel whose code is in `argmax_codes`, which has the shape of `out`.
  scatter,  ///< The adjoint of `gather`, so `argmax_codes` has the shape of `x`.
};

}  // namespace cairn
