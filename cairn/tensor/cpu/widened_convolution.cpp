// Convolutions of 16-bit operands that the processor cannot multiply directly, in bounded workspace. Each tile
// is converted to f32 and convolved by the f32 kernels. A tile is a few images or, if one image is too large, a
// strip of its rows with the vertical padding made explicit. The tiles depend on shapes alone.
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/cpu/convolution.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn::cpu {
namespace {

/// Of a tile's x and y together. A larger weight raises the limit, since each tile reorders the weight.
constexpr int64_t kMaxTileElements = int64_t{1} << 21;

Array widen(const Array& array) {
  return array.dtype() == DType::f32 ? array : array.copy(DType::f32, MemoryCategory::workspace);
}

/// The rows of `images` in `rows`, which may extend past either edge.
Array slice_rows(const Array& images, IndexRange rows) {
  const IndexRange valid = IndexRange{0, images.size(1)}.intersect(rows);
  return images.sliced(1, valid.begin, valid.size());
}

class WidenedConvolution {
 public:
  explicit WidenedConvolution(const Convolution& params) : params_(params), wide_(params) {
    const bool needs_buffer = params.result == ConvRole::weight && params.weight.dtype() != DType::f32;
    wide_.weight = needs_buffer ? Array::workspace(params.weight.shape(), DType::f32) : widen(params.weight);
    wide_.accumulate = params.result == ConvRole::weight && params.accumulate && !needs_buffer;
    if (params.bias.defined()) wide_.bias = widen(params.bias);
    params_.bias = {};  // The f32 kernels add it.
  }

  void run() {
    const Array &x = params_.x, &y = params_.y;
    const int64_t max_elements = std::max(kMaxTileElements, params_.weight.numel());
    const int64_t image_count = x.size(0), image_elements = (x.numel() + y.numel()) / image_count;
    if (image_elements <= max_elements) {
      const int64_t step = ceil_div(image_count, ceil_div(image_count, max_elements / image_elements));
      for (int64_t first = 0; first < image_count; first += step)
        convolve_images(first, std::min(step, image_count - first));
    } else {
      wide_.geometry.padding[0] = 0;
      const int64_t height = y.size(1), step = ceil_div(height, ceil_div(image_elements, max_elements));
      for (int64_t image = 0; image < image_count; ++image) {
        for (int64_t row = 0; row < height; row += step)
          convolve_strip(x.sliced(0, image, 1), y.sliced(0, image, 1), {row, std::min(row + step, height)});
      }
    }
    if (params_.result == ConvRole::weight && params_.weight.dtype() != DType::f32)
      params_.store_result(wide_.weight);
  }

 private:
  void convolve_images(int64_t first, int64_t count) {
    const Array x = params_.x.sliced(0, first, count), y = params_.y.sliced(0, first, count);
    const Array result =
        convolve_tile(params_.result == ConvRole::x ? Array::workspace(x.shape(), DType::f32) : widen(x), y);
    if (params_.result != ConvRole::weight) store_tile(result, params_.result == ConvRole::x ? x : y);
  }

  /// `y_rows` of one image. For the gradient of x, the rows of x up to where the next strip's windows begin.
  void convolve_strip(const Array& x, const Array& y, IndexRange y_rows) {
    const ConvGeometry& g = params_.geometry;
    const int64_t window_height = (params_.weight.size(2) - 1) * g.dilation[0] + 1;
    const auto find_window_start = [&](int64_t y_row) { return y_row * g.stride[0] - g.padding[0]; };
    const IndexRange owned_rows{find_window_start(y_rows.begin),
                                y_rows.end == y.size(1) ? x.size(1) : find_window_start(y_rows.end)};
    // Earlier windows overlap the owned rows, and so add to their gradient.
    if (params_.result == ConvRole::x)
      y_rows.begin = std::max<int64_t>(y_rows.begin - (window_height - 1) / g.stride[0], 0);
    // The most rows that give `y_rows` and no further row.
    const IndexRange x_rows{find_window_start(y_rows.begin), find_window_start(y_rows.end) + window_height - 1};
    const Array strip = Array::workspace(x.shape().with(1, x_rows.size()), DType::f32);
    const auto slice_strip = [&](IndexRange rows) {
      const IndexRange valid = rows.intersect({0, x.size(1)});
      return strip.sliced(1, valid.begin - x_rows.begin, valid.size());
    };
    if (params_.result != ConvRole::x) {
      if (x_rows.begin < 0 || x_rows.end > x.size(1)) fill(strip, 0);
      backend(Device{}).copy(slice_rows(x, x_rows), slice_strip(x_rows));
    }
    const Array result = convolve_tile(strip, slice_rows(y, y_rows));
    if (params_.result == ConvRole::y) store_tile(result, slice_rows(y, y_rows));
    if (params_.result == ConvRole::x && owned_rows.size() > 0)
      store_tile(slice_strip(owned_rows), slice_rows(x, owned_rows));
  }

  /// Returns the f32 result.
  Array convolve_tile(const Array& wide_x, const Array& y) {
    Convolution tile = wide_;
    tile.x = wide_x;
    tile.y = params_.result == ConvRole::y ? Array::workspace(y.shape(), DType::f32) : widen(y);
    backend(Device{}).convolve(tile);
    wide_.accumulate = params_.result == ConvRole::weight;
    return tile.out();
  }

  void store_tile(const Array& result, const Array& target) const {
    Convolution tile = params_;
    (params_.result == ConvRole::x ? tile.x : tile.y) = target;
    tile.store_result(result);
  }

  Convolution params_;
  Convolution wide_;  ///< What the tiles share: the geometry, and the weight and bias in f32.
};

}  // namespace

void convolve_widened(const Convolution& params) { WidenedConvolution(params).run(); }

}  // namespace cairn::cpu
