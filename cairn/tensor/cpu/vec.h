// One SIMD register of floats, doubles or 64-bit integers, on the compiler's vector extensions. The CPU kernels
// are written once against it, for any instruction set.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#include "cairn/tensor/arithmetic.h"

namespace cairn::cpu {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / static_cast<int>(sizeof(T));
template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// `count` rounded up to whole vectors.
template <class T>
constexpr int64_t padded(int64_t count) {
  return round_up(count, kLanes<T>);
}

template <class T>
struct Register {
  typedef T Type __attribute__((vector_size(kVectorBytes)));  // An alias would lose the attribute.
};

template <class T>
struct Vec {
  using Native = typename Register<T>::Type;

  /// The result of a comparison.
  struct Mask {
    decltype(Native{} < Native{}) bits;
    friend Vec where(Mask mask, Vec a, Vec b) { return mask.bits ? a.v : b.v; }
  };

  Vec() = default;
  Vec(Native value) : v(value) {}
  template <class Number>
  requires std::is_arithmetic_v<Number> Vec(Number value) : v(static_cast<T>(value) - Native{}) {}
  explicit Vec(Mask mask) : Vec(where(mask, 1, 0)) {}

  static Vec load(const T* from) {
    Native value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  void store(T* to) const { std::memcpy(to, &v, sizeof v); }

  /// 0, 1, 2, ...
  static Vec iota() {
    Native result{};
    for (int i = 0; i < kLanes<T>; ++i) result[i] = static_cast<T>(i);
    return result;
  }

  friend Vec operator+(Vec a, Vec b) { return a.v + b.v; }
  friend Vec operator-(Vec a, Vec b) { return a.v - b.v; }
  friend Vec operator*(Vec a, Vec b) { return a.v * b.v; }
  friend Vec operator/(Vec a, Vec b) { return a.v / b.v; }
  friend Vec operator-(Vec a) { return -a.v; }
  Vec& operator+=(Vec other) { return *this = *this + other; }
  friend Mask operator==(Vec a, Vec b) { return {a.v == b.v}; }
  friend Mask operator!=(Vec a, Vec b) { return {a.v != b.v}; }
  friend Mask operator<(Vec a, Vec b) { return {a.v < b.v}; }
  friend Mask operator<=(Vec a, Vec b) { return {a.v <= b.v}; }
  friend Mask operator>(Vec a, Vec b) { return {a.v > b.v}; }
  friend Mask operator>=(Vec a, Vec b) { return {a.v >= b.v}; }
  friend Mask isnan(Vec a) { return a != Vec(a.v); }
  friend Vec zeros_like(Vec /*a*/) { return 0; }
  /// Ignores a NaN in `b`.
  friend Vec larger(Vec a, Vec b) { return b.v > a.v ? b.v : a.v; }

  Native v;
};

/// Applies a scalar function to each lane.
template <class T, class... Others>
Vec<T> lanewise(auto function, Vec<T> first, Others... others) {
  typename Vec<T>::Native result{};
  for (int i = 0; i < kLanes<T>; ++i) result[i] = function(first.v[i], others.v[i]...);
  return result;
}

/// The first (`Half` 0) or second halves of `a` and `b`, interleaved.
template <int Half, class T>
Vec<T> zip(Vec<T> a, Vec<T> b) {
  return [&]<int... I>(std::integer_sequence<int, I...>)->Vec<T> {
#ifdef __clang__
    return __builtin_shufflevector(a.v, b.v, (I / 2 + (Half + I % 2 * 2) * kLanes<T> / 2)...);
#else
    return __builtin_shuffle(a.v, b.v, decltype(a.v < b.v){(I / 2 + (Half + I % 2 * 2) * kLanes<T> / 2)...});
#endif
  }
  (std::make_integer_sequence<int, kLanes<T>>());
}

/// Combines all lanes into one number, as a tree.
template <class T>
T fold(Vec<T> x, auto combine) {
  for (int width = kLanes<T>; width > 1; width /= 2) x = combine(zip<0>(x, x), zip<1>(x, x));
  return x.v[0];
}
template <class T>
T lane_sum(Vec<T> x) {
  return fold(x, [](Vec<T> a, Vec<T> b) { return a + b; });
}

/// `x` with zeros after its first `count` lanes.
template <class T>
Vec<T> only_first(int64_t count, Vec<T> x) {
  return count >= kLanes<T> ? x : where(Vec<T>::iota() < count, x, 0);
}

/// Calls `body(i)` at the start of each vector of a row of `count` elements.
template <class T>
void for_vectors(int64_t count, auto body) {
  for (int64_t i = 0; i < count; i += kLanes<T>) body(i);
}

template <class T>
Vec<T> sqrt(Vec<T> x) {
  return lanewise([](T lane) { return std::sqrt(lane); }, x);
}

inline Vec<double> exp(Vec<double> x) {
  return lanewise([](double lane) { return std::exp(lane); }, x);
}

/// ln(2) in two parts. The first times a float's exponent is exact.
inline constexpr float kLn2High = 0x1.62ep-1F;
inline constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);

/// Within 2 ulp; results below the smallest normal number are 0. Eigen 3.4's exp clamps its argument, so it
/// gives neither the exact 0 that masks rely on nor an overflow.
[[gnu::always_inline]] inline Vec<float> exp(Vec<float> x) {
  using Bits = Register<uint32_t>::Type;
  constexpr float kRound = 0x1.8p23F;  // Adding it leaves a rounded integer in the low bits.
  const Vec<float> shifted = x * std::numbers::log2e + kRound;
  const Vec<float> n = shifted - kRound;
  const Vec<float> r = x - n * kLn2High - n * kLn2Low;
  // A minimax fit of exp(r) on |r| <= ln(2) / 2.
  const Vec<float> p =
      (((((r * 0.00138145406F + 0.00836874545F) * r + 0.041668389F) * r + 0.166665211F) * r + 0.49999994F) * r +
       1) *
          r +
      1;
  const Vec<float> y =
      std::bit_cast<Vec<float>::Native>(std::bit_cast<Bits>(p.v) + (std::bit_cast<Bits>(shifted.v) << 23));
  return where(x < -87.3365F, 0, where(x <= 88.72283F, y, x + kInfinity<float>));
}

/// exp(x) for x <= 0 to about 1e-4, at half the cost: enough for a result that is rounded to bf16.
[[gnu::always_inline]] inline Vec<float> rough_exp(Vec<float> x) {
  constexpr float kRound = 0x1.8p23F + 127;  // The low bits become a biased exponent.
  const Vec<float> shifted = x * std::numbers::log2e + kRound;
  const Vec<float> r = x * std::numbers::log2e - (shifted - kRound);
  const Vec<float> power =
      std::bit_cast<Vec<float>::Native>(std::bit_cast<Register<uint32_t>::Type>(shifted.v) << 23);
  return where(x < -87, 0, (((r * 0.05500893F + 0.242211F) * r + 0.6932829F) * r + 1) * power);
}

}  // namespace cairn::cpu
