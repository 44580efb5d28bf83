// The parameters of the image kernels. Arrays are contiguous, non-empty and channels-last
// unless a comment says otherwise.
#pragma once

#include "cairn/tensor/array.h"

namespace cairn {

/// Selects which of a convolution's three arrays is computed from the other two. For `x` and `weight`, the
/// result is that array's gradient, and `y` contains the output gradient.
enum class ConvRole : uint8_t { x, weight, y };

struct ConvGeometry {
  std::array<int64_t, 2> stride, padding, dilation;
  int64_t groups;
  auto operator<=>(const ConvGeometry&) const = default;
};

/// The operands and the result have one dtype, except that a weight gradient may have its compute dtype.
struct Convolution {
  const Array& operator[](ConvRole role) const {
    return role == ConvRole::x ? x : (role == ConvRole::y ? y : weight);
  }
  const Array& out() const { return (*this)[result]; }
  DType operand_dtype() const { return result == ConvRole::x ? y.dtype() : x.dtype(); }
  /// Whether it is a matrix product over the pixels: 1x1, stride 1, no padding and one group.
  bool is_pointwise() const;
  /// The values that determine a library's kernel selection.
  std::vector<int64_t> make_cache_key() const;
  /// Stores or accumulates `computed`, of any layout and dtype, into `out()`, and adds the bias.
  void store_result(const Array& computed) const;

  ConvRole result;
  ConvGeometry geometry;
  Array x;                  ///< [N, H, W, C]
  Array weight;             ///< [O, C / groups, height, width]
  Array y;                  ///< [N, H', W', O]
  Array bias;               ///< Optional, [O], of any floating dtype. Added to y, if that is not accumulated.
  bool accumulate = false;  ///< Adds to the existing values of the result.
};

/// Pooling, upsampling and their gradients: each pixel of `out` combines the pixels of `x` indexed by one row
/// of each table.
struct Resampling {
  using Mode = ResampleMode;

  Mode mode;
  /// f64, [H' or W', taps, 2]: an index into `x` and a value. A negative index ends the row.
  Array rows, columns;
  Array x;             ///< [N, H, W, C]
  Array argmax_codes;  ///< u8 or i32, below 2^24.
  Array out;           ///< [N, H', W', C]
};

/// out = (x - mean) / sqrt(variance + eps) * weight + bias + residual, with optional ReLU. All arrays of
/// shape [S, P, C] have one dtype. BatchNorm treats its batch as a single sample.
///
/// The CPU also accepts the planar layout [S, B, C, P], where a sample has B images.
struct ChannelNorm {
  double eps;
  bool relu;
  Array x;             ///< [S, P, C]
  Array moments;       ///< [2, S, C], in the compute dtype: the means, then the variances.
  Array weight, bias;  ///< Optional, [C], of any floating dtype.
};

struct ChannelNormGradients {
  /// The number of channels that share moments, which then depend on x; or 0 if the moments are constants.
  int64_t group;
  Array grad;
  Array out;           ///< Needed only if ReLU followed a residual. Otherwise its sign is recomputed.
  Array x, residual;   ///< Optional results. Each may alias an input.
  Array weight, bias;  ///< [S, C], in the compute dtype: each sample's term.
};

}  // namespace cairn
