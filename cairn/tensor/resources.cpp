#include "cairn/tensor/resources.h"

#include <sched.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <limits>
#include <sstream>
#include <string>
#include <vector>

namespace cairn {
namespace {

namespace fs = std::filesystem;

/// Only an empty list contains the empty name.
bool contains_name(const std::string& comma_separated_names, const std::string& name) {
  return ("," + comma_separated_names + ",").find("," + name + ",") != std::string::npos;
}

/// mountinfo writes a space, tab, newline or backslash as a backslash and three octal digits.
std::string decode_mount_path(std::string text) {
  for (size_t i = 0; i + 3 < text.size(); ++i) {
    if (text[i] != '\\') continue;
    text.replace(i, 4, 1, static_cast<char>(std::strtol(text.substr(i + 1, 3).c_str(), nullptr, 8)));
  }
  return text;
}

/// The process's cgroup for a v1 `controller`, or in v2 if `controller` is empty. Empty if there is none.
fs::path read_cgroup_path(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    if (contains_name(controllers, controller)) return path;
  }
  return {};
}

/// The directories of that cgroup and of its ancestors, as far as they are mounted.
std::vector<fs::path> find_cgroup_directories(const fs::path& root, const std::string& controller) {
  const fs::path cgroup = read_cgroup_path(root, controller);
  std::vector<fs::path> directories;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID, parent ID, device, root, mount point, options, optional fields, "-", type, source, super options.
    std::istringstream stream(line);
    const std::vector<std::string> fields{std::istream_iterator<std::string>(stream), {}};
    const auto separator = std::find(fields.begin(), fields.end(), "-");
    if (separator - fields.begin() < 6 || fields.end() - separator < 3) continue;
    if (separator[1] != (controller.empty() ? "cgroup2" : "cgroup")) continue;
    if (!controller.empty() && !contains_name(fields.back(), controller)) continue;

    // A container mounts only its own subtree.
    const fs::path relative_path = cgroup.lexically_relative(decode_mount_path(fields[3]));
    if (relative_path.empty() || *relative_path.begin() == "..") continue;
    directories.push_back(root / fs::path(decode_mount_path(fields[4])).relative_path());
    for (const fs::path& component : relative_path) {
      if (component != ".") directories.push_back(directories.back() / component);
    }
  }
  return directories;
}

/// The integer in field `index` of a file. "max" in v2 and -1 in v1 mean no limit.
std::optional<int64_t> read_limit(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t value = -1;
  for (int i = 0; i <= index; ++i) file >> value;
  return file && value >= 0 ? std::optional(value) : std::nullopt;
}

/// The integer that follows `key` in a file such as memory.stat or meminfo.
std::optional<int64_t> read_statistic(const fs::path& path, const std::string& key) {
  std::ifstream file(path);
  int64_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) return value;
  }
  return std::nullopt;
}

std::optional<int> compute_cpu_count(std::optional<int64_t> quota, std::optional<int64_t> period) {
  if (!quota || !period || *quota == 0 || *period == 0) return std::nullopt;
  return static_cast<int>(std::min<int64_t>((*quota - 1) / *period + 1, std::numeric_limits<int>::max()));
}

template <class T>
void tighten_limit(std::optional<T>& limit, std::optional<T> candidate) {
  if (candidate) limit = std::min(*candidate, limit.value_or(*candidate));
}

}  // namespace

CgroupLimits read_cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  for (const fs::path& directory : find_cgroup_directories(root, "")) {
    tighten_limit(limits.cpu_count,
                  compute_cpu_count(read_limit(directory / "cpu.max"), read_limit(directory / "cpu.max", 1)));
    tighten_limit(limits.memory_bytes, read_limit(directory / "memory.max"));
    tighten_limit(limits.swap_bytes, read_limit(directory / "memory.swap.max"));
  }
  for (const fs::path& directory : find_cgroup_directories(root, "cpu")) {
    tighten_limit(limits.cpu_count, compute_cpu_count(read_limit(directory / "cpu.cfs_quota_us"),
                                                      read_limit(directory / "cpu.cfs_period_us")));
  }
  for (const fs::path& directory : find_cgroup_directories(root, "memory")) {
    tighten_limit(limits.memory_bytes, read_limit(directory / "memory.limit_in_bytes"));
    tighten_limit(limits.memory_and_swap_bytes, read_limit(directory / "memory.memsw.limit_in_bytes"));
    // Slurm and Docker may set the limit on an ancestor that is not mounted. This value includes those.
    tighten_limit(limits.memory_bytes, read_statistic(directory / "memory.stat", "hierarchical_memory_limit"));
  }
  return limits;
}

int available_cpu_count(const CgroupLimits& limits) {
  std::vector<cpu_set_t> mask(8);  // One set holds 1024 CPUs, and Linux supports 8192.
  const size_t mask_bytes = mask.size() * sizeof(cpu_set_t);
  const int count =
      sched_getaffinity(0, mask_bytes, mask.data()) == 0 ? CPU_COUNT_S(mask_bytes, mask.data()) : get_nprocs();
  return std::min(count, limits.cpu_count.value_or(count));
}

MemoryLimits read_memory_limits(const CgroupLimits& limits) {
  struct sysinfo machine {};
  sysinfo(&machine);
  const auto physical_bytes = static_cast<int64_t>(machine.totalram * machine.mem_unit);
  const auto swap_bytes = static_cast<int64_t>(machine.totalswap * machine.mem_unit);
  const int64_t combined_bytes = limits.memory_and_swap_bytes.value_or(physical_bytes + swap_bytes);
  const int64_t total_bytes =
      std::min({physical_bytes, limits.memory_bytes.value_or(physical_bytes), combined_bytes});
  return {total_bytes,
          std::min({swap_bytes, limits.swap_bytes.value_or(swap_bytes), combined_bytes - total_bytes})};
}

int64_t read_available_host_memory(const fs::path& root) {
  int64_t available = read_memory_limits(read_cgroup_limits(root)).total_bytes;
  if (const auto kibibytes = read_statistic(root / "proc/meminfo", "MemAvailable:"))
    available = std::min(available, *kibibytes << 10);
  for (const bool is_v2 : {true, false}) {
    for (const fs::path& directory : find_cgroup_directories(root, is_v2 ? "" : "memory")) {
      const auto limit = read_limit(directory / (is_v2 ? "memory.max" : "memory.limit_in_bytes"));
      int64_t used = read_limit(directory / (is_v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
      for (const std::string list : {"active_file", "inactive_file"})
        used -= read_statistic(directory / "memory.stat", is_v2 ? list : "total_" + list).value_or(0);
      if (limit) available = std::min(available, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
  }
  return available;
}

}  // namespace cairn
