#include "cairn/tensor/cpu/tile.h"

#include <algorithm>
#include <array>

#include "cairn/tensor/cpu/vec.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace cairn::cpu {
namespace {

// The block of sums that stays in registers: 24 of 32, or 12 of 16.
constexpr int kRows = 6;
constexpr int kVectors = kVectorBytes == 64 ? 4 : 2;

template <class T, bool Pairs>
Vec<T> multiply_add(Vec<T> sum, Vec<T> a, Vec<T> b) {
#ifdef __AVX512BF16__
  if constexpr (Pairs)
    return _mm512_dpbf16_ps(sum.v, std::bit_cast<__m512bh>(b.v), std::bit_cast<__m512bh>(a.v));
#endif
  return a * b + sum;
}

/// The bits of `*from` in every lane.
template <class T>
Vec<T> broadcast(const T* from) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  Bits bits;
  std::memcpy(&bits, from, sizeof bits);
  return std::bit_cast<typename Vec<T>::Native>(bits + typename Register<Bits>::Type{});
}

template <class T, bool Pairs, int Rows, int Vectors>
void multiply_block(const TileProduct<T>& p, int64_t row, int64_t column) {
  using V = Vec<T>;
  V sums[Rows][Vectors] = {};
  const T* a = p.a + row * p.a_row_stride;
  const T* b = p.b + column;
  for (int64_t k = 0; k < p.depth; ++k, a += p.a_depth_stride, b += p.b_stride) {
    V columns[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) columns[j] = V::load(b + j * kLanes<T>);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const V factor = broadcast(a + i * p.a_row_stride);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add<T, Pairs>(sums[i][j], factor, columns[j]);
    }
  }
  const V scale = p.scale;
  const bool accumulate = p.accumulate;
  const int64_t c_stride = p.c_stride;
  T* c = p.c + row * c_stride + column;
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i, c += c_stride) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      T* out = c + j * kLanes<T>;
      (accumulate ? sums[i][j] * scale + V::load(out) : sums[i][j] * scale).store(out);
    }
  }
}

/// Entry (rows - 1) * kVectors + vectors - 1 multiplies a block of that size.
template <class T, bool Pairs>
constexpr auto kBlocks = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{multiply_block<T, Pairs, I / kVectors + 1, I % kVectors + 1>...};
}
(std::make_integer_sequence<int, kRows * kVectors>());

template <class T>
void transpose_block(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int n = kLanes<T>;
  constexpr int kRounds = std::countr_zero(unsigned{n});  // log2(n) perfect shuffles transpose.
  std::array<Vec<T>, n> rows;
#pragma GCC unroll 16
  for (int i = 0; i < n; ++i) rows[i] = Vec<T>::load(from + i * from_stride);
#pragma GCC unroll 4
  for (int round = 0; round < kRounds; ++round) {
    std::array<Vec<T>, n> next;
#pragma GCC unroll 8
    for (int i = 0; i < n / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + n / 2]);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + n / 2]);
    }
    rows = next;
  }
#pragma GCC unroll 16
  for (int i = 0; i < n; ++i) rows[i].store(to + i * to_stride);
}

}  // namespace

template <class T, bool Pairs>
void multiply(const TileProduct<T>& product) {
  for (int64_t column = 0; column < product.columns; column += kVectors * kLanes<T>) {
    const int64_t vectors = std::min<int64_t>(ceil_div(product.columns - column, kLanes<T>), kVectors);
    for (int64_t row = 0; row < product.rows; row += kRows) {
      const int64_t rows = std::min<int64_t>(product.rows - row, kRows);
      kBlocks<T, Pairs>[(rows - 1) * kVectors + vectors - 1](product, row, column);
    }
  }
}

template <class T>
void transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to, int64_t to_stride) {
  if (std::min(rows, columns) < kLanes<T>) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
    }
    return;
  }
  for (int64_t row = 0; row < rows; row += kLanes<T>) {
    for (int64_t column = 0; column < columns; column += kLanes<T>) {
      // A block at an edge overlaps the one before.
      const int64_t i = std::min(row, rows - kLanes<T>), j = std::min(column, columns - kLanes<T>);
      transpose_block(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
    }
  }
}

template void multiply<float>(const TileProduct<float>&);
template void multiply<double>(const TileProduct<double>&);
#ifdef __AVX512BF16__
template void multiply<float, true>(const TileProduct<float>&);
#endif
template void transpose(const float*, int64_t, int64_t, int64_t, float*, int64_t);
template void transpose(const double*, int64_t, int64_t, int64_t, double*, int64_t);

}  // namespace cairn::cpu
