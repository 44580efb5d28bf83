// Reductions. `axes` is one axis, a list, or `{}` for all. 16-bit floats are summed in f32.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

/// Integers and bools give i64.
Tensor sum(const Tensor& x, const Axes& axes = {}, KeepDim keepdim = false);
Tensor mean(const Tensor& x, const Axes& axes = {}, KeepDim keepdim = false);
/// Sums over the axes along which `shape` broadcasts to the shape of `x`, giving `dtype`.
Tensor sum_to(const Tensor& x, const Shape& shape, DType dtype);
/// The sum of squares in one pass, as f32 or f64.
Tensor sum_of_squares(const Tensor& x, const Axes& axes = {}, KeepDim keepdim = false);

struct VarianceOptions {
  int64_t correction = 1;  ///< The divisor is the count minus this.
  bool keepdim = false;
};
Tensor var(const Tensor& x, const Axes& axes = {}, const VarianceOptions& options = {});
Tensor stddev(const Tensor& x, const Axes& axes = {}, const VarianceOptions& options = {});

/// PyTorch's `amax` and `amin`: NaN wins, and ties share the gradient. See `argmax` for positions.
Tensor max(const Tensor& x, const Axes& axes = {}, KeepDim keepdim = false);
Tensor min(const Tensor& x, const Axes& axes = {}, KeepDim keepdim = false);
/// These take any dtype, and give bool.
Tensor any(const Tensor& x, const Axes& axes = {}, KeepDim keepdim = false);
Tensor all(const Tensor& x, const Axes& axes = {}, KeepDim keepdim = false);

/// log(sum(exp(x))), with no overflow.
Tensor logsumexp(const Tensor& x, const Axes& axes = {}, KeepDim keepdim = false);
/// The vector norm, for `p` positive or infinite. Its gradient at zero is zero.
Tensor norm(const Tensor& x, double p = 2, const Axes& axes = {}, KeepDim keepdim = false);
/// `x` divided by its norm along `axis`, or by `eps` if that is larger.
Tensor normalize(const Tensor& x, double p = 2, Axis axis = 1, double eps = 1e-12);
/// The cosine of the angle between the vectors along `axis`. The two broadcast.
Tensor cosine_similarity(const Tensor& a, const Tensor& b, Axis axis = 1, double eps = 1e-8);

/// Element i along `axis` is the sum of elements 0 to i.
Tensor cumsum(const Tensor& x, Axis axis);

/// Whether shapes and all values are the same. NaN equals nothing.
[[nodiscard]] bool equal(const Tensor& a, const Tensor& b);
/// Whether |a - b| <= atol + rtol |b| everywhere.
[[nodiscard]] bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

}  // namespace cairn
