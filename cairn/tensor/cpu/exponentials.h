#pragma once

#include "cairn/tensor/cpu/elements.h"

namespace cairn::cpu {

template <class T>
struct Exponentials {
  T peak;  ///< The largest element.
  T sum;   ///< Of exp(x - peak).
};

/// Stores exp(x - peak) in `out`. The row is padded with -infinity.
template <class T>
Exponentials<T> exponentiate(const T* x, int64_t width, T* out) {
  using V = Vec<T>;
  V peaks = -kInfinity<T>;
  for_vectors<T>(width, [&](int64_t i) { peaks = larger(peaks, V::load(x + i)); });
  const T peak = fold(peaks, [](V a, V b) { return larger(a, b); });
  double sum = 0;
  for (int64_t first = 0; first < width; first += kBlock) {
    V part = 0;
    for_vectors<T>(std::min(kBlock, width - first), [&](int64_t i) {
      const V value = exp(V::load(x + first + i) - peak);
      value.store(out + first + i);
      part += value;
    });
    sum += lane_sum(part);
  }
  return {peak, static_cast<T>(sum)};
}

}  // namespace cairn::cpu
