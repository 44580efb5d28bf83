#include "cairn/autograd/ops/reductions.h"

#include <cmath>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

/// The result of reducing some axes of a shape.
struct Reduced {
  Reduced(std::string_view op, const Shape& from, const Axes& axes, bool keepdim) : keepdim_shape(from) {
    const Dims resolved = resolve_axes(op, axes, from);
    for (int axis = 0; axis < from.size(); ++axis) {
      if (resolved.contains(axis)) count *= std::exchange(keepdim_shape[axis], 1);
      if (keepdim || !resolved.contains(axis)) shape.push_back(keepdim_shape[axis]);
    }
  }
  Reduced(const Shape& from, const Shape& to) : keepdim_shape(to), shape(to) {
    while (keepdim_shape.size() < from.size()) keepdim_shape = keepdim_shape.inserted(0, 1);
  }

  Shape keepdim_shape;  // With reduced axes of size 1.
  Shape shape;
  int64_t count = 1;
};

class Reduce final : public Op {
 public:
  Reduce(Reduction reduction, const Reduced& reduced, DType dtype)
      : reduction_(reduction), reduced_(reduced), dtype_(dtype) {}

  std::string_view name() const override {
    constexpr std::array kNames{"sum", "sum_of_squares", "max", "min"};
    return kNames.at(static_cast<size_t>(reduction_));
  }

  Arrays forward(std::span<Array> inputs) const override {
    const Array out = Array::empty(reduced_.keepdim_shape, dtype_, inputs[0].device());
    backend(out.device()).reduce(reduction_, inputs[0], out);
    return {out.reshaped(reduced_.shape)};
  }

  void save(Saver& saver) const override {
    if (reduction_ != Reduction::sum) saver.input(0);
    if (reduction_ == Reduction::max || reduction_ == Reduction::min) saver.output();
  }

  Tensors backward(Backward& context) const override {
    const Tensor g = context.grad().reshape(reduced_.keepdim_shape);
    if (reduction_ == Reduction::sum) return {g.to(context.grad_dtype(0)).expand(context.shape(0))};
    if (reduction_ == Reduction::sum_of_squares) return {std::move(context.input(0)) * (g * 2)};
    const Tensor& x = context.input(0);
    const Tensor winners = logical_or(x == context.output().reshape(reduced_.keepdim_shape), isnan(x));
    return {where(winners, g / sum_to(winners, reduced_.keepdim_shape, compute_dtype(g.dtype())), 0)};
  }

 private:
  Reduction reduction_;
  Reduced reduced_;
  DType dtype_;
};

class Cumsum final : public Op {
 public:
  explicit Cumsum(DType dtype) : dtype_(dtype) {}
  std::string_view name() const override { return "cumsum"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array& x = inputs[0];
    const Array out = Array::empty(x.shape(), dtype_, x.device());
    backend(x.device()).cumsum(x, out);
    return {out};
  }

  Tensors backward(Backward& context) const override {
    return {flip(cumsum(flip(context.grad(), -1), -1), -1)};
  }

 private:
  DType dtype_;
};

DType get_sum_dtype(const Tensor& x) {
  return is_floating(x.dtype()) ? autocast_result_dtype(x.dtype()) : DType::i64;
}

/// `x` in f32 or f64, for a result that takes several ops.
Tensor widened(std::string_view op, const Tensor& x) {
  check(is_floating(x.dtype()), "{}: the tensor must be floating, not {}", op, x.dtype());
  return x.to(compute_dtype(x.dtype()));
}

Tensor extreme(Reduction reduction, const Tensor& x, const Axes& axes, bool keepdim) {
  const std::string_view op = reduction == Reduction::max ? "max" : "min";
  const Reduced reduced(op, x.shape(), axes, keepdim);
  check(reduced.count > 0, "{}: an empty axis of shape {} has no {}imum", op, x.shape(), op);
  return call(Reduce(reduction, reduced, x.dtype()), x);
}

Tensor wide_variance(std::string_view op, const Tensor& x, const Axes& axes, const VarianceOptions& options) {
  const int64_t count = Reduced(op, x.shape(), axes, false).count;
  const Tensor wide = widened(op, x);
  return sum_of_squares(wide - mean(wide, axes, true), axes, options.keepdim) /
         std::max<int64_t>(count - options.correction, 0);
}

/// The p-th root, with a gradient of zero at zero.
Tensor root(const Tensor& x, double p) {
  if (!x.requires_grad()) return p == 2 ? sqrt(x) : pow(x, 1 / p);
  const Tensor is_zero = x == 0;
  const Tensor safe = where(is_zero, 1, x);
  return where(is_zero, 0, p == 2 ? sqrt(safe) : pow(safe, 1 / p));
}

}  // namespace

Tensor Tensor::sum(const Axes& axes, KeepDim keepdim) const { return cairn::sum(*this, axes, keepdim); }
Tensor Tensor::mean(const Axes& axes, KeepDim keepdim) const { return cairn::mean(*this, axes, keepdim); }

Tensor sum(const Tensor& x, const Axes& axes, KeepDim keepdim) {
  return call(Reduce(Reduction::sum, {"sum", x.shape(), axes, keepdim}, get_sum_dtype(x)), x);
}

Tensor mean(const Tensor& x, const Axes& axes, KeepDim keepdim) {
  check(is_floating(x.dtype()), "mean: the tensor must be floating, not {}", x.dtype());
  const Reduced reduced("mean", x.shape(), axes, keepdim);
  return (call(Reduce(Reduction::sum, reduced, compute_dtype(x.dtype())), x) / reduced.count).to(x.dtype());
}

Tensor sum_to(const Tensor& x, const Shape& shape, DType dtype) {
  check(broadcasts_to(shape, x.shape()), "sum_to: shape {} does not broadcast to {}", shape, x.shape());
  return call(Reduce(Reduction::sum, {x.shape(), shape}, dtype), x);
}

Tensor sum_of_squares(const Tensor& x, const Axes& axes, KeepDim keepdim) {
  check(is_floating(x.dtype()), "sum_of_squares: the tensor must be floating, not {}", x.dtype());
  return call(
      Reduce(Reduction::sum_of_squares, {"sum_of_squares", x.shape(), axes, keepdim}, compute_dtype(x.dtype())),
      x);
}

Tensor var(const Tensor& x, const Axes& axes, const VarianceOptions& options) {
  return wide_variance("var", x, axes, options).to(x.dtype());
}

Tensor stddev(const Tensor& x, const Axes& axes, const VarianceOptions& options) {
  return root(wide_variance("stddev", x, axes, options), 2).to(x.dtype());
}

Tensor max(const Tensor& x, const Axes& axes, KeepDim keepdim) {
  return extreme(Reduction::max, x, axes, keepdim);
}
Tensor min(const Tensor& x, const Axes& axes, KeepDim keepdim) {
  return extreme(Reduction::min, x, axes, keepdim);
}

Tensor any(const Tensor& x, const Axes& axes, KeepDim keepdim) {
  return call(Reduce(Reduction::sum, {"any", x.shape(), axes, keepdim}, DType::i64), x.to(DType::boolean)) > 0;
}

Tensor all(const Tensor& x, const Axes& axes, KeepDim keepdim) {
  resolve_axes("all", axes, x.shape());
  return logical_not(any(logical_not(x), axes, keepdim));
}

Tensor logsumexp(const Tensor& x, const Axes& axes, KeepDim keepdim) {
  const Reduced reduced("logsumexp", x.shape(), axes, keepdim);
  const Tensor wide = widened("logsumexp", x);
  if (reduced.count == 0) return log(sum(x, axes, keepdim));
  // The result does not depend on the shift, so neither does any derivative.
  const Tensor peak = max(wide.detach(), axes, true);
  const Tensor shift = where(isfinite(peak), peak, 0);
  return (log(sum(exp(wide - shift), axes, true)) + shift)
      .reshape(reduced.shape)
      .to(autocast_result_dtype(x.dtype()));
}

Tensor norm(const Tensor& x, double p, const Axes& axes, KeepDim keepdim) {
  check(p > 0, "norm: p must be positive, not {}", p);
  check(is_floating(x.dtype()), "norm: the tensor must be floating, not {}", x.dtype());
  resolve_axes("norm", axes, x.shape());
  const DType dtype = autocast_result_dtype(x.dtype());
  if (p == 1) return sum(abs(x), axes, keepdim);
  if (std::isinf(p)) return max(abs(x.to(dtype)), axes, keepdim);
  if (p == 2) return root(sum_of_squares(x, axes, keepdim), 2).to(dtype);
  const Tensor is_zero = x == 0;
  return root(sum(where(is_zero, 0, pow(where(is_zero, 1, abs(widened("norm", x))), p)), axes, keepdim), p)
      .to(dtype);
}

Tensor normalize(const Tensor& x, double p, Axis axis, double eps) {
  const Tensor wide = widened("normalize", x);
  return (wide / clamp_min(norm(wide, p, resolve_axis("normalize", axis, x.shape()), true), eps))
      .to(autocast_result_dtype(x.dtype()));
}

Tensor cosine_similarity(const Tensor& a, const Tensor& b, Axis axis, double eps) {
  const Shape shape = broadcast_shapes("cosine_similarity", a.shape(), b.shape());
  axis = resolve_axis("cosine_similarity", axis, shape);
  const auto unit = [&](const Tensor& x) {
    return normalize(widened("cosine_similarity", x).expand(shape), 2, axis, eps);
  };
  return sum(unit(a) * unit(b), axis).to(autocast_result_dtype(promote(a.dtype(), b.dtype())));
}

Tensor cumsum(const Tensor& x, Axis axis) {
  axis = resolve_axis("cumsum", axis, x.shape());
  return call(Cumsum(get_sum_dtype(x)), x.transpose(axis, -1)).transpose(axis, -1);
}

bool equal(const Tensor& a, const Tensor& b) { return a.shape() == b.shape() && all(a == b).item<bool>(); }

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol) {
  const Tensor x = a.detach().to(DType::f64);
  const Tensor y = b.detach().to(DType::f64);
  const Tensor gap = abs(x - y);
  return all(logical_or(x == y, logical_and(isfinite(gap), gap <= atol + rtol * abs(y)))).item<bool>();
}

}  // namespace cairn
