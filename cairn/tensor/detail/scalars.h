// Scalar arithmetic shared by the CPU and GPU kernels, in addition to formulas.h.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>

/// Marks a function that runs on the host and on a GPU. A constexpr function needs no annotation.
#ifdef __CUDACC__
#define CAIRN_PORTABLE __host__ __device__ __forceinline__
#else
#define CAIRN_PORTABLE inline
#endif

namespace cairn {

/// Python's `divmod`. An integer divisor of 0 returns zeros: it may be a padding lane, and the ops reject a
/// zero divisor in their input.
template <class T>
CAIRN_PORTABLE std::pair<T, T> floor_divmod(T a, T b) {
  T quotient;
  T remainder;
  if constexpr (std::is_integral_v<T>) {
    if (b == 0 || b == -1) return {static_cast<T>(static_cast<uint64_t>(a) * b), 0};
    quotient = a / b;
    remainder = a % b;
  } else {
    remainder = std::fmod(a, b);
    quotient = b == 0 ? a / b : std::nearbyint((a - remainder) / b);
    if (quotient == 0) quotient = a / b * 0;  // The subtraction has lost the sign.
  }
  const bool needs_adjustment = remainder != 0 && b != 0 && (remainder < 0) != (b < 0);
  return needs_adjustment ? std::pair<T, T>(quotient - 1, remainder + b) : std::pair(quotient, remainder);
}

/// Wraps on overflow.
constexpr int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 == 0 ? 1 : base) : 0;
  uint64_t result = 1;
  for (auto factor = static_cast<uint64_t>(base); exponent > 0; exponent /= 2, factor *= factor) {
    if (exponent % 2 == 1) result *= factor;
  }
  return static_cast<int64_t>(result);
}

/// An integer that orders as `value` does, with NaN last and both zeros equal.
template <class T>
CAIRN_PORTABLE int64_t sort_key(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    const auto magnitude = std::bit_cast<int64_t>(std::abs(static_cast<double>(value)));
    return std::isnan(value) ? INT64_MAX : (value < 0 ? -magnitude : magnitude);
  }
}

/// The bits of the nearest bf16.
CAIRN_PORTABLE uint16_t round_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((std::isnan(value) ? 0x7FC00000 : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

/// A cast in which floats truncate to integers, saturating at the range of i64. NaN becomes 0.
template <class To, class From>
CAIRN_PORTABLE To cast_number(From value) {
  if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    if (std::abs(value) < static_cast<From>(0x1p63)) return static_cast<To>(static_cast<int64_t>(value));
    return std::isnan(value) ? 0 : static_cast<To>(value > 0 ? INT64_MAX : INT64_MIN);
  } else {
    return static_cast<To>(value);
  }
}

/// The distance in Philox blocks between the two words of a 64-bit random number.
inline constexpr uint64_t kSecondWord = uint64_t{1} << 63;

/// A float takes 24 bits of `high` and is in [0, 1). A double (53 bits) or an integer (63) also uses `low`,
/// so f64 and f32 samples agree to f32 precision.
template <class T>
constexpr T bits_to_uniform(uint32_t high, [[maybe_unused]] uint32_t low) {
  if constexpr (std::is_same_v<T, float>) {
    return static_cast<float>(static_cast<int32_t>(high >> 8)) * 0x1p-24F;
  } else {
    const auto bits = static_cast<int64_t>((uint64_t{high} << 32 | low) >> 1);
    if constexpr (std::is_same_v<T, double>) {
      return static_cast<double>(bits >> 10) * 0x1p-53;
    } else {
      return bits;
    }
  }
}

/// Rotates the point (x, y) by the angle with this cosine and sine.
template <class T>
CAIRN_PORTABLE std::pair<T, T> rotate_point(T x, T y, T cos, T sin) {
  return {x * cos - y * sin, y * cos + x * sin};
}

}  // namespace cairn
