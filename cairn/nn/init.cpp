#include "cairn/nn/init.h"

#include <cmath>

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/reductions.h"

namespace cairn::nn::init {
namespace {

/// Calls `draw` for at least 32 bits, so that a 16-bit result is rounded only once.
Tensor rounded(std::string_view op, const TensorOptions& options, const auto& draw) {
  const DType dtype = options.dtype.value_or(DType::f32);
  check(is_floating(dtype), "{}: the dtype must be floating, not {}", op, dtype);
  return draw(TensorOptions{compute_dtype(dtype), options.device, options.generator}).to(dtype);
}

/// Standard normal values in [low, high], by drawing again for each rejected element.
Tensor truncated(const Shape& shape, double low, double high, const TensorOptions& options) {
  // Where normal draws would mostly miss, uniform ones are thinned instead, over the range in which the density
  // is at least e^-20 of its largest.
  const bool mostly_hits = std::erf(high / std::numbers::sqrt2) - std::erf(low / std::numbers::sqrt2) > 0.5;
  const double mode = std::clamp(0.0, low, high);
  const double reach = std::sqrt(mode * mode + 40);
  const double left = std::max(low, -reach) - mode, right = std::min(high, reach) - mode;
  const auto draw = [&]() -> std::pair<Tensor, Tensor> {
    if (mostly_hits) {
      const Tensor x = randn(shape, options);
      return {x, logical_and(x >= low, x <= high)};
    }
    const Tensor offset = uniform(shape, left, right, options);
    return {offset + mode, rand(shape, options) <= exp(offset * mul_add(offset, -0.5, -mode))};
  };
  auto [values, accepted] = draw();
  while (!all(accepted).item<bool>()) {
    auto [next, next_accepted] = draw();
    values = where(accepted, std::move(values), std::move(next));
    accepted = logical_or(std::move(accepted), std::move(next_accepted));
  }
  return values;
}

double compute_fan(std::string_view op, const Shape& shape, Fan fan) {
  check(shape.size() >= 2, "{}: a weight needs at least two axes, but the shape is {}", op, shape);
  check_shape(op, shape);
  return static_cast<double>(std::max<int64_t>(shape.erased(fan == Fan::in ? 0 : 1).product(), 1));
}

double xavier_std(const Shape& shape, double gain) {
  return gain * std::sqrt(2 / (compute_fan("xavier", shape, Fan::in) + compute_fan("xavier", shape, Fan::out)));
}

double kaiming_std(const Shape& shape, const KaimingOptions& kaiming) {
  return kaiming.gain / std::sqrt(compute_fan("kaiming", shape, kaiming.fan));
}

Tensor uniform_with_std(const Shape& shape, double std, const TensorOptions& options) {
  return uniform(shape, -std::numbers::sqrt3 * std, std::numbers::sqrt3 * std, options);
}

}  // namespace

Tensor uniform(const Shape& shape, double low, double high, const TensorOptions& options) {
  check(low <= high && std::isfinite(high - low), "uniform: [{}, {}) is not a finite range", low, high);
  return rounded("uniform", options,
                 [&](const TensorOptions& wide) { return mul_add(rand(shape, wide), high - low, low); });
}

Tensor normal(const Shape& shape, double mean, double std, const TensorOptions& options) {
  check(std >= 0 && std::isfinite(mean + std), "normal: there is no distribution with mean {} and std {}", mean,
        std);
  return rounded("normal", options,
                 [&](const TensorOptions& wide) { return mul_add(randn(shape, wide), std, mean); });
}

Tensor trunc_normal(const Shape& shape, double mean, double std, double low, double high,
                    const TensorOptions& options) {
  check(std > 0 && std::isfinite(mean + std) && low < high &&
            std::abs(std::clamp(mean, low, high) - mean) < 1e6 * std,
        "trunc_normal: a distribution with mean {} and std {} has no values in [{}, {}]", mean, std, low, high);
  return rounded("trunc_normal", options, [&](const TensorOptions& wide) {
    return clamp(mul_add(truncated(shape, (low - mean) / std, (high - mean) / std, wide), std, mean), low,
                 high);
  });
}

Tensor fan_in_uniform(const Shape& shape, int64_t fan_in, const TensorOptions& options) {
  check(fan_in >= 0, "fan_in_uniform: fan_in must not be negative, but is {}", fan_in);
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  return uniform(shape, -bound, bound, options);
}

Tensor xavier_uniform(const Shape& shape, double gain, const TensorOptions& options) {
  return uniform_with_std(shape, xavier_std(shape, gain), options);
}

Tensor xavier_normal(const Shape& shape, double gain, const TensorOptions& options) {
  return normal(shape, 0, xavier_std(shape, gain), options);
}

Tensor kaiming_uniform(const Shape& shape, const KaimingOptions& kaiming, const TensorOptions& options) {
  return uniform_with_std(shape, kaiming_std(shape, kaiming), options);
}

Tensor kaiming_normal(const Shape& shape, const KaimingOptions& kaiming, const TensorOptions& options) {
  return normal(shape, 0, kaiming_std(shape, kaiming), options);
}

}  // namespace cairn::nn::init
