#include "cairn/tensor/cpu/convert.h"

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "cairn/tensor/cpu/lanes.h"
#include "cairn/tensor/detail/scalars.h"

namespace cairn::cpu {
namespace {

template <class T>
auto widen(T value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return std::bit_cast<float>(uint32_t{value.bits} << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return static_cast<float>(Eigen::numext::bit_cast<Eigen::half>(value.bits));
  } else {
    return value;
  }
}

template <class To, class From>
To narrow(From value) {
  if constexpr (std::is_same_v<To, BFloat16>) {
    return {round_to_bf16(static_cast<float>(value))};
  } else if constexpr (std::is_same_v<To, Float16>) {
    return {Eigen::numext::bit_cast<uint16_t>(Eigen::half(static_cast<float>(value)))};
  } else {
    return cast_number<To>(value);
  }
}

/// Converts a prefix of a contiguous run with instructions that compilers do not find, and returns its length.
template <class From, class To>
int64_t convert_prefix([[maybe_unused]] const From* from, [[maybe_unused]] To* to,
                       [[maybe_unused]] int64_t count) {
  int64_t i = 0;
  constexpr bool kWidens = std::is_same_v<From, bool> || std::is_same_v<From, BFloat16>;
  if constexpr (std::is_same_v<To, float> ? kWidens
                                          : std::is_same_v<From, float> && std::is_same_v<To, BFloat16>) {
    if (count < kLanes<float>) {
      std::array<To, kLanes<float>> all;
      store(load_first(from, count), all.data());
      copy_part(all.data(), to, count * static_cast<int64_t>(sizeof(To)));
      return count;
    }
    const int64_t last = count - kLanes<float>;  // This vector overlaps the one before.
    for (; i < last; i += kLanes<float>) store(load(from + i), to + i);
    store(load(from + last), to + last);
    return count;
  }
#ifdef __F16C__
  if constexpr (std::is_same_v<From, Float16> && std::is_same_v<To, float>) {
    for (; i + 8 <= count; i += 8)
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Float16>) {
    for (; i + 8 <= count; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  return i;
}

template <class From, class To>
void convert(const void* source, int64_t from_stride, void* target, int64_t to_stride, int64_t count) {
  const auto* __restrict from = static_cast<const From*>(source);
  auto* __restrict to = static_cast<To*>(target);
  const auto one = [](From value) {
    if constexpr (std::is_same_v<From, To>) {
      return value;
    } else {
      return narrow<To>(widen(value));
    }
  };
  if (to_stride == 1 && from_stride == 1) {
    if constexpr (std::is_same_v<From, To>) {
      copy_bytes(source, target, count * static_cast<int64_t>(sizeof(To)));
    } else if constexpr (!std::is_arithmetic_v<From> && !std::is_arithmetic_v<To>) {  // Between 16-bit floats.
      std::array<float, 256> wide;
      for (int64_t first = 0; first < count; first += std::ssize(wide)) {
        const int64_t length = std::min<int64_t>(count - first, wide.size());
        convert<From, float>(from + first, 1, wide.data(), 1, length);
        convert<float, To>(wide.data(), 1, to + first, 1, length);
      }
    } else {
      for (int64_t i = convert_prefix(from, to, count); i < count; ++i) to[i] = one(from[i]);
    }
  } else if (to_stride == 1 && from_stride == 0) {
    std::fill_n(to, count, one(*from));
  } else if (std::is_same_v<From, To> && to_stride == 1 && from_stride == -1) {
    for (int64_t i = 0; i < count; ++i) to[i] = one(from[-i]);
  } else {
#pragma GCC unroll 4
    for (; count > 0; --count, from += from_stride, to += to_stride) *to = one(*from);
  }
}

constexpr size_t kDTypes = static_cast<size_t>(DType::f64) + 1;

constexpr auto kConverters = [] {
  std::array<std::array<Converter, kDTypes>, kDTypes> table{};
  for (size_t from = 0; from < kDTypes; ++from) {
    for (size_t to = 0; to < kDTypes; ++to) {
      table[from][to] = visit_dtype(static_cast<DType>(from), [&]<class From>(From) {
        return visit_dtype(static_cast<DType>(to), []<class To>(To) -> Converter { return convert<From, To>; });
      });
    }
  }
  return table;
}();

}  // namespace

Converter converter(DType from, DType to) {
  return kConverters[static_cast<size_t>(from)][static_cast<size_t>(to)];
}

}  // namespace cairn::cpu
