#include "cairn/autograd/ops/normalization.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

class Softmax final : public Op {
 public:
  static Tensor apply(const Tensor& x, Axis axis, bool log) {
    const Softmax op(log, autocast_result_dtype(x.dtype()));
    check(is_floating(x.dtype()), "{}: the tensor must be floating, not {}", op.name(), x.dtype());
    axis = resolve_axis(op.name(), axis, x.shape());
    return call(op, x.transpose(axis, -1)).transpose(axis, -1);
  }

  std::string_view name() const override { return log_ ? "log_softmax" : "softmax"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array out = Array::empty(inputs[0].shape(), dtype_, inputs[0].device());
    backend(out.device()).softmax(inputs[0], log_, out);
    return {out};
  }

  void save(Saver& saver) const override { saver.output(); }

  Tensors backward(Backward& context) const override {
    const DType wide = compute_dtype(context.grad().dtype());
    const Tensor& y = context.output();
    Tensor g = std::exchange(context.grad(), {}).to(wide);
    if (!log_) g = y * std::move(g);  // In the order of y, which the passes below then share.
    const Tensor total = -sum(g, -1, true);
    return {mul_add(log_ ? exp(y.to(wide)) : y, total, std::move(g))};
  }

 private:
  Softmax(bool log, DType dtype) : log_(log), dtype_(dtype) {}
  bool log_;
  DType dtype_;
};

/// Which of x, weight and bias are present or needed.
using Three = std::array<bool, 3>;

/// Inputs: the gradient, x, and if present the weight and a sum to add the gradient of x to. Outputs: the
/// needed gradients.
class NormBackward final : public Op {
 public:
  NormBackward(NormSpec spec, Three needed, DType x_dtype, bool has_sum)
      : spec_(spec), needed_(needed), x_dtype_(x_dtype), has_sum_(has_sum) {}
  std::string_view name() const override { return spec_.center ? "layer_norm_backward" : "rms_norm_backward"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array& x = inputs[1];
    const DType wide = compute_dtype(x.dtype());
    NormGradients gradients;
    if (has_sum_) {
      const bool reusable = inputs.back().is_sole_owner() && inputs.back().layout().is_contiguous();
      gradients.x_addend = reusable ? gradients.x = std::move(inputs.back()).writable() : inputs.back();
      inputs = inputs.first(inputs.size() - 1);
    }
    if (needed_[0] && !gradients.x.defined()) gradients.x = Array::empty(x.shape(), x_dtype_, x.device());
    if (needed_[1]) gradients.weight = Array::empty({x.size(-1)}, wide, x.device());
    if (needed_[2]) gradients.bias = Array::empty({x.size(-1)}, wide, x.device());
    backend(x.device()).norm_backward(spec_, x, inputs.size() > 2 ? inputs[2] : Array(), inputs[0], gradients);
    Arrays outputs;
    for (const Array& gradient : {gradients.x, gradients.weight, gradients.bias}) {
      if (gradient.defined()) outputs.push_back(gradient);
    }
    return outputs;
  }

 private:
  NormSpec spec_;
  Three needed_;
  DType x_dtype_;
  bool has_sum_;
};

/// Inputs: x, then the weight and the bias if present. Backward recomputes each row's statistics, which costs
/// little while the row is in cache.
class Norm final : public Op {
 public:
  Norm(NormSpec spec, bool has_weight, bool has_bias, DType dtype)
      : spec_(spec),
        weight_(has_weight ? 1 : -1),
        bias_(has_bias ? 1 + static_cast<int>(has_weight) : -1),
        dtype_(dtype) {}
  std::string_view name() const override { return spec_.center ? "layer_norm" : "rms_norm"; }

  Arrays forward(std::span<Array> inputs) const override {
    const auto optional = [&](int i) { return i < 0 ? Array() : inputs[i]; };
    const Array out = Array::empty(inputs[0].shape(), dtype_, inputs[0].device());
    backend(out.device()).norm(spec_, inputs[0], optional(weight_), optional(bias_), out);
    return {out};
  }

  void save(Saver& saver) const override {
    if (saver.needs(0) || (weight_ > 0 && saver.needs(weight_))) saver.input(0);
    if (saver.needs(0) && weight_ > 0) saver.input(weight_);
  }

  Tensors backward(Backward& context) const override {
    const std::array<int, 3> position{0, weight_, bias_};
    const Three needed{context.needs(0), context.needs(weight_), context.needs(bias_)};
    Tensors gradients(context.input_count());
    if (needed[2]) gradients[bias_] = context.grad();
    if (!needed[0] && !needed[1]) return gradients;

    Tensors inputs{context.grad(), context.input(0)};
    if (needed[0] && weight_ > 0) inputs.push_back(context.input(weight_));
    if (context.recording()) {
      composite(inputs, needed, gradients);
      return gradients;
    }
    const DType x_dtype = needed[0] ? context.grad_dtype(0) : dtype_;
    // In a residual network x has another gradient already, and adding to it here saves a pass over both.
    Tensor sum = context.take_sum(0);
    const auto op = std::make_shared<NormBackward>(spec_, needed, x_dtype, sum.defined());
    if (sum.defined()) inputs.push_back(std::move(sum));
    const Tensors results = dispatch(op, std::move(inputs));
    for (size_t i = 0, next = 0; i < needed.size(); ++i) {
      if (needed[i]) gradients[position[i]] = results[next++];
    }
    return gradients;
  }

 private:
  void composite(const Tensors& inputs, Three needed, Tensors& gradients) const {
    const DType wide = compute_dtype(inputs[1].dtype());
    const auto centered = [&](const Tensor& t) { return spec_.center ? t - mean(t, -1, true) : t; };
    const Tensor g = inputs[0].to(wide);
    const Tensor x = centered(inputs[1].to(wide));
    const Tensor scale = rsqrt(mean(square(x), -1, true) + spec_.eps);
    const Tensor unit = x * scale;
    if (needed[1]) gradients[weight_] = g * unit;
    if (!needed[0]) return;
    const Tensor h = weight_ > 0 ? g * inputs[2] : g;
    gradients[0] = (centered(h) - unit * mean(h * unit, -1, true)) * scale;
  }

  NormSpec spec_;
  int weight_, bias_;  // Positions among the inputs, or -1.
  DType dtype_;
};

Tensor normalize(bool center, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const NormOptions& options) {
  const std::string_view op = center ? "layer_norm" : "rms_norm";
  const DType dtype = options.dtype.value_or(autocast_result_dtype(x.dtype()));
  check(is_floating(x.dtype()) && is_floating(dtype), "{}: the dtype must be floating, not {}", op,
        std::min(x.dtype(), dtype));
  check(options.eps >= 0, "{}: eps must not be negative, but is {}", op, options.eps);
  const Tensor& model = weight.defined() ? weight : bias;
  const int first = x.dim() - (model.defined() ? std::max(model.dim(), 1) : 1);
  check(first >= 0, "{}: an input of shape {} has too few axes", op, x.shape());

  Tensors inputs{x.flatten(first)};
  for (const Tensor& affine : {weight, bias}) {
    if (!affine.defined()) continue;
    check(affine.shape() == x.shape().range(first, x.dim()),
          "{}: an input of shape {} does not end in the parameter's shape {}", op, x.shape(), affine.shape());
    check(compute_dtype(affine.dtype()) == compute_dtype(x.dtype()), "{}: dtypes differ: {} and {}", op,
          x.dtype(), affine.dtype());
    inputs.push_back(affine.flatten());
  }
  const auto norm =
      std::make_shared<Norm>(NormSpec{options.eps, center}, weight.defined(), bias.defined(), dtype);
  return dispatch(norm, std::move(inputs))[0].reshape(x.shape());
}

}  // namespace

Tensor softmax(const Tensor& x, Axis axis) { return Softmax::apply(x, axis, false); }
Tensor log_softmax(const Tensor& x, Axis axis) { return Softmax::apply(x, axis, true); }

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, const NormOptions& options) {
  return normalize(true, x, weight, bias, options);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, const NormOptions& options) {
  return normalize(false, x, weight, {}, options);
}

}  // namespace cairn
