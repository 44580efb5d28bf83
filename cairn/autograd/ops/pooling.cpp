// Pooling and upsampling. Each links pixels of the result to pixels of the input, along the two axes
// separately, and its gradient follows the same links the other way.
#include <cmath>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/convolution.h"
#include "cairn/autograd/ops/detail/channels_last.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/spatial.h"

namespace cairn {
namespace {

using Mode = Resampling::Mode;

/// A sparse matrix from one axis of the input to that axis of the result.
struct Links {
  struct Link {
    int64_t to, from;
    double value;  // A weight, or for a maximum the position in the window.
  };

  Array table(bool transposed, Device device) const {
    std::vector<int64_t> counts(transposed ? from_size : to_size);
    int64_t taps = 1;
    for (const Link& link : links) taps = std::max(taps, ++counts[transposed ? link.from : link.to]);
    std::vector<double> entries(counts.size() * taps * 2, -1);
    std::fill(counts.begin(), counts.end(), 0);
    for (const Link& link : links) {
      const int64_t row = transposed ? link.from : link.to, at = 2 * (row * taps + counts[row]++);
      entries[at] = static_cast<double>(transposed ? link.to : link.from);
      entries[at + 1] = link.value;
    }
    return Array::from_host(entries.data(), {std::ssize(counts), taps, 2}, DType::f64, device);
  }

  int64_t from_size, to_size;
  std::vector<Link> links{};
};

struct Windows {
  std::string_view name, transposed_name;
  std::array<Links, 2> axes;
  int64_t codes = 0;  // For a maximum, the positions in a window.
};

/// Pictures with too few channels to fill a vector, lying plane by plane. Each plane is then an image of its
/// own.
bool is_planar(const Array& x) { return 1 < x.size(1) && x.size(1) <= 4 && x.layout().is_contiguous(); }

/// Inputs: x, and for `gather` and `scatter` the argmax codes, which `max` has as a second output.
class Resample final : public Op {
 public:
  Resample(std::shared_ptr<const Windows> windows, Mode mode, bool transposed)
      : windows_(std::move(windows)), mode_(mode), transposed_(transposed) {}

  std::string_view name() const override { return transposed_ ? windows_->transposed_name : windows_->name; }

  int64_t flops(std::span<const Array> inputs) const override {
    const auto& [rows, columns] = windows_->axes;
    return inputs[0].size(0) * inputs[0].size(1) * std::ssize(rows.links) * std::ssize(columns.links);
  }

  Arrays forward(std::span<Array> inputs) const override {
    const Device device = inputs[0].device();
    const auto& [rows, columns] = windows_->axes;
    const Shape shape{inputs[0].size(0), inputs[0].size(1), transposed_ ? rows.from_size : rows.to_size,
                      transposed_ ? columns.from_size : columns.to_size};
    if (mode_ == Mode::sum && is_planar(inputs[0])) {
      Array planes = inputs[0].reshaped({shape[0] * shape[1], 1, inputs[0].size(2), inputs[0].size(3)});
      return {forward({&planes, 1})[0].reshaped(shape)};
    }
    const Array out = empty_channels_last(shape, inputs[0].dtype(), device);
    Array argmax_codes = inputs.size() > 1 ? channels_last(inputs[1]) : Array();
    if (mode_ == Mode::max)
      argmax_codes = empty_channels_last(shape, windows_->codes <= 256 ? DType::u8 : DType::i32, device);
    if (out.numel() > 0) {
      backend(device).resample({mode_, rows.table(transposed_, device), columns.table(transposed_, device),
                                channels_last(inputs[0]), argmax_codes, out});
    }
    if (mode_ == Mode::max) return {channels_first(out), channels_first(argmax_codes)};
    return {channels_first(out)};
  }

  void save(Saver& saver) const override {
    if (mode_ != Mode::sum) mode_ == Mode::max ? saver.output(1) : saver.input(1);
  }

  Tensors backward(Backward& context) const override {
    Tensors gradients(context.input_count());
    if (mode_ == Mode::sum) {
      gradients[0] = call(Resample(windows_, mode_, !transposed_), std::move(context.grad()));
    } else {
      gradients[0] = call(Resample(windows_, transposed_ ? Mode::gather : Mode::scatter, !transposed_),
                          std::move(context.grad()), mode_ == Mode::max ? context.output(1) : context.input(1));
    }
    return gradients;
  }

 private:
  std::shared_ptr<const Windows> windows_;
  Mode mode_;
  bool transposed_;
};

enum class Kind : uint8_t { max, average, interpolation };

/// `make_links(axis, size)` gives the links of axis 0 or 1.
Tensor resample(std::string_view op, Kind kind, const Tensor& x,
                const std::function<Links(int, int64_t)>& make_links) {
  return on_batch(op, x, [&](const Tensor& images) {
    check(
        std::min(images.size(2), images.size(3)) > 0 && std::max(images.size(2), images.size(3)) <= kMaxPixels,
        "{}: the sides of shape {} must be from 1 to 2^30", op, x.shape());
    constexpr std::array kNames{"max_pool", "avg_pool", "interpolate"};
    constexpr std::array kTransposed{"max_pool_backward", "avg_pool_backward", "interpolate_backward"};
    const auto i = static_cast<size_t>(kind);
    Windows windows{
        kNames.at(i), kTransposed.at(i), {make_links(0, images.size(2)), make_links(1, images.size(3))}};
    if (kind == Kind::max) {
      std::array<double, 2> sides{1, 1};
      for (const int axis : {0, 1}) {
        for (const Links::Link& link : windows.axes[axis].links)
          sides[axis] = std::max(sides[axis], link.value + 1);
      }
      for (Links::Link& link : windows.axes[0].links) link.value *= sides[1];
      windows.codes = static_cast<int64_t>(sides[0] * sides[1]);
      check(windows.codes <= 1 << 24, "{}: a window of {}x{} has more than 2^24 pixels", op, sides[0],
            sides[1]);
    }
    const Mode mode = kind == Kind::max ? Mode::max : Mode::sum;
    return call(Resample(std::make_shared<const Windows>(std::move(windows)), mode, false), images);
  });
}

void check_range(std::string_view op, std::string_view what, Size2 size) {
  check(std::min(size.h, size.w) > 0 && std::max(size.h, size.w) <= kMaxPixels,
        "{}: the {} must be from 1 to 2^30, not {}", op, what, size);
}

Tensor pool(std::string_view op, Kind kind, const Tensor& x, Size2 kernel, const MaxPoolOptions& options,
            bool count_padding) {
  const Size2 strides = options.stride.value_or(kernel);
  check_range(op, "kernel's size", kernel);
  check_range(op, "stride", strides);
  check_range(op, "dilation", options.dilation);
  return resample(op, kind, x, [&](int axis, int64_t size) {
    const int64_t stride = strides[axis], padding = options.padding[axis], dilation = options.dilation[axis];
    const int64_t span = (kernel[axis] - 1) * dilation + 1;
    check(0 <= padding && padding <= kernel[axis] / 2,
          "{}: the padding {} must be from 0 to half the kernel {}", op, options.padding, kernel);
    const int64_t available_bytes = size + 2 * padding - span + (options.ceil_mode ? stride - 1 : 0);
    check(available_bytes >= 0, "{}: an input of shape {} with padding {} is smaller than a window of {}", op,
          x.shape(), options.padding, span);
    Links result{size, available_bytes / stride + 1};
    // No window starts in the padding at the end.
    if (options.ceil_mode && (result.to_size - 1) * stride >= size + padding) --result.to_size;
    for (int64_t to = 0; to < result.to_size; ++to) {
      const int64_t start = to * stride - padding, first = ceil_div(std::max<int64_t>(-start, 0), dilation);
      const int64_t end = std::min(kernel[axis], ceil_div(size - start, dilation));
      const auto count =
          static_cast<double>(count_padding ? std::min(span, size + padding - start) : end - first);
      for (int64_t tap = first; tap < end; ++tap) {
        result.links.push_back(
            {to, start + tap * dilation, kind == Kind::max ? static_cast<double>(tap - first) : 1 / count});
      }
    }
    return result;
  });
}

Tensor adaptive_pool(std::string_view op, Kind kind, const Tensor& x, Size2 sizes) {
  check_range(op, "size", sizes);
  return resample(op, kind, x, [&](int axis, int64_t size) {
    Links result{size, sizes[axis]};
    for (int64_t to = 0; to < result.to_size; ++to) {
      const int64_t first = to * size / result.to_size,
                    count = ceil_div((to + 1) * size, result.to_size) - first;
      for (int64_t tap = 0; tap < count; ++tap) {
        result.links.push_back(
            {to, first + tap, kind == Kind::max ? static_cast<double>(tap) : 1 / static_cast<double>(count)});
      }
    }
    return result;
  });
}

Links interpolation_links(const InterpolateOptions& options, int64_t from_size, int64_t to_size) {
  const auto from = static_cast<double>(from_size), to = static_cast<double>(to_size);
  const double scale = options.scale_factor ? 1 / *options.scale_factor : from / to;
  Links result{from_size, to_size};
  for (int64_t i = 0; i < to_size; ++i) {
    const auto at = static_cast<double>(i);
    double coordinate = i == 0 ? 0 : at * (from - 1) / (to - 1);
    if (!options.align_corners) coordinate = std::max((at + 0.5) * scale - 0.5, 0.0);
    // PyTorch finds the nearest pixel in f32, which decides where the product is a whole number.
    if (options.mode == Interpolation::nearest)
      coordinate = std::floor(static_cast<float>(at) * static_cast<float>(scale));
    if (options.mode == Interpolation::nearest && (to_size == from_size || to_size == 2 * from_size))
      coordinate = std::floor(at * from / to);
    coordinate = to_size == from_size ? at : std::min(coordinate, from - 1);
    const double before = std::floor(coordinate), beyond = coordinate - before;
    result.links.push_back({i, static_cast<int64_t>(before), 1 - beyond});
    if (beyond > 0) result.links.push_back({i, static_cast<int64_t>(before) + 1, beyond});
  }
  return result;
}

}  // namespace

Tensor max_pool2d(const Tensor& x, Size2 kernel, const MaxPoolOptions& options) {
  return pool("max_pool2d", Kind::max, x, kernel, options, false);
}

Tensor avg_pool2d(const Tensor& x, Size2 kernel, const AvgPoolOptions& options) {
  return pool("avg_pool2d", Kind::average, x, kernel, {options.stride, options.padding, 1, options.ceil_mode},
              options.count_include_pad);
}

Tensor adaptive_max_pool2d(const Tensor& x, Size2 size) {
  return adaptive_pool("adaptive_max_pool2d", Kind::max, x, size);
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2 size) {
  if (size == 1 && x.numel() > 0)
    return on_batch("adaptive_avg_pool2d", x, [](const Tensor& images) { return images.mean({2, 3}, true); });
  return adaptive_pool("adaptive_avg_pool2d", Kind::average, x, size);
}

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  check(options.size.has_value() != options.scale_factor.has_value(),
        "interpolate: give exactly one of size and scale_factor");
  check(options.mode == Interpolation::bilinear || !options.align_corners,
        "interpolate: align_corners applies only to the bilinear mode");
  if (options.size) check_range("interpolate", "size", *options.size);
  const Tensor input = options.keep_dtype ? x : x.to(autocast_result_dtype(x.dtype()));
  return resample("interpolate", Kind::interpolation, input, [&](int axis, int64_t size) {
    if (options.size) return interpolation_links(options, size, (*options.size)[axis]);
    const double scaled = std::floor(static_cast<double>(size) * *options.scale_factor);
    check(scaled >= 1 && scaled <= kMaxPixels, "interpolate: scaling shape {} by {} gives a side of {}",
          x.shape(), *options.scale_factor, scaled);
    return interpolation_links(options, size, static_cast<int64_t>(scaled));
  });
}

}  // namespace cairn
