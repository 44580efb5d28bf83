#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "cairn/tensor/device.h"

namespace cairn {

/// What a block of memory is for. An op's result is an activation until something else adopts it.
enum class MemoryCategory : uint8_t { parameters, gradients, optimizer, activations, workspace };
inline constexpr int kMemoryCategories = 5;

std::string_view to_string(MemoryCategory category);

struct ByteCount {
  int64_t live = 0;
  int64_t peak = 0;

  /// `bytes` may be negative.
  void add(int64_t bytes) {
    live += bytes;
    peak = live > peak ? live : peak;
  }
};

/// The counters of one device's allocator. `total` and the categories count the bytes that were requested.
struct MemoryStats {
  std::array<ByteCount, kMemoryCategories> categories{};
  ByteCount total;
  ByteCount reserved;       ///< Reserved from the system: live blocks, their padding and the cache.
  int64_t allocations = 0;  ///< Cumulative count of blocks.
  int64_t committed = 0;    ///< Bytes taken from the system so far. It stops growing once steps repeat.

  ByteCount& operator[](MemoryCategory category) { return categories[static_cast<size_t>(category)]; }
  const ByteCount& operator[](MemoryCategory category) const {
    return categories[static_cast<size_t>(category)];
  }
};

MemoryStats memory_stats(Device device = {});
/// The bytes of the `MemoryBudget` that is in force on `device`; zero if there is none.
int64_t get_memory_limit(Device device = {});
/// Lowers every peak to its live value.
void reset_peak_memory(Device device = {});
/// Returns cached memory to the system.
void empty_cache(Device device = {});

/// Live bytes by category, on one line.
std::string to_string(const MemoryStats& stats);
/// "512 B", "1.5 MiB" and so on.
std::string format_bytes(int64_t bytes);
/// Reads a size such as "400MiB", "2GB", "1.5 GiB" or "5e8", in any case. GB is 10^9 bytes and GiB is 2^30.
int64_t parse_bytes(std::string_view text);

/// Thrown when a device is full or a `MemoryBudget` cannot be met.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace cairn
