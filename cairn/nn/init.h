// Initial values for weights. Each function returns a new tensor, for `add_parameter` or `Parameter::assign`.
#pragma once

#include <numbers>

#include "cairn/autograd/tensor.h"

namespace cairn::nn::init {

Tensor uniform(const Shape& shape, double low = 0, double high = 1, const TensorOptions& options = {});
Tensor normal(const Shape& shape, double mean = 0, double std = 1, const TensorOptions& options = {});
/// A normal distribution truncated at `low` and `high`. As in PyTorch these are values, not multiples of `std`.
Tensor trunc_normal(const Shape& shape, double mean = 0, double std = 1, double low = -2, double high = 2,
                    const TensorOptions& options = {});

/// Uniform within 1 / sqrt(fan_in): PyTorch's default for the weights and biases of linear layers and
/// convolutions.
Tensor fan_in_uniform(const Shape& shape, int64_t fan_in, const TensorOptions& options = {});

// The others take a weight's shape as [out, in, ...], and a gain that suits the activation after it.

/// Glorot and Bengio's: the variance is gain² 2 / (fan_in + fan_out).
Tensor xavier_uniform(const Shape& shape, double gain = 1, const TensorOptions& options = {});
Tensor xavier_normal(const Shape& shape, double gain = 1, const TensorOptions& options = {});

enum class Fan : uint8_t { in, out };
struct KaimingOptions {
  double gain = std::numbers::sqrt2;  ///< For ReLU.
  Fan fan = Fan::in;
};
/// He and others': the variance is gain² / fan.
Tensor kaiming_uniform(const Shape& shape, const KaimingOptions& kaiming = {},
                       const TensorOptions& options = {});
Tensor kaiming_normal(const Shape& shape, const KaimingOptions& kaiming = {},
                      const TensorOptions& options = {});

}  // namespace cairn::nn::init
