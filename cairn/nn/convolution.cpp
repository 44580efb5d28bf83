#include "cairn/nn/convolution.h"

#include "cairn/nn/init.h"

namespace cairn::nn {
namespace {

/// [first, second / groups, kernel...].
Shape weight_shape(std::string_view layer, int64_t first, int64_t second, int64_t groups, const Shape& kernel) {
  check(first > 0 && second > 0 && groups > 0 && first % groups == 0 && second % groups == 0,
        "{}: the numbers of channels, {} and {}, must be positive multiples of that of groups, {}", layer,
        first, second, groups);
  check(*std::min_element(kernel.begin(), kernel.end()) > 0, "{}: the kernel's size must be positive, not {}",
        layer, kernel);
  return kernel.inserted(0, second / groups).inserted(0, first);
}

Tensor default_weight(const Shape& shape, const TensorOptions& options) {
  return init::fan_in_uniform(shape, shape.erased(0).product(), options);
}

Tensor initial_bias(bool has_bias, int64_t out, const Parameter& weight) {
  return has_bias ? init::fan_in_uniform({out}, weight.shape().erased(0).product()) : Tensor();
}

std::string format_settings(int64_t in, int64_t out, Size2 kernel, const ConvOptions& options,
                            const Parameter& bias) {
  std::string text = fmt::format("{} -> {}, kernel {}", in, out, kernel);
  if (options.stride != 1) text += fmt::format(", stride {}", options.stride);
  if (options.padding != 0) text += fmt::format(", padding {}", options.padding);
  if (options.dilation != 1) text += fmt::format(", dilation {}", options.dilation);
  if (options.groups != 1) text += fmt::format(", {} groups", options.groups);
  return bias.defined() ? text : text + ", no bias";
}

}  // namespace

Conv1d::Conv1d(int64_t in, int64_t out, int64_t kernel, const Conv1dLayerOptions& options)
    : weight(
          add_parameter("weight", weight_shape("Conv1d", out, in, options.groups, {kernel}), default_weight)),
      bias(add_parameter("bias", initial_bias(options.bias, out, weight))),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

std::string Conv1d::settings() const {
  const Shape& w = weight.shape();
  return format_settings(w[1] * options_.groups, w[0], w[2],
                         {options_.stride, options_.padding, options_.dilation, options_.groups}, bias);
}

Conv2d::Conv2d(int64_t in, int64_t out, Size2 kernel, const ConvLayerOptions& options)
    : weight(add_parameter("weight", weight_shape("Conv2d", out, in, options.groups, {kernel.h, kernel.w}),
                           options.init ? options.init : default_weight)),
      bias(add_parameter("bias", initial_bias(options.bias, out, weight))),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

std::string Conv2d::settings() const {
  const Shape& w = weight.shape();
  return format_settings(w[1] * options_.groups, w[0], {w[2], w[3]}, options_, bias);
}

ConvTranspose2d::ConvTranspose2d(int64_t in, int64_t out, Size2 kernel,
                                 const ConvTransposeLayerOptions& options)
    : weight(add_parameter("weight",
                           weight_shape("ConvTranspose2d", in, out, options.groups, {kernel.h, kernel.w}),
                           default_weight)),
      bias(add_parameter("bias", initial_bias(options.bias, out, weight))),
      options_{options.stride, options.padding, options.output_padding, options.dilation, options.groups} {}

std::string ConvTranspose2d::settings() const {
  const Shape& w = weight.shape();
  return format_settings(w[0], w[1] * options_.groups, {w[2], w[3]},
                         {options_.stride, options_.padding, options_.dilation, options_.groups}, bias);
}

}  // namespace cairn::nn
