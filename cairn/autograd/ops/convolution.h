// Convolutions, pooling and upsampling.
//
// Images are [N, C, H, W], or one of [C, H, W], with any strides. Results lie in memory as [N, H, W, C], which
// the kernels read directly and elementwise ops preserve. So only an input that comes in another order is ever
// copied. Averaging or interpolating a contiguous input of at most 4 channels gives a contiguous result.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

/// A number for the height and one for the width: `3` or `{3, 5}`.
struct Size2 {
  Size2(int64_t both) : h(both), w(both) {}
  Size2(int64_t height, int64_t width) : h(height), w(width) {}
  int64_t operator[](int axis) const { return axis == 0 ? h : w; }
  bool operator==(const Size2&) const = default;

  int64_t h, w;
};
std::string to_string(const Size2& size);

struct ConvOptions {
  Size2 stride = 1, padding = 0, dilation = 1;
  int64_t groups = 1;
};
struct Conv1dOptions {
  int64_t stride = 1, padding = 0, dilation = 1, groups = 1;
};
struct ConvTransposeOptions {
  Size2 stride = 1, padding = 0, output_padding = 0, dilation = 1;
  int64_t groups = 1;
};

// Operands are of one floating dtype, or autocast to one. Sums are taken in f32 or f64. A bias is [out].

/// The weight is [out, C / groups, height, width].
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});
/// x is [N, C, L] or [C, L], and the weight [out, C / groups, length].
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const Conv1dOptions& options = {});
/// The weight is [C, out / groups, height, width].
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {});

struct MaxPoolOptions {
  std::optional<Size2> stride{};  ///< The kernel's size by default.
  Size2 padding = 0, dilation = 1;
  bool ceil_mode = false;  ///< Whether a last window may hang over the edge.
};
struct AvgPoolOptions {
  std::optional<Size2> stride{};
  Size2 padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
};

/// NaN wins. Of equal elements, the first gets the gradient.
Tensor max_pool2d(const Tensor& x, Size2 kernel, const MaxPoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, Size2 kernel, const AvgPoolOptions& options = {});
/// These choose the windows that give a result of `size`.
Tensor adaptive_max_pool2d(const Tensor& x, Size2 size);
Tensor adaptive_avg_pool2d(const Tensor& x, Size2 size);

enum class Interpolation : uint8_t { nearest, bilinear };
/// Give one of `size` and `scale_factor`.
struct InterpolateOptions {
  std::optional<Size2> size{};
  std::optional<double> scale_factor{};
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;  ///< For bilinear: the centres of the corner pixels stay, not their corners.
  bool keep_dtype = false;     ///< Under `Autocast`, a 16-bit input gives a 16-bit result instead of f32.
};
/// Resizes images, up or down, with no antialiasing.
Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

}  // namespace cairn

template <>
struct fmt::formatter<cairn::Size2> : cairn::FormatAsString<cairn::Size2> {};
