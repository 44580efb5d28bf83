#pragma once

#include "cairn/tensor/detail/scalars.h"

namespace cairn::gpu {

/// The number type with which GPU kernels instantiate formulas.h. Literals convert to it, so f32 arithmetic
/// stays f32; integers wrap.
template <class T>
struct Number {
  Number() = default;
  template <class U, class = std::enable_if_t<std::is_arithmetic_v<U>>>
  constexpr Number(U value) : v(static_cast<T>(value)) {}

  // clang-format off
  friend constexpr Number operator+(Number a, Number b) { return a.wrapping() + b.wrapping(); }
  friend constexpr Number operator-(Number a, Number b) { return a.wrapping() - b.wrapping(); }
  friend constexpr Number operator*(Number a, Number b) { return a.wrapping() * b.wrapping(); }
  friend constexpr Number operator/(Number a, Number b) { return a.v / b.v; }
  friend constexpr Number operator-(Number a) { return -a.wrapping(); }
  friend constexpr bool operator==(Number a, Number b) { return a.v == b.v; }
  friend constexpr bool operator!=(Number a, Number b) { return a.v != b.v; }
  friend constexpr bool operator<(Number a, Number b) { return a.v < b.v; }
  friend constexpr bool operator<=(Number a, Number b) { return a.v <= b.v; }
  friend constexpr bool operator>(Number a, Number b) { return a.v > b.v; }
  friend constexpr bool operator>=(Number a, Number b) { return a.v >= b.v; }

  friend constexpr Number where(bool condition, Number a, Number b) { return condition ? a.v : b.v; }
  friend constexpr Number zeros_like(Number /*x*/) { return 0; }
  friend constexpr Number abs(Number x) { return where(x <= 0, 0 - x, x); }
  friend constexpr bool isnan(Number x) { return !(x.v <= x.v); }  // NOLINT(misc-redundant-expression)
  friend CAIRN_PORTABLE Number floor(Number x) { return std::floor(x.v); }
  friend CAIRN_PORTABLE Number round(Number x) { return std::nearbyint(x.v); }
  friend CAIRN_PORTABLE Number sqrt(Number x) { return std::sqrt(x.v); }
  friend CAIRN_PORTABLE Number exp(Number x) { return std::exp(x.v); }
  friend CAIRN_PORTABLE Number expm1(Number x) { return std::expm1(x.v); }
  friend CAIRN_PORTABLE Number log(Number x) { return std::log(x.v); }
  friend CAIRN_PORTABLE Number log1p(Number x) { return std::log1p(x.v); }
  friend CAIRN_PORTABLE Number sin(Number x) { return std::sin(x.v); }
  friend CAIRN_PORTABLE Number cos(Number x) { return std::cos(x.v); }
  friend CAIRN_PORTABLE Number tanh(Number x) { return std::tanh(x.v); }
  friend CAIRN_PORTABLE Number erf(Number x) { return std::erf(x.v); }
  friend CAIRN_PORTABLE Number floor_divide(Number a, Number b) { return floor_divmod(a.v, b.v).first; }
  friend CAIRN_PORTABLE Number remainder(Number a, Number b) { return floor_divmod(a.v, b.v).second; }
  // clang-format on
  friend CAIRN_PORTABLE Number sigmoid(Number x) {
#ifdef __CUDA_ARCH__
    // Within 2 units in the last place. Division that rounds correctly would double the cost of GELU.
    if constexpr (std::is_same_v<T, float>) return __fdividef(1, (1 + exp(-x)).v);
#endif
    return 1 / (1 + exp(-x));
  }
  friend CAIRN_PORTABLE Number pow(Number a, Number b) {
    if constexpr (std::is_integral_v<T>) {
      return power(a.v, b.v);
    } else {
      return std::pow(a.v, b.v);
    }
  }

  constexpr auto wrapping() const {
    return static_cast<std::conditional_t<std::is_integral_v<T>, uint64_t, T>>(v);
  }

  T v;
};

}  // namespace cairn::gpu
