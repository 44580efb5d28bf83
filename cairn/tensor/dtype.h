#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "cairn/tensor/error.h"
#include "cairn/tensor/kernel_types.h"

namespace cairn {

/// The 16-bit floats are storage formats: kernels widen them to f32.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

/// Calls `visitor(T{})` with the C++ type that stores `dtype`.
template <class Visitor>
constexpr decltype(auto) visit_dtype(DType dtype, Visitor&& visitor) {
  // clang-format off
  switch (dtype) {
    case DType::boolean: return visitor(bool{});
    case DType::u8:      return visitor(uint8_t{});
    case DType::i32:     return visitor(int32_t{});
    case DType::i64:     return visitor(int64_t{});
    case DType::f16:     return visitor(Float16{});
    case DType::bf16:    return visitor(BFloat16{});
    case DType::f32:     return visitor(float{});
    case DType::f64:     break;
  }
  // clang-format on
  return visitor(double{});
}

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::same_as<T, bool>) return DType::boolean;
  if constexpr (std::same_as<T, uint8_t>) return DType::u8;
  if constexpr (std::same_as<T, int32_t>) return DType::i32;
  if constexpr (std::same_as<T, int64_t>) return DType::i64;
  if constexpr (std::same_as<T, Float16>) return DType::f16;
  if constexpr (std::same_as<T, BFloat16>) return DType::bf16;
  if constexpr (std::same_as<T, float>) return DType::f32;
  return DType::f64;
}

/// A C++ type that a tensor can store.
template <class T>
concept Element = std::same_as<T, double> || dtype_of<T>()
!= DType::f64;

/// In bytes.
constexpr int64_t size_of(DType dtype) {
  return visit_dtype(dtype, [](auto element) { return int64_t{sizeof element}; });
}
constexpr bool is_floating(DType dtype) { return dtype >= DType::f16; }
constexpr bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

/// The type in which kernels do arithmetic on `dtype`: i64, f32 or f64.
constexpr DType compute_dtype(DType dtype) {
  if (!is_floating(dtype)) return DType::i64;
  return is_half(dtype) ? DType::f32 : dtype;
}

/// The type of a result that mixes `a` and `b`, as in PyTorch.
constexpr DType promote(DType a, DType b) {
  if (a != b && is_half(a) && is_half(b)) return DType::f32;
  return a > b ? a : b;
}

std::string_view to_string(DType dtype);
/// Reads a name that `to_string` gives: "f32", "bf16", "bool" and so on.
DType parse_dtype(std::string_view name);

/// A C++ number that remembers whether it was a bool, an integer or a float.
class Scalar {
 public:
  template <class T>
  requires std::is_arithmetic_v<T> Scalar(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      real_ = static_cast<double>(value);
    } else {
      dtype_ = std::same_as<T, bool> ? DType::boolean : DType::i64;
      integer_ = static_cast<int64_t>(value);
    }
  }

  /// The type of a tensor made from this number alone: bool, i64 or f32.
  DType dtype() const { return dtype_; }
  template <class T>
  T as() const {
    return is_floating(dtype_) ? static_cast<T>(real_) : static_cast<T>(integer_);
  }

 private:
  double real_ = 0;
  int64_t integer_ = 0;
  DType dtype_ = DType::f32;
};

}  // namespace cairn

template <>
struct fmt::formatter<cairn::DType> : cairn::FormatAsString<cairn::DType> {};
