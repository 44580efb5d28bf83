#include "cairn/tensor/io/detail/stored_dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "cairn/tensor/error.h"

namespace cairn {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

/// Runs backward, so that no input is overwritten before it is read.
template <class From>
void transform_in_place(std::byte* data, int64_t count, const auto& convert) {
  for (int64_t index = count - 1; index >= 0; --index) {
    From input{};
    std::memcpy(&input, data + index * sizeof(input), sizeof(input));
    const auto output = convert(input);
    std::memcpy(data + index * sizeof(output), &output, sizeof(output));
  }
}

template <class From, class To>
void convert_integers(std::byte* data, int64_t count) {
  transform_in_place<From>(data, count, [](From value) { return To{value}; });
}

template <float (*decode)(uint8_t)>
void convert_float8(std::byte* data, int64_t count) {
  std::array<float, 256> values{};
  for (size_t code = 0; code < values.size(); ++code) values[code] = decode(static_cast<uint8_t>(code));
  transform_in_place<uint8_t>(data, count, [&](uint8_t code) { return values[code]; });
}

float decode_finite(uint8_t code, int mantissa_bits, int bias) {
  const int exponent = (code & 0x7F) >> mantissa_bits, mantissa = code & ((1 << mantissa_bits) - 1);
  const int significand = exponent == 0 ? mantissa : mantissa + (1 << mantissa_bits);
  const float magnitude =
      std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - mantissa_bits);
  return code >= 0x80 ? -magnitude : magnitude;
}

float decode_e4m3(uint8_t code) { return (code & 0x7F) == 0x7F ? kNaN : decode_finite(code, 3, 7); }
float decode_e4m3_fnuz(uint8_t code) { return code == 0x80 ? kNaN : decode_finite(code, 3, 8); }
float decode_e5m2_fnuz(uint8_t code) { return code == 0x80 ? kNaN : decode_finite(code, 2, 16); }
float decode_e8m0(uint8_t code) { return code == 0xFF ? kNaN : std::ldexp(1.0F, code - 127); }
float decode_e5m2(uint8_t code) {
  if ((code & 0x7F) > 0x7C) return kNaN;
  return decode_finite(code, 2, 15) * ((code & 0x7F) == 0x7C ? std::numeric_limits<float>::infinity() : 1);
}

/// The first row with each `DType` is the one that is written.
constexpr auto kStoredDTypes = std::to_array<StoredDType>({
    {"BOOL", 8, DType::boolean},
    {"U8", 8, DType::u8},
    {"I32", 32, DType::i32},
    {"I64", 64, DType::i64},
    {"F16", 16, DType::f16},
    {"BF16", 16, DType::bf16},
    {"F32", 32, DType::f32},
    {"F64", 64, DType::f64},
    {"I8", 8, DType::i32, convert_integers<int8_t, int32_t>},
    {"I16", 16, DType::i32, convert_integers<int16_t, int32_t>},
    {"U16", 16, DType::i32, convert_integers<uint16_t, int32_t>},
    {"U32", 32, DType::i64, convert_integers<uint32_t, int64_t>},
    {"U64", 64, DType::i64},  // The same bits.
    {"F8_E4M3", 8, DType::f32, convert_float8<decode_e4m3>},
    {"F8_E5M2", 8, DType::f32, convert_float8<decode_e5m2>},
    {"F8_E4M3FNUZ", 8, DType::f32, convert_float8<decode_e4m3_fnuz>},
    {"F8_E5M2FNUZ", 8, DType::f32, convert_float8<decode_e5m2_fnuz>},
    {"F8_E8M0", 8, DType::f32, convert_float8<decode_e8m0>},
    {"C64", 64, DType::f32},
    // The format does not specify how these are packed into bytes.
    {"F4", 4, DType::u8},
    {"F6_E2M3", 6, DType::u8},
    {"F6_E3M2", 6, DType::u8},
});

}  // namespace

const StoredDType& find_stored_dtype(std::string_view name) {
  const auto* const found = std::ranges::find(kStoredDTypes, name, &StoredDType::name);
  check(found != kStoredDTypes.end(), "dtype '{:.20}' is not a safetensors dtype", name);
  return *found;
}

std::string_view get_stored_name(DType dtype) {
  return std::ranges::find(kStoredDTypes, dtype, &StoredDType::dtype)->name;
}

int64_t count_stored_bytes(const StoredDType& stored_dtype, const Shape& shape) {
  const int64_t bit_count = shape.product() * stored_dtype.bits;  // A shape has at most 2^56 elements.
  check(bit_count % 8 == 0, "{} {} does not end on a byte boundary", stored_dtype.name, shape);
  return bit_count / 8;
}

}  // namespace cairn
