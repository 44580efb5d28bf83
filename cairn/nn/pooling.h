// Layers with no parameters that resize or reshape their input, mostly for `Sequential`.
#pragma once

#include "cairn/autograd/ops/convolution.h"
#include "cairn/nn/module.h"

namespace cairn::nn {

/// The base of a layer that calls a pooling function with a size, and perhaps with options.
template <auto Function, class... Options>
class Pooling : public Layer<Pooling<Function, Options...>> {
 public:
  explicit Pooling(Size2 size) : size_(size) {}
  Pooling(Size2 size, const Options&... options) requires(sizeof...(Options) > 0)
      : size_(size), options_(options...) {}

  Tensor forward(const Tensor& x) const {
    return std::apply([&](const Options&... options) { return Function(x, size_, options...); }, options_);
  }
  std::string settings() const override { return to_string(size_); }

 private:
  Size2 size_;
  std::tuple<Options...> options_;
};

/// These take the arguments of the ops after the input: `MaxPool2d(3, {.stride = 2})`.
struct MaxPool2d : Pooling<max_pool2d, MaxPoolOptions> {
  using Pooling::Pooling;
};
struct AvgPool2d : Pooling<avg_pool2d, AvgPoolOptions> {
  using Pooling::Pooling;
};
struct AdaptiveMaxPool2d : Pooling<adaptive_max_pool2d> {
  using Pooling::Pooling;
};
struct AdaptiveAvgPool2d : Pooling<adaptive_avg_pool2d> {
  using Pooling::Pooling;
};

/// `interpolate` as a layer.
class Upsample : public Layer<Upsample> {
 public:
  explicit Upsample(const InterpolateOptions& options) : options_(options) {}
  Tensor forward(const Tensor& x) const { return interpolate(x, options_); }

 private:
  InterpolateOptions options_;
};

/// Joins all axes after the batch's.
struct Flatten : Layer<Flatten> {
  Tensor forward(const Tensor& x) const { return x.flatten(1); }
};

class Unflatten : public Layer<Unflatten> {
 public:
  Unflatten(Axis axis, const Shape& sizes) : axis_(axis), sizes_(sizes) {}
  Tensor forward(const Tensor& x) const { return x.unflatten(axis_, sizes_); }
  std::string settings() const override { return to_string(sizes_); }

 private:
  Axis axis_;
  Shape sizes_;
};

}  // namespace cairn::nn
