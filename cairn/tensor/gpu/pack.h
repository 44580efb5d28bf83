// How a GPU thread reads and writes: a few neighbouring elements at a time, of a dtype known only at run time.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <limits>

#ifdef __CUDACC__
#pragma nv_diag_suppress 1675  // Philox has a pragma for GCC.
#endif

#include "cairn/tensor/detail/scalars.h"
#include "cairn/tensor/kernel_types.h"
#include "cairn/tensor/random.h"

/// A loop over an array must be unrolled for the array to live in registers.
#ifdef __CUDA_ARCH__
#define CAIRN_UNROLL _Pragma("unroll")
#define CAIRN_NO_UNROLL _Pragma("unroll 1")
#else
#define CAIRN_UNROLL
#define CAIRN_NO_UNROLL
#endif

namespace cairn::gpu {

template <class T>
inline constexpr DType kType = std::is_integral_v<T> ? DType::i64 : (sizeof(T) == 4 ? DType::f32 : DType::f64);
template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// The elements in a pack: enough for 16 bytes of the narrowest dtype that is usually computed in `T`.
template <class T>
inline constexpr int kLanes = sizeof(T) == 4 ? 8 : 2;
template <class T>
using Pack = std::array<T, kLanes<T>>;

/// `std::min` and `std::max` take references, which GPU code cannot have to a constant.
constexpr int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max_i64(int64_t a, int64_t b) { return a < b ? b : a; }

template <class T, class F>
CAIRN_PORTABLE void for_lanes(F visit) {
  CAIRN_UNROLL
  for (int j = 0; j < kLanes<T>; ++j) visit(j);
}
template <class T>
CAIRN_PORTABLE Pack<T> filled(T value) {
  Pack<T> pack;
  for_lanes<T>([&](int j) { pack[j] = value; });
  return pack;
}

/// Evenly spaced elements. The run of an absent array is false.
struct Run {
  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr Run operator+(int64_t elements) const { return {data + elements * step, step, type}; }
  template <class S>
  CAIRN_PORTABLE S& at(int64_t i) const {
    return *reinterpret_cast<S*>(data + i * step);
  }

  std::byte* data = nullptr;
  int64_t step = 0;  ///< In bytes.
  DType type = DType::f32;
};

float widen_f16_on_host(uint16_t bits);
uint16_t round_to_f16_on_host(float value);

struct F16 {
  CAIRN_PORTABLE static F16 nearest(float value) {
#ifdef __CUDA_ARCH__
    F16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
#else
    return {round_to_f16_on_host(value)};
#endif
  }
  CAIRN_PORTABLE static uint32_t nearest_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return uint32_t{nearest(high).bits} << 16 | nearest(low).bits;
#endif
  }
  CAIRN_PORTABLE float wide() const {
#ifdef __CUDA_ARCH__
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
    return result;
#else
    return widen_f16_on_host(bits);
#endif
  }
  uint16_t bits;
};

struct BF16 {
  CAIRN_PORTABLE static BF16 nearest(float value) { return {round_to_bf16(value)}; }
  CAIRN_PORTABLE static uint32_t nearest_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return uint32_t{round_to_bf16(high)} << 16 | round_to_bf16(low);
#endif
  }
  CAIRN_PORTABLE float wide() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

template <class To, class From>
CAIRN_PORTABLE To convert(From value) {
  if constexpr (std::is_class_v<From>) {
    return cast_number<To>(value.wide());
  } else if constexpr (std::is_class_v<To>) {
    return To::nearest(static_cast<float>(value));
  } else {
    return cast_number<To>(value);
  }
}

/// Calls `visitor(S{})` with the type that stores `type`. All threads take the same branch.
template <class F>
CAIRN_PORTABLE void visit_type(DType type, F visitor) {
  // clang-format off
  switch (type) {
    case DType::boolean: return visitor(bool{});
    case DType::u8:      return visitor(uint8_t{});
    case DType::i32:     return visitor(int32_t{});
    case DType::i64:     return visitor(int64_t{});
    case DType::f16:     return visitor(F16{});
    case DType::bf16:    return visitor(BF16{});
    case DType::f32:     return visitor(float{});
    case DType::f64:     return visitor(double{});
  }
  // clang-format on
}

template <class T>
CAIRN_PORTABLE T read(Run run) {
  T value{};
  visit_type(run.type, [&](auto stored) { value = convert<T>(run.at<decltype(stored)>(0)); });
  return value;
}
template <class T>
CAIRN_PORTABLE void write(Run run, T value) {
  visit_type(run.type, [&](auto stored) { run.at<decltype(stored)>(0) = convert<decltype(stored)>(value); });
}

/// What one instruction moves.
using Words = std::array<uint32_t, 4>;

CAIRN_PORTABLE Words load_words(const std::byte* from) {
#ifdef __CUDA_ARCH__
  const uint4 words = *reinterpret_cast<const uint4*>(from);
  return {words.x, words.y, words.z, words.w};
#else
  Words words;
  std::memcpy(&words, from, sizeof words);
  return words;
#endif
}
CAIRN_PORTABLE void store_words(std::byte* to, const Words& words) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
#else
  std::memcpy(to, &words, sizeof words);
#endif
}

/// Starts to bring elements into the cache, all at once, where a GPU has an instruction for that.
CAIRN_PORTABLE void prefetch([[maybe_unused]] Run run, [[maybe_unused]] int64_t count) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  constexpr uint64_t kMask = sizeof(Words) - 1, kMaxBytes = 256 << 10;
  if (!run || run.step <= 0 || run.step > 8) return;
  const uint64_t start = reinterpret_cast<uint64_t>(run.data), first = (start + kMask) & ~kMask;
  const uint64_t end = (start + min_i64((count - 1) * run.step + 1, kMaxBytes)) & ~kMask;
  if (first < end)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
                 "r"(static_cast<uint32_t>(end - first)));
#endif
}

/// Whether `count` elements of a run are a full pack that can move as `Words`.
template <class T>
CAIRN_PORTABLE bool moves_as_words(Run run, int count) {
  const bool half = sizeof(T) == 4 && (run.type == DType::bf16 || run.type == DType::f16);
  const bool dense = half ? run.step == 2 : run.type == kType<T> && run.step == int64_t{sizeof(T)};
  return dense && count == kLanes<T> && reinterpret_cast<uintptr_t>(run.data) % sizeof(Words) == 0;
}

/// Stands for the count of a pack that is known to move as `Words`, so that the tests and the slow path compile
/// away. They cost more instructions than a GPU can issue in the time that the pack takes to arrive.
struct AlignedPack {
  constexpr operator int() const { return kLanes<float>; }
};
template <class T>
constexpr bool moves_as_words(Run run, AlignedPack /*count*/) {
  return static_cast<bool>(run);
}

/// Whether the first packs of these runs are `AlignedPack` or absent.
template <class T, class... R>
CAIRN_PORTABLE bool all_move_as_words(R... runs) {
  return std::is_same_v<T, float> && ((!runs || moves_as_words<T>(runs, kLanes<T>)) && ...);
}

/// A load in two steps. A thread stalls only when it uses what it has loaded, so starting the loads of all its
/// operands before finishing any has them in flight together.
template <class T>
class Loading {
 public:
  Loading() = default;
  template <class Count>
  CAIRN_PORTABLE Loading(Run run, Count count)
      : run_(run), count_(count), is_aligned_(moves_as_words<T>(run, count)) {
    if (is_aligned_) low_ = load_words(run.data);
    if (is_aligned_ && run.step == 4) high_ = load_words(run.data + sizeof(Words));
  }

  /// Lanes past the count hold `padding`, and so do all lanes of an absent array.
  CAIRN_PORTABLE Pack<T> finish(T padding = 0) const {
    Pack<T> pack = filled(padding);
    if (!run_) return pack;
    if (is_aligned_) return unpacked();
    visit_type(run_.type, [&](auto stored) {
      for_lanes<T>([&](int j) {
        if (j < count_) pack[j] = convert<T>(run_.at<decltype(stored)>(j));
      });
    });
    return pack;
  }

 private:
  CAIRN_PORTABLE Pack<T> unpacked() const {
    Pack<T> pack;
    const auto half = [&](int j) { return static_cast<uint16_t>(low_[j / 2] >> (j % 2 * 16)); };
    if constexpr (sizeof(T) == 8) {
      for_lanes<T>([&](int j) { pack[j] = std::bit_cast<T>(uint64_t{low_[2 * j + 1]} << 32 | low_[2 * j]); });
    } else if (run_.type == DType::bf16) {
      for_lanes<T>([&](int j) {
        pack[j] = std::bit_cast<float>(j % 2 == 0 ? low_[j / 2] << 16 : low_[j / 2] & 0xFFFF0000U);
      });
    } else if (run_.type == DType::f16) {
      for_lanes<T>([&](int j) { pack[j] = F16{half(j)}.wide(); });
    } else {
      for_lanes<T>([&](int j) { pack[j] = std::bit_cast<T>(j < 4 ? low_[j % 4] : high_[j % 4]); });
    }
    return pack;
  }

  Run run_;
  int count_ = 0;
  bool is_aligned_ = false;
  Words low_{}, high_{};
};

template <class T, class Count>
CAIRN_PORTABLE Pack<T> load(Run run, Count count, T padding = 0) {
  return Loading<T>(run, count).finish(padding);
}

template <class T, size_t N, class Count>
CAIRN_PORTABLE void store(Run run, Count count, const std::array<T, N>& pack) {
  if (!std::is_same_v<Count, AlignedPack> && !moves_as_words<T>(run, count)) {
    return visit_type(run.type, [&](auto stored) {
      for_lanes<T>([&](int j) {
        if (j < count) run.at<decltype(stored)>(j) = convert<decltype(stored)>(pack[j]);
      });
    });
  }
  Words low{}, high{};
  if constexpr (sizeof(T) == 8) {
    for_lanes<T>([&](int j) {
      low[2 * j] = static_cast<uint32_t>(std::bit_cast<uint64_t>(pack[j]));
      low[2 * j + 1] = static_cast<uint32_t>(std::bit_cast<uint64_t>(pack[j]) >> 32);
    });
  } else if (run.type == DType::bf16) {
    CAIRN_UNROLL
    for (size_t j = 0; j < N; j += 2) low[j / 2] = BF16::nearest_pair(pack[j], pack[j + 1]);
  } else if (run.type == DType::f16) {
    for_lanes<T>([&](int j) { low[j / 2] |= uint32_t{F16::nearest(pack[j]).bits} << (j % 2 * 16); });
  } else {
    for_lanes<T>([&](int j) { (j < 4 ? low : high)[j % 4] = std::bit_cast<uint32_t>(pack[j]); });
    store_words(run.data + sizeof(Words), high);
  }
  store_words(run.data, low);
}

/// A pack's worth of Philox's words, from word `skip` (below 4) of a block on.
template <class T>
CAIRN_PORTABLE std::array<uint32_t, kLanes<T>> random_words(RandomKey key, uint64_t block, int skip) {
  constexpr int kBlocks = (kLanes<T> + 6) / 4;
  std::array<Words, kBlocks> blocks{};
  CAIRN_UNROLL
  for (int b = 0; b < kBlocks; ++b) {
    if (4 * b < skip + kLanes<T>) blocks[b] = philox(key, block + b);
  }
  std::array<uint32_t, kLanes<T>> words{};
  CAIRN_UNROLL
  for (int s = 0; s < 4; ++s) {  // Registers cannot be indexed at run time.
    if (s == skip) for_lanes<T>([&](int j) { words[j] = blocks[(s + j) / 4][(s + j) % 4]; });
  }
  return words;
}

/// The random numbers from position `first` of a key's sequence on.
template <class T>
CAIRN_PORTABLE Pack<T> uniform(RandomKey key, uint64_t first) {
  const auto skip = static_cast<int>(first % 4);
  const auto high = random_words<T>(key, first / 4, skip);
  const auto low = sizeof(T) == 4 ? high : random_words<T>(key, kSecondWord + first / 4, skip);
  Pack<T> pack;
  for_lanes<T>([&](int j) { pack[j] = bits_to_uniform<T>(high[j], low[j]); });
  return pack;
}

}  // namespace cairn::gpu
