#include "cairn/autograd/ops/factories.h"

#include <cmath>

#include "cairn/autograd/ops/detail/map.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/autograd/ops/sorting.h"

namespace cairn {
namespace {

using formula::id;

DType floating_dtype(std::string_view op, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::f32);
  check(is_floating(dtype), "{}: the dtype must be floating, not {}", op, dtype);
  return dtype;
}

void check_fits(std::string_view op, Scalar value, DType dtype) {
  visit_dtype(dtype, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      using Limits = std::numeric_limits<T>;
      const auto exact = value.as<long double>();
      check(Limits::min() <= exact && exact <= Limits::max(), "{}: {} does not fit in {}", op,
            value.as<double>(), dtype);
    }
  });
}

}  // namespace

Tensor tensor(const std::vector<bool>& values, const OptionalShape& shape, const TensorOptions& options) {
  return tensor(std::vector<uint8_t>(values.begin(), values.end()), shape,
                {options.dtype.value_or(DType::boolean), options.device});
}

Tensor full(const Shape& shape, Scalar value, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(value.dtype());
  check_fits("full", value, dtype);
  if (dtype == DType::boolean) value = value.as<bool>();
  return generate("full", id<formula::Copy>(), {value}, shape, compute_dtype(dtype), dtype, options.device);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) { return full(shape, 0.0, options); }
Tensor ones(const Shape& shape, const TensorOptions& options) { return full(shape, 1.0, options); }
Tensor full_like(const Tensor& x, Scalar value) { return full(x.shape(), value, x.options()); }
Tensor zeros_like(const Tensor& x) { return full_like(x, 0); }
Tensor ones_like(const Tensor& x) { return full_like(x, 1); }

Tensor eye(int64_t size, const TensorOptions& options) {
  check_shape("eye", {size, size});
  const Tensor index = arange(size, {.device = options.device});
  return (index.unsqueeze(1) == index).to(options.dtype.value_or(DType::f32));
}

Tensor arange(Scalar start, Scalar stop, Scalar step, const TensorOptions& options) {
  const bool real = is_floating(start.dtype()) || is_floating(stop.dtype()) || is_floating(step.dtype());
  const long double steps = real ? (stop.as<double>() - start.as<double>()) / step.as<double>()
                                 : (stop.as<long double>() - start.as<long double>()) / step.as<long double>();
  check(0 <= steps && steps < 0x1p56, "arange: steps of {} do not lead from {} to {}", step.as<double>(),
        start.as<double>(), stop.as<double>());
  const auto count = static_cast<int64_t>(std::ceil(steps));
  const DType dtype = options.dtype.value_or(real ? DType::f32 : DType::i64);
  if (count > 0 && dtype != DType::i64) {
    check_fits("arange", start, dtype);
    check_fits("arange", start.as<double>() + static_cast<double>(count - 1) * step.as<double>(), dtype);
  }
  return generate("arange", id<formula::MulAdd>(), {Position{}, step, start}, {count},
                  real ? DType::f64 : DType::i64, dtype, options.device);
}

Tensor arange(Scalar stop, const TensorOptions& options) { return arange(0, stop, 1, options); }

Tensor linspace(double start, double stop, int64_t count, const TensorOptions& options) {
  check_shape("linspace", {count});
  const int64_t last = std::max<int64_t>(count - 1, 1);
  const double step = (stop - start) / static_cast<double>(last);
  const Tensor i = arange(count, {DType::f64, options.device});
  // Each half counts from its own end, so that both ends are exact.
  return where(i <= last / 2, mul_add(i, step, start), mul_add(i - last, step, stop))
      .to(options.dtype.value_or(DType::f32));
}

Tensor rand(const Shape& shape, const TensorOptions& options) {
  const DType dtype = floating_dtype("rand", options);
  // Rounding to 16 bits must not reach 1.
  const double largest = is_half(dtype) ? 1 - (dtype == DType::bf16 ? 0x1p-8 : 0x1p-11) : 1;
  return generate("rand", id<formula::Minimum>(), {next_key(options.generator), largest}, shape,
                  compute_dtype(dtype), dtype, options.device);
}

Tensor randn(const Shape& shape, const TensorOptions& options) {
  const DType dtype = floating_dtype("randn", options);
  return generate("randn", id<formula::Normal>(), {next_key(options.generator), next_key(options.generator)},
                  shape, compute_dtype(dtype), dtype, options.device);
}

Tensor rand_like(const Tensor& x, Generator* generator) {
  return rand(x.shape(), {x.dtype(), x.device(), generator});
}
Tensor randn_like(const Tensor& x, Generator* generator) {
  return randn(x.shape(), {x.dtype(), x.device(), generator});
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options) {
  int64_t range = 0;
  check(low < high && !__builtin_sub_overflow(high, low, &range), "randint: [{}, {}) is empty or too wide", low,
        high);
  const DType dtype = options.dtype.value_or(DType::i64);
  check_fits("randint", low, dtype);
  check_fits("randint", high - 1, dtype);
  const auto draw = [&] {
    return generate("randint", id<formula::Copy>(), {next_key(options.generator)}, shape, DType::i64,
                    DType::i64, options.device);
  };
  Tensor draws = draw();
  // A remainder favours small values by up to range / 2^63. Where that could show, the surplus is drawn again.
  const int64_t last_fair = INT64_MAX - (INT64_MAX % range + 1) % range;
  while (range > UINT32_MAX && any(draws > last_fair).item<bool>()) {
    draws = where(draws > last_fair, draw(), draws);
  }
  return (remainder(std::move(draws), range) + low).to(dtype);
}

Tensor randperm(int64_t count, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::i64);
  check_shape("randperm", {count});
  check_fits("randperm", std::max<int64_t>(count - 1, 0), dtype);
  // Fisher and Yates's shuffle, which is sequential, so the host runs it for any device.
  const Tensor draws = rand({count}, {DType::f64, {}, options.generator});
  const double* fractions = draws.array().data<double>();
  std::vector<int64_t> order(count);
  for (int64_t i = 0; i < count; ++i) {
    const auto index = std::min(static_cast<int64_t>(fractions[i] * static_cast<double>(i + 1)), i);
    order[i] = order[index];
    order[index] = i;
  }
  return tensor(order, {}, {dtype, options.device});
}

Tensor bernoulli(const Tensor& probabilities, Generator* generator) {
  const DType dtype = floating_dtype("bernoulli", probabilities.options());
  check(all(logical_and(probabilities >= 0, probabilities <= 1)).item<bool>(),
        "bernoulli: a probability is not in [0, 1]");
  return (rand(probabilities.shape(), {compute_dtype(dtype), probabilities.device(), generator}) <
          probabilities)
      .to(dtype);
}

Tensor multinomial(const Tensor& weights, int64_t count, const MultinomialOptions& options) {
  floating_dtype("multinomial", weights.options());
  check(weights.dim() > 0 && count > 0, "multinomial: cannot draw {} from shape {}", count, weights.shape());
  const Tensor w = weights.detach().to(DType::f64);
  check(all(logical_and(w >= 0, isfinite(w))).item<bool>(),
        "multinomial: a weight is negative, infinite or NaN");
  const int64_t needed = options.replacement ? 1 : count;
  check(all(sum(w > 0, -1) >= needed).item<bool>(), "multinomial: a row has fewer than {} positive weights",
        needed);

  const TensorOptions uniform{DType::f64, w.device(), options.generator};
  // A race of exponential clocks, each as fast as its weight.
  if (!options.replacement) return topk(where(w > 0, w / -log(rand(w.shape(), uniform)), -1), count).indices;
  const Tensor bounds = cumsum(w, -1);
  return search_sorted(bounds / bounds.slice(-1, -1), rand(w.shape().with(-1, count), uniform));
}

}  // namespace cairn
