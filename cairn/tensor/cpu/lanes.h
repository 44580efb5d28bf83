// Vectors to and from narrower forms: bf16, bools and bits. They are for kernels that memory bounds, where
// going through a buffer would leave it idle half of the time.
#pragma once

#include <algorithm>
#include <array>

#include "cairn/tensor/cpu/vec.h"
#include "cairn/tensor/dtype.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

namespace cairn::cpu {

using Words = Register<uint32_t>::Type;
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));

/// One number's bits in the low half of each lane.
inline Words load_bits(const BFloat16* from) {
  Halves bits;
  std::memcpy(&bits, from, sizeof bits);
#ifdef __AVX512F__  // GCC would convert each half apart.
  return std::bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, std::bit_cast<__m256i>(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

inline Vec<float> load(const BFloat16* from) {
  return std::bit_cast<Vec<float>::Native>(load_bits(from) << 16);
}

/// Rounds as `round_to_bf16` does.
inline void store(Vec<float> values, BFloat16* to) {
#if defined(__AVX512BF16__) && defined(__AVX512DQ__)
  constexpr int kNanOrSubnormal = 0x01 | 0x80 | 0x20;  // The instruction treats those otherwise.
  if (_mm512_fpclass_ps_mask(values.v, kNanOrSubnormal) == 0) [[likely]] {
    const __m256bh rounded = _mm512_cvtneps_pbh(values.v);
    return void(std::memcpy(to, &rounded, sizeof rounded));
  }
#endif
  const auto wide = std::bit_cast<Words>(values.v);
  const Words rounded = isnan(values).bits ? Words{} + 0x7FC00000 : wide + 0x7FFF + ((wide >> 16) & 1);
  const Halves bits = __builtin_convertvector(rounded >> 16, Halves);
  std::memcpy(to, &bits, sizeof bits);
}

/// Zeros and ones.
inline Vec<float> load(const bool* from) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes<float>)));
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
#ifdef __AVX512F__
  const auto words = std::bit_cast<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, std::bit_cast<__m128i>(bytes)));
#else
  const auto words = __builtin_convertvector(bytes, Words);
#endif
  return words != 0 ? Vec<float>(1).v : Vec<float>(0).v;
}

/// Bit i is set if lane i of the mask is.
template <class T>
uint32_t lanes_set(typename Vec<T>::Mask mask) {
#ifdef __AVX512F__
  const auto all = std::bit_cast<__m512i>(mask.bits);
  return sizeof(T) == 4 ? _mm512_test_epi32_mask(all, all) : _mm512_test_epi64_mask(all, all);
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes<T>; ++i) bits |= static_cast<uint32_t>(mask.bits[i]) & (1U << i);
  return bits;
#endif
}

/// Whether each lane is other than zero.
template <class T>
void store(Vec<T> values, bool* to) {
  if constexpr (sizeof(T) == 1) {
    Vec<T>(values != 0).store(reinterpret_cast<T*>(to));
  } else {
#if defined(__AVX512BW__) && defined(__AVX512VL__)
    const __m128i bytes = _mm_maskz_set1_epi8(lanes_set<T>(values != 0), 1);
#else
    typedef int8_t Bytes __attribute__((vector_size(kLanes<T>)));
    const Bytes bytes = __builtin_convertvector((values != 0).bits, Bytes) & 1;
#endif
    std::memcpy(to, &bytes, kLanes<T>);
  }
}

/// The first `count` elements, fewer than a vector holds, and then zeros. It reads nothing beyond them.
template <class Stored>
Vec<float> load_first(const Stored* from, int64_t count) {
  std::array<Stored, kLanes<float>> tail{};
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  const __m512i bytes = _mm512_maskz_loadu_epi8((uint64_t{1} << count * sizeof(Stored)) - 1, from);
  std::memcpy(static_cast<void*>(tail.data()), &bytes, sizeof tail);
#else
  std::copy_n(from, count, tail.begin());
#endif
  if constexpr (std::is_same_v<Stored, float>) {
    return Vec<float>::load(tail.data());
  } else {
    return load(tail.data());
  }
}

/// `memcpy` for less than a vector.
inline void copy_part(const void* from, void* to, int64_t bytes) {
#ifdef __AVX512BW__
  const uint64_t used = (uint64_t{1} << bytes) - 1;
  _mm512_mask_storeu_epi8(to, used, _mm512_maskz_loadu_epi8(used, from));
#else
  std::memcpy(to, from, bytes);
#endif
}

/// `memcpy` for rows, which are too short to pay for its call and its choices.
[[gnu::always_inline]] inline void copy_bytes(const void* source, void* target, int64_t bytes) {
  constexpr int64_t kLongest = 1 << 16;
  if (bytes > kLongest) return void(std::memcpy(target, source, bytes));
  const auto* from = static_cast<const uint8_t*>(source);
  auto* to = static_cast<uint8_t*>(target);
  int64_t i = 0;
  for (; i + kVectorBytes <= bytes; i += kVectorBytes) {
    Vec<uint8_t>::load(from + i).store(to + i);
    asm("" : "+r"(i));  // Or the compiler would make this loop a call again.
  }
  if (i < bytes) copy_part(from + i, to + i, bytes - i);
}

/// `load` and `store` for the compute types.
template <class T>
Vec<T> load(const T* from) {
  return Vec<T>::load(from);
}
template <class T>
void store(Vec<T> values, T* to) {
  values.store(to);
}

}  // namespace cairn::cpu
