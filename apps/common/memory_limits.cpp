#include "apps/common/memory_limits.h"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "apps/common/output_guard.h"
#include "cairn/dist/process_group.h"
#include "cairn/tensor/offload_store.h"

namespace cairn::apps {
namespace {

namespace fs = std::filesystem;

/// access(2) checks only permissions, so it accepts /proc for root, and a disk without free inodes.
bool can_create_file(const fs::path& directory) {
  if (access(directory.c_str(), W_OK | X_OK) != 0) return false;
  try {
    return OffloadStore::open({.directory = directory}) != nullptr;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

int64_t subtract_headroom(int64_t available_bytes, int rank_count, Device device) {
  // The process's own allowance on the host, or the kernels and buffers that a GPU's libraries load later.
  const bool is_gpu = device.type == DeviceType::cuda;
  const int64_t fixed_bytes = int64_t{is_gpu ? 1024 : 64} << 20;
  const int64_t rank_bytes = available_bytes / rank_count;
  // Other processes grow too, and the host needs a page cache.
  return std::max(rank_bytes - rank_bytes / (is_gpu ? 50 : 10) - fixed_bytes, rank_bytes / 4 + 1);
}

int count_ranks_on_device(Device device) {
  std::array<char, 256> host_name{};
  gethostname(host_name.data(), host_name.size() - 1);
  const std::string local = fmt::format("{} {}", host_name.data(), device);
  return static_cast<int>(std::ranges::count(dist::world().exchange(local, "compare the devices"), local));
}

bool is_memory_file_system(const fs::path& directory) {
  struct statfs status {};
  return statfs(directory.c_str(), &status) == 0 &&
         (status.f_type == TMPFS_MAGIC || status.f_type == RAMFS_MAGIC);
}

fs::path find_scratch_directory(const fs::path& output_path) {
  std::error_code ignored;
  const fs::path working_directory = fs::current_path(ignored);
  fs::path ancestor = output_path.empty() ? working_directory : resolve_path(output_path);
  while (ancestor.has_relative_path() && !fs::is_directory(ancestor, ignored))
    ancestor = ancestor.parent_path();
  for (const fs::path& candidate :
       {ancestor, working_directory, fs::temp_directory_path(ignored), fs::path("/var/tmp")}) {
    if (!is_memory_file_system(candidate) && can_create_file(candidate)) return candidate;
  }
  return {};
}

}  // namespace cairn::apps
