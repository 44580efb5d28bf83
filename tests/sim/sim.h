// A simulated accelerator, on which code that forgets to wait gets wrong numbers.
//
// Linking `cairn_sim` makes the device "sim" available. Its three streams are threads that run the CPU's
// kernels late, after seeded delays. Fresh and freed memory is filled with NaNs, and the host faults on its
// addresses.
#pragma once

#include <chrono>
#include <future>

#include "cairn/tensor/detail/backend.h"

namespace cairn::sim {

inline constexpr Device kDevice{DeviceType::sim};
/// "sim:1" is a second such device, which runs the GPU's kernels on the host instead, with no delays. It is
/// slow, and its results differ from the CPU's by rounding. The controls below do not reach it.
inline constexpr Device kKernelDevice{DeviceType::sim, 1};

struct Options {
  uint64_t seed = 0;
  /// The longest delay. One comes before every transfer and before one kernel in eight.
  std::chrono::microseconds max_delay{100};
  /// Allocations fail beyond this, which counts in pages of 16 KiB.
  int64_t capacity = int64_t{8} << 30;
  GemmHints gemm_hints{};
};

/// Gives the device other options, and an empty cache, for the length of a scope.
class Configured {
 public:
  [[nodiscard]] explicit Configured(const Options& options);
  Configured(const Configured&) = delete;
  Configured& operator=(const Configured&) = delete;
  ~Configured();

 private:
  Options outer_;
};

/// Holds back all work that is queued on a stream while it is alive.
class Stall {
 public:
  [[nodiscard]] explicit Stall(StreamRole role);
  ~Stall() { over_.set_value(); }

 private:
  std::promise<void> over_;
};

/// The pinned host memory in use.
int64_t pinned_bytes();
/// How often the calling thread has asked to wait for a stream or an event.
int64_t host_waits();

}  // namespace cairn::sim
