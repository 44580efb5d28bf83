// Elementwise ops. Arguments broadcast, and dtypes promote as in PyTorch. Their formulas and derivatives are in
// tensor/detail/formulas.h. An argument passed as a temporary or by `std::move` may lend its memory to the
// result.
#pragma once

#include "cairn/autograd/parameter.h"
#include "cairn/autograd/tensor.h"

namespace cairn {

/// A tensor, a parameter or a number.
struct Operand {
  Operand(Tensor value) : tensor(std::move(value)) {}
  Operand(const Parameter& value) : tensor(value.read()) {}
  Operand(Scalar value) : number(value) {}
  template <class T>
  requires std::is_arithmetic_v<T> Operand(T value) : number(value) {}

  Tensor tensor;
  std::optional<Scalar> number;
};

/// A number takes the dtype of the tensor, unless it is of a higher kind: bool, then integer, then floating.
Tensor operator+(Operand a, Operand b);
Tensor operator-(Operand a, Operand b);
Tensor operator*(Operand a, Operand b);
/// True division: integers give f32.
Tensor operator/(Operand a, Operand b);
Tensor operator-(Tensor x);

/// These point `x` at the result, which keeps the shape and dtype of `x`. Under `NoGrad` it also keeps
/// its place in the graph, so that a leaf can be updated by hand.
Tensor& operator+=(Tensor& x, Operand y);
Tensor& operator-=(Tensor& x, Operand y);
Tensor& operator*=(Tensor& x, Operand y);
Tensor& operator/=(Tensor& x, Operand y);

/// a * b + c in one pass.
Tensor mul_add(Operand a, Operand b, Operand c);
/// As Python's `//` and `%`.
Tensor floor_divide(Operand a, Operand b);
Tensor remainder(Operand a, Operand b);
Tensor pow(Operand base, Operand exponent);
Tensor maximum(Operand a, Operand b);
Tensor minimum(Operand a, Operand b);
Tensor clamp(Tensor x, Operand low, Operand high);
Tensor clamp_min(Tensor x, Operand low);
Tensor clamp_max(Tensor x, Operand high);
/// `condition` and `mask` are bool.
Tensor where(Tensor condition, Operand a, Operand b);
Tensor masked_fill(Tensor x, Tensor mask, Operand value);

// These give bool tensors.
Tensor operator==(Operand a, Operand b);
Tensor operator!=(Operand a, Operand b);
Tensor operator<(Operand a, Operand b);
Tensor operator<=(Operand a, Operand b);
Tensor operator>(Operand a, Operand b);
Tensor operator>=(Operand a, Operand b);
Tensor logical_and(Operand a, Operand b);
Tensor logical_or(Operand a, Operand b);
Tensor logical_not(Tensor x);
Tensor isnan(const Tensor& x);
Tensor isinf(const Tensor& x);
Tensor isfinite(const Tensor& x);

Tensor abs(Tensor x);
Tensor sign(Tensor x);
Tensor floor(Tensor x);
Tensor ceil(Tensor x);
/// Halves go to the even neighbour.
Tensor round(Tensor x);
Tensor square(Tensor x);
Tensor sqrt(Tensor x);
Tensor rsqrt(Tensor x);
Tensor reciprocal(Tensor x);
Tensor exp(Tensor x);
Tensor expm1(Tensor x);
Tensor log(Tensor x);
Tensor log1p(Tensor x);
Tensor sin(Tensor x);
Tensor cos(Tensor x);
Tensor tan(Tensor x);
Tensor erf(Tensor x);

Tensor tanh(Tensor x);
Tensor sigmoid(Tensor x);
Tensor relu(Tensor x);
Tensor leaky_relu(Tensor x, double negative_slope = 0.01);
Tensor elu(Tensor x, double alpha = 1);
/// log(1 + exp(x)), with no overflow.
Tensor softplus(Tensor x);
Tensor silu(Tensor x);
/// silu(gate) * up in one pass.
Tensor swiglu(Tensor gate, Tensor up);
Tensor gelu(Tensor x);
/// GELU's tanh approximation, as in GPT-2.
Tensor gelu_tanh(Tensor x);

/// Zeroes each element with probability `p` and scales the rest by 1 / (1 - p). It saves no mask: backward
/// draws the same numbers again.
Tensor dropout(Tensor x, double p, Generator* generator = nullptr);
Tensor dropout(Tensor x, double p, RandomKey key);
/// For an `x` that is a cut along `axis`: drops what the uncut tensor would lose, at that tensor's cost.
Tensor dropout(const Tensor& x, double p, RandomKey key, Axis axis, RandomPartition share);

}  // namespace cairn
