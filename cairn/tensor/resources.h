// The CPUs and memory that this process may use: those of the machine, within the limits of its cgroups.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "cairn/tensor/device.h"

namespace cairn {

/// The tightest limits among the process's cgroup and its ancestors, in cgroup v1 and v2. All processes in a
/// cgroup share its limits.
struct CgroupLimits {
  std::optional<int> cpu_count{};  ///< The CPU quota divided by its period, rounded up.
  std::optional<int64_t> memory_bytes{};
  std::optional<int64_t> swap_bytes{};             ///< Only in v2.
  std::optional<int64_t> memory_and_swap_bytes{};  ///< Only in v1.
};

/// Reads `proc/self` and the cgroup mounts below `root`. A missing or malformed file sets no limit.
CgroupLimits read_cgroup_limits(const std::filesystem::path& root = "/");

/// The number of CPUs in the calling thread's affinity mask, or the cgroup's `cpu_count` if that is smaller.
int available_cpu_count(const CgroupLimits& limits = read_cgroup_limits());

struct MemoryLimits {
  int64_t total_bytes = 0;  ///< Physical memory, or the cgroup's limit if that is smaller.
  int64_t swap_bytes = 0;   ///< The swap space that may be used in addition.
};
MemoryLimits read_memory_limits(const CgroupLimits& limits = read_cgroup_limits());

/// The host memory that can be allocated now without swapping or exceeding a cgroup's limit. The page cache
/// counts as available, since the kernel reclaims it.
int64_t read_available_host_memory(const std::filesystem::path& root = "/");
/// The free memory of a GPU, or the available host memory for any other device.
int64_t read_available_memory(Device device);

}  // namespace cairn
