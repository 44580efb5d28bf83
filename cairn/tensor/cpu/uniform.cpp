#include "cairn/tensor/cpu/uniform.h"

#include <algorithm>
#include <type_traits>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/scalars.h"

namespace cairn::cpu {
namespace {

constexpr int64_t kBlocks = 16;  // A fixed count, which the compiler runs as vectors.
using Words = std::array<uint32_t, 4 * kBlocks>;

[[gnu::always_inline]] inline Words words_from(RandomKey key, uint64_t first_block) {
  Words words;
  for (int64_t i = 0; i < kBlocks; ++i) {
    const std::array<uint32_t, 4> block = philox(key, first_block + i);
    for (int j = 0; j < 4; ++j) words[4 * i + j] = block[j];
  }
  return words;
}

}  // namespace

template <class T>
void fill_uniform(RandomKey key, int64_t first, int64_t count, T* out) {
  while (count > 0) {
    const int64_t skipped = first % 4;
    const int64_t length = std::min(count, 4 * kBlocks - skipped);
    const Words high = words_from(key, first / 4);
    const Words low = std::is_same_v<T, float> ? high : words_from(key, kSecondWord + first / 4);
    for (int64_t i = 0; i < length; ++i) out[i] = bits_to_uniform<T>(high[skipped + i], low[skipped + i]);
    first += length;
    out += length;
    count -= length;
  }
}

template void fill_uniform(RandomKey, int64_t, int64_t, float*);
template void fill_uniform(RandomKey, int64_t, int64_t, double*);
template void fill_uniform(RandomKey, int64_t, int64_t, int64_t*);

}  // namespace cairn::cpu
