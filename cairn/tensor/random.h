#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace cairn {

/// Identifies one unbounded sequence of random numbers. Element i of an op's result uses position i of its
/// sequence, so the result does not depend on threads or tiling, and running the op again repeats it.
struct RandomKey {
  uint64_t seed = 0;
  uint64_t offset = 0;

  bool operator==(const RandomKey&) const = default;
};

/// Makes shard `index` of `count` equal shards along an axis draw the same numbers as the unsharded tensor.
struct RandomPartition {
  int64_t index = 0;
  int64_t count = 1;

  /// The unsharded index of item `i`. `inner_count` is the shard's item count from the sharded axis on.
  constexpr int64_t position(int64_t i, int64_t inner_count) const {
    return i + inner_count * (i / inner_count * (count - 1) + index);
  }
};

/// Provides a new key for each random op.
class Generator {
 public:
  constexpr explicit Generator(uint64_t seed = 0) : seed_(seed) {}

  RandomKey next() { return {seed_, offset_++}; }
  /// The complete state: the key that `next` will return.
  RandomKey state() const { return {seed_, offset_}; }
  void set_state(RandomKey state) {
    seed_ = state.seed;
    offset_ = state.offset;
  }

 private:
  std::atomic<uint64_t> seed_;
  std::atomic<uint64_t> offset_ = 0;
};

/// Used by ops that receive no generator. Its seed starts at 0. Threads share the main thread's until they
/// claim their own.
Generator& default_generator();
/// Gives the calling thread a default generator of its own, which continues from the shared one's state. The
/// main thread keeps the shared one.
Generator& claim_default_generator();
/// Seeds the default generator after claiming it, so threads that each seed draw what they would draw alone.
inline void manual_seed(uint64_t seed) { claim_default_generator().set_state({seed, 0}); }
/// Mixed into the seed of the keys that this thread takes from the default generator. Data-parallel ranks set
/// it while a model runs, so that their dropout differs although their generators' states are equal.
uint64_t& random_salt();
RandomKey next_key(Generator* generator);

/// Words 4 * block to 4 * block + 3 of the key's sequence: Philox4x32-10 (Salmon et al., 2011).
constexpr std::array<uint32_t, 4> philox(RandomKey key, uint64_t block) {
  const auto low = [](uint64_t word) { return static_cast<uint32_t>(word); };
  const auto high = [](uint64_t word) { return static_cast<uint32_t>(word >> 32); };
  uint32_t c0 = low(block), c1 = high(block), c2 = low(key.offset), c3 = high(key.offset);
  uint32_t k0 = low(key.seed), k1 = high(key.seed);
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const uint64_t p0 = uint64_t{0xD2511F53} * c0;
    const uint64_t p1 = uint64_t{0xCD9E8D57} * c2;
    c0 = high(p1) ^ c1 ^ k0;
    c1 = low(p1);
    c2 = high(p0) ^ c3 ^ k1;
    c3 = low(p0);
    k0 += 0x9E3779B9;
    k1 += 0xBB67AE85;
  }
  return {c0, c1, c2, c3};
}

}  // namespace cairn
