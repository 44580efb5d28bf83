#include "cairn/autograd/ops/elementwise.h"

#include "cairn/autograd/modes.h"
#include "cairn/autograd/ops/detail/map.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/reductions.h"

namespace cairn {
namespace {

namespace f = formula;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

DType dtype_of(const Operand& operand) {
  return operand.number ? operand.number->dtype() : operand.tensor.dtype();
}
bool is_bool(const Operand& operand) {
  return (operand.number || operand.tensor.defined()) && dtype_of(operand) == DType::boolean;
}
bool both_integral(const Operand& a, const Operand& b) {
  return !is_floating(dtype_of(a)) && !is_floating(dtype_of(b));
}

void check_divisor(std::string_view op, const Operand& a, const Operand& b) {
  if (!both_integral(a, b)) return;
  check(b.number ? b.number->as<bool>() : all(b.tensor).item<bool>(), "{}: integer division by zero", op);
}

/// Checks first, so that an error leaves `x` as it was.
template <class Formula>
Tensor& update(Tensor& x, Operand y) {
  constexpr f::Info info = Formula::info;
  const DType dtype = x.dtype();
  if (!y.number) {
    check(broadcasts_to(y.tensor.shape(), x.shape()),
          "{}: shape {} does not broadcast to the target's shape {}", info.name, y.tensor.shape(), x.shape());
    check(y.tensor.device() == x.device(), "{}: inputs are on different devices: {} and {}", info.name,
          x.device(), y.tensor.device());
  }
  const bool integral = info.kind != f::Kind::real && !is_floating(dtype_of(y));
  const bool boolean = integral && !std::same_as<Formula, f::Sub> && dtype_of(y) == DType::boolean;
  check(is_floating(dtype) || (dtype == DType::boolean ? boolean : integral),
        "{}: the result cannot be stored in a tensor of {}", info.name, dtype);
  return x.update_value(info.name,
                        [&](Tensor value) { return map<Formula>(std::move(value), std::move(y)).to(dtype); });
}

/// A bound that no element of `x` exceeds, and that does not promote it.
Scalar unbounded(const Tensor& x, int sign) {
  return is_floating(x.dtype()) ? Scalar(sign * kInfinity) : Scalar(sign > 0 ? INT64_MAX : INT64_MIN);
}

void check_probability(double p) {
  check(0 <= p && p <= 1, "dropout: the probability must be in [0, 1], not {}", p);
}

}  // namespace

Tensor operator+(Operand a, Operand b) { return map<f::Add>(std::move(a), std::move(b)); }
Tensor operator*(Operand a, Operand b) { return map<f::Mul>(std::move(a), std::move(b)); }
Tensor operator/(Operand a, Operand b) { return map<f::Div>(std::move(a), std::move(b)); }

Tensor operator-(Operand a, Operand b) {
  check(!is_bool(a) || !is_bool(b), "sub: not defined for bool tensors; use != or convert them");
  return map<f::Sub>(std::move(a), std::move(b));
}

Tensor operator-(Tensor x) {
  check(x.dtype() != DType::boolean, "neg: not defined for bool tensors; use logical_not");
  return map<f::Neg>(std::move(x));
}

Tensor& operator+=(Tensor& x, Operand y) { return update<f::Add>(x, std::move(y)); }
Tensor& operator-=(Tensor& x, Operand y) { return update<f::Sub>(x, std::move(y)); }
Tensor& operator*=(Tensor& x, Operand y) { return update<f::Mul>(x, std::move(y)); }
Tensor& operator/=(Tensor& x, Operand y) { return update<f::Div>(x, std::move(y)); }

Tensor mul_add(Operand a, Operand b, Operand c) {
  return map<f::MulAdd>(std::move(a), std::move(b), std::move(c));
}

Tensor floor_divide(Operand a, Operand b) {
  check_divisor("floor_divide", a, b);
  return map<f::FloorDivide>(std::move(a), std::move(b));
}

Tensor remainder(Operand a, Operand b) {
  check_divisor("remainder", a, b);
  return map<f::Remainder>(std::move(a), std::move(b));
}

Tensor pow(Operand base, Operand exponent) {
  if (exponent.number && !base.number) {
    const auto power = exponent.number->as<double>();
    check(power >= 0 || !both_integral(base, exponent), "pow: integers have no negative power such as {}",
          power);
    if (is_floating(base.tensor.dtype())) {  // The powers that PyTorch too computes by other means.
      Tensor& x = base.tensor;
      if (power == 2) return square(std::move(x));
      if (power == 3) return map<f::Cube, AutocastPolicy::f32>(std::move(x));
      if (power == 0.5) return map<f::Sqrt, AutocastPolicy::f32>(std::move(x));
      if (power == -0.5) return rsqrt(std::move(x));
      if (power == -1) return reciprocal(std::move(x));
    }
  }
  return map<f::Pow, AutocastPolicy::f32>(std::move(base), std::move(exponent));
}

Tensor maximum(Operand a, Operand b) { return map<f::Maximum>(std::move(a), std::move(b)); }
Tensor minimum(Operand a, Operand b) { return map<f::Minimum>(std::move(a), std::move(b)); }

Tensor clamp(Tensor x, Operand low, Operand high) {
  return map<f::Clamp>(std::move(x), std::move(low), std::move(high));
}

Tensor clamp_min(Tensor x, Operand low) {
  const Scalar high = unbounded(x, 1);
  return clamp(std::move(x), std::move(low), high);
}

Tensor clamp_max(Tensor x, Operand high) {
  const Scalar low = unbounded(x, -1);
  return clamp(std::move(x), low, std::move(high));
}

Tensor where(Tensor condition, Operand a, Operand b) {
  check(condition.dtype() == DType::boolean, "where: the condition must be bool, not {}", condition.dtype());
  return map<f::Where>(std::move(condition), std::move(a), std::move(b));
}

Tensor masked_fill(Tensor x, Tensor mask, Operand value) {
  check(mask.dtype() == DType::boolean, "masked_fill: the mask must be bool, not {}", mask.dtype());
  broadcast_shapes("masked_fill", x.shape(), mask.shape());
  // The value takes the dtype of `x`, because promoting `x` and back could round it.
  Tensor filler = value.number ? full({}, *value.number, x.options()) : value.tensor.to(x.dtype());
  return where(std::move(mask), std::move(filler), std::move(x));
}

Tensor operator==(Operand a, Operand b) { return map<f::Equal>(std::move(a), std::move(b)); }
Tensor operator!=(Operand a, Operand b) { return map<f::NotEqual>(std::move(a), std::move(b)); }
Tensor operator<(Operand a, Operand b) { return map<f::Less>(std::move(a), std::move(b)); }
Tensor operator<=(Operand a, Operand b) { return map<f::LessEqual>(std::move(a), std::move(b)); }
Tensor operator>(Operand a, Operand b) { return std::move(b) < std::move(a); }
Tensor operator>=(Operand a, Operand b) { return std::move(b) <= std::move(a); }
Tensor logical_and(Operand a, Operand b) { return map<f::And>(std::move(a), std::move(b)); }
Tensor logical_or(Operand a, Operand b) { return map<f::Or>(std::move(a), std::move(b)); }
Tensor logical_not(Tensor x) { return std::move(x) == 0; }
Tensor isnan(const Tensor& x) { return map<f::NotEqual>(x, x); }
Tensor isinf(const Tensor& x) { return abs(x.detach()) == kInfinity; }
Tensor isfinite(const Tensor& x) { return abs(x.detach()) < kInfinity; }

Tensor floor(Tensor x) { return is_floating(x.dtype()) ? map<f::Floor>(std::move(x)) : x; }
Tensor ceil(Tensor x) { return is_floating(x.dtype()) ? map<f::Ceil>(std::move(x)) : x; }
Tensor round(Tensor x) { return is_floating(x.dtype()) ? map<f::Round>(std::move(x)) : x; }
Tensor reciprocal(Tensor x) { return map<f::Div, AutocastPolicy::f32>(Operand(1), std::move(x)); }
Tensor abs(Tensor x) { return map<f::Abs>(std::move(x)); }
Tensor sign(Tensor x) { return map<f::Sign>(std::move(x)); }
Tensor square(Tensor x) { return map<f::Square, AutocastPolicy::f32>(std::move(x)); }
Tensor sqrt(Tensor x) { return map<f::Sqrt>(std::move(x)); }
Tensor rsqrt(Tensor x) { return map<f::Rsqrt, AutocastPolicy::f32>(std::move(x)); }
Tensor exp(Tensor x) { return map<f::Exp, AutocastPolicy::f32>(std::move(x)); }
Tensor expm1(Tensor x) { return map<f::Expm1, AutocastPolicy::f32>(std::move(x)); }
Tensor log(Tensor x) { return map<f::Log, AutocastPolicy::f32>(std::move(x)); }
Tensor log1p(Tensor x) { return map<f::Log1p, AutocastPolicy::f32>(std::move(x)); }
Tensor sin(Tensor x) { return map<f::Sin>(std::move(x)); }
Tensor cos(Tensor x) { return map<f::Cos>(std::move(x)); }
Tensor tan(Tensor x) { return map<f::Tan, AutocastPolicy::f32>(std::move(x)); }
Tensor erf(Tensor x) { return map<f::Erf>(std::move(x)); }
Tensor tanh(Tensor x) { return map<f::Tanh>(std::move(x)); }
Tensor sigmoid(Tensor x) { return map<f::Sigmoid>(std::move(x)); }
Tensor relu(Tensor x) { return map<f::Relu>(std::move(x)); }
Tensor softplus(Tensor x) { return map<f::Softplus, AutocastPolicy::f32>(std::move(x)); }
Tensor silu(Tensor x) { return map<f::Silu>(std::move(x)); }
Tensor gelu(Tensor x) { return map<f::Gelu>(std::move(x)); }
Tensor gelu_tanh(Tensor x) { return map<f::GeluTanh>(std::move(x)); }
Tensor leaky_relu(Tensor x, double negative_slope) {
  return map<f::LeakyRelu>(std::move(x), Operand(negative_slope));
}
Tensor elu(Tensor x, double alpha) { return map<f::Elu>(std::move(x), Operand(alpha)); }
Tensor swiglu(Tensor gate, Tensor up) { return map<f::SwiGlu>(std::move(gate), std::move(up)); }

Tensor dropout(Tensor x, double p, Generator* generator) {
  check_probability(p);
  return p == 0 ? std::move(x) : dropout(std::move(x), p, next_key(generator));
}

Tensor dropout(Tensor x, double p, RandomKey key) {
  check_probability(p);
  return map<f::Dropout>(std::move(x), Generated(key), Operand(p));
}

Tensor dropout(const Tensor& x, double p, RandomKey key, Axis axis, RandomPartition partition) {
  if (partition.count == 1) return dropout(x, p, key);
  axis = resolve_axis("dropout", axis, x.shape());
  const Tensor everywhere = x.unsqueeze(axis).expand(x.shape().inserted(axis, partition.count));
  return dropout(everywhere, p, key).select(axis, partition.index).contiguous();
}

}  // namespace cairn
