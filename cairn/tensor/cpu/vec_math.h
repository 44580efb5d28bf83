// The rest of the functions that formulas.h calls, for `Vec`. Floats use Eigen's packets, mended at the ends of
// their ranges, where those are fast and accurate; doubles use the C library, since they serve as a reference.
#pragma once

// GCC 12 warns about its own AVX-512 headers.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <Eigen/Core>
#include <unsupported/Eigen/SpecialFunctions>
#pragma GCC diagnostic pop

#include "cairn/tensor/cpu/lanes.h"
#include "cairn/tensor/detail/scalars.h"

namespace cairn::cpu {

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Integers = Vec<int64_t>;

[[gnu::flatten]] inline Floats with_eigen(Floats x, auto function) {
  Eigen::Array<float, kLanes<float>, 1> lanes;
  x.store(lanes.data());
  lanes = function(lanes);
  return where(isnan(x), x, Floats::load(lanes.data()));
}

template <class T>
Vec<T> abs(Vec<T> x) {
  return where(x <= 0, 0 - x, x);
}
template <class T>
Vec<T> floor(Vec<T> x) {
  return lanewise([](T lane) { return std::floor(lane); }, x);
}
template <class T>
Vec<T> round(Vec<T> x) {
  return lanewise([](T lane) { return std::nearbyint(lane); }, x);
}
template <class T>
Vec<T> sigmoid(Vec<T> x) {
  return 1 / (1 + exp(-x));
}

// clang-format off
inline Doubles log(Doubles x) { return lanewise([](double lane) { return std::log(lane); }, x); }
inline Doubles log1p(Doubles x) { return lanewise([](double lane) { return std::log1p(lane); }, x); }
inline Doubles expm1(Doubles x) { return lanewise([](double lane) { return std::expm1(lane); }, x); }
inline Doubles sin(Doubles x) { return lanewise([](double lane) { return std::sin(lane); }, x); }
inline Doubles cos(Doubles x) { return lanewise([](double lane) { return std::cos(lane); }, x); }
inline Doubles tanh(Doubles x) { return lanewise([](double lane) { return std::tanh(lane); }, x); }
inline Doubles erf(Doubles x) { return lanewise([](double lane) { return std::erf(lane); }, x); }

inline Floats sin(Floats x) { return with_eigen(x, [](const auto& a) { return a.sin(); }); }
inline Floats cos(Floats x) { return with_eigen(x, [](const auto& a) { return a.cos(); }); }
// clang-format on

/// `y`, or exactly 1 with the sign of `x` once the true value rounds to that.
inline Floats saturated(Floats x, float limit, Floats y) {
  return where(x > limit, 1, where(x < -limit, -1, y));
}

inline Floats tanh(Floats x) {
  return saturated(x, 9, with_eigen(x, [](const auto& a) { return a.tanh(); }));
}
inline Floats erf(Floats x) {
  return saturated(x, 3.9F, with_eigen(x, [](const auto& a) { return a.erf(); }));
}

/// A positive, normal number as 2^exponent (1 + fraction), with 1 + fraction between sqrt(1/2) and sqrt(2).
struct Binary {
  explicit Binary(Floats x) {
    using Bits = Register<int32_t>::Type;
    const auto bits = std::bit_cast<Bits>(x.v);
    const Bits power = (bits - std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2)) >> 23;
    exponent = __builtin_convertvector(power, Floats::Native);
    fraction = Floats(std::bit_cast<Floats::Native>(bits - (power << 23))) - 1;
  }
  /// Takes subnormal numbers too.
  static Binary of_any(Floats x) {
    const Floats::Mask subnormal = x < std::numeric_limits<float>::min();
    Binary result(where(subnormal, x * 0x1p24, x));
    result.exponent = result.exponent - where(subnormal, 24, 0);
    return result;
  }

  /// From the series of ln(1 + f) = 2 atanh(s), with s = f / (2 + f).
  Floats log() const {
    const Floats s = fraction / (fraction + 2), z = s * s;
    const Floats series = (((z * (2.0 / 9) + 2.0 / 7) * z + 2.0 / 5) * z + 2.0 / 3) * z;
    return exponent * kLn2High + (fraction - (s * (fraction - series) - exponent * kLn2Low));
  }

  Floats exponent, fraction;
};

/// `y`, but for the logarithms of zero, infinity, NaN and negative numbers.
inline Floats with_log_limits(Floats x, Floats y) {
  return where(x > 0, where(x < kInfinity<float>, y, x),
               where(x == 0, -kInfinity<float>, std::numeric_limits<float>::quiet_NaN()));
}

inline Floats log(Floats x) { return with_log_limits(x, Binary::of_any(x).log()); }

inline Floats log1p(Floats x) {
  const Floats u = x + 1;
  Binary parts(u);
  parts.fraction = where(parts.exponent == 0, x, parts.fraction);  // There the sum's rounding would show.
  return with_log_limits(u, parts.log());
}

inline Floats expm1(Floats x) {
  const Floats t = tanh(x * 0.5);
  return where(abs(x) < 0.5, 2 * t / (1 - t), exp(x) - 1);
}

/// a * b + c with one rounding, which the C++ expression does not guarantee.
template <class T>
Vec<T> fused(Vec<T> a, Vec<T> b, Vec<T> c) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4) return _mm512_fmadd_ps(a.v, b.v, c.v);
  if constexpr (sizeof(T) == 8) return _mm512_fmadd_pd(a.v, b.v, c.v);
#elif defined(__FMA__)
  if constexpr (sizeof(T) == 4) return _mm256_fmadd_ps(a.v, b.v, c.v);
  if constexpr (sizeof(T) == 8) return _mm256_fmadd_pd(a.v, b.v, c.v);
#else
  return lanewise([](T x, T y, T z) { return std::fma(x, y, z); }, a, b, c);
#endif
}

/// `floor_divmod` of scalars.h. Unusual lanes send the whole vector there.
template <class T>
[[gnu::always_inline]] inline std::pair<Vec<T>, Vec<T>> floor_divmod(Vec<T> a, Vec<T> b) {
  Vec<T> quotient, residue;
  typename Vec<T>::Mask is_fast_path;
  if constexpr (std::is_integral_v<T>) {
    // A division of doubles comes near, from below, and a second one of what is left is exact.
    is_fast_path = {(abs(b) > 0).bits & (abs(b) < int64_t{1} << 50).bits};
    const auto real = [](Integers x) -> Doubles { return __builtin_convertvector(x.v, Doubles::Native); };
    const auto to_integers = [](Doubles x) -> Integers {
      return __builtin_convertvector(x.v, Integers::Native);
    };
    const Doubles divisor = real(where(is_fast_path, b, 1));
    quotient = to_integers(real(a) * (1 - 0x1p-50) / divisor);
    quotient += to_integers(floor(real(where(is_fast_path, a - quotient * b, 0)) / divisor));
    residue = a - quotient * b;
  } else {
    // The quotient may have been rounded up to a whole number. A fused product shows that by the rest's sign.
    const auto compute_residue = [&](Vec<T> q) { return fused(-q, b, a); };
    quotient = floor(a / b);
    is_fast_path = {(abs(quotient) < 0x1p22).bits & (abs(b) < kInfinity<T>).bits};
    quotient =
        where(where(b < 0, -compute_residue(quotient), compute_residue(quotient)) < 0, quotient - 1, quotient);
    residue = compute_residue(quotient);
    residue = where(residue == 0, a * 0, residue);
  }
  if (lanes_set<T>({~is_fast_path.bits}) == 0) return {quotient, residue};
  return {lanewise([](T x, T y) { return cairn::floor_divmod(x, y).first; }, a, b),
          lanewise([](T x, T y) { return cairn::floor_divmod(x, y).second; }, a, b)};
}
template <class T>
Vec<T> floor_divide(Vec<T> a, Vec<T> b) {
  return floor_divmod(a, b).first;
}
template <class T>
Vec<T> remainder(Vec<T> a, Vec<T> b) {
  return floor_divmod(a, b).second;
}

inline Integers pow(Integers a, Integers b) { return lanewise(power, a, b); }
inline Doubles pow(Doubles a, Doubles b) {
  return lanewise([](double x, double y) { return std::pow(x, y); }, a, b);
}

/// 2^(b log2 |a|), within an ulp. The exponent needs more digits than a float has, so it is found in doubles.
inline Floats pow(Floats a, Floats b) {
  typedef double Wide __attribute__((vector_size(2 * kVectorBytes)));
  const auto narrow = [](const Wide& x) -> Floats { return __builtin_convertvector(x, Floats::Native); };
  const Floats size = abs(a);
  const Binary parts = Binary::of_any(size);
  const Wide f = __builtin_convertvector(parts.fraction.v, Wide), s = f / (f + 2), z = s * s;
  const Wide atanh = (((((z * (1.0 / 11) + 1.0 / 9) * z + 1.0 / 7) * z + 1.0 / 5) * z + 1.0 / 3) * z + 1) * s;
  const Wide power = (atanh * (2 * std::numbers::log2e) + __builtin_convertvector(parts.exponent.v, Wide)) *
                     __builtin_convertvector(b.v, Wide);

  const Floats nearest = round(narrow(power));
  const Floats near_one = exp(narrow((power - __builtin_convertvector(nearest.v, Wide)) * std::numbers::ln2));
  // In two factors, since 2^whole itself may be out of range.
  using Bits = Register<int32_t>::Type;
  const Bits n = __builtin_convertvector(where(abs(nearest) < 200, nearest, 0).v, Bits);
  const auto two_to = [](Bits e) -> Floats { return std::bit_cast<Floats::Native>((e + 127) << 23); };
  Floats y = near_one * two_to(n >> 1) * two_to(n - (n >> 1));
  y = where(nearest >= 200, kInfinity<float>, where(nearest <= -200, 0, y));

  y = where(size == 0, where(b < 0, kInfinity<float>, 0), y);
  y = where(size == kInfinity<float>, where(b < 0, 0, size), y);
  y = where(size == 1, 1, y);
  const Floats::Mask is_integer = floor(b) == b, is_negative{std::bit_cast<Bits>(a.v) < 0};
  const Floats::Mask is_odd{is_integer.bits & (floor(b * 0.5) != b * 0.5).bits};
  const Floats::Mask has_no_root{(a < 0).bits & (size < kInfinity<float>).bits & ~is_integer.bits};
  y = where(Floats::Mask{is_negative.bits & is_odd.bits}, -y, y);
  y = where(Floats::Mask{has_no_root.bits | isnan(a).bits | isnan(b).bits},
            std::numeric_limits<float>::quiet_NaN(), y);
  return where(a == 1, 1, where(b == 0, 1, y));
}

}  // namespace cairn::cpu
