// What `world()` does on its first call.
#pragma once

#include <sched.h>

#include <optional>

#include "cairn/dist/detail/messages.h"
#include "cairn/dist/process_group.h"

namespace cairn::dist {

inline constexpr std::chrono::minutes kDefaultTimeout{10};
inline constexpr std::chrono::years kLongestTimeout{1};

std::chrono::milliseconds timeout_from_environment();

/// Starts MPI if a launcher started this process, and finalizes it at exit. Throws if the launcher's other
/// processes cannot be reached.
messages::RankInfo join_launcher();

/// Whether `words` ask Open MPI for a binding. They are mpirun's arguments, or NAME=VALUE entries of the
/// environment.
bool requests_binding(const std::vector<std::string>& words);

/// The host and the CPU affinity of a rank.
struct RankAffinity {
  std::array<char, 256> host{};
  cpu_set_t cores{};
  cpu_set_t allowed{};  ///< The launcher's cores if that is Open MPI's, or else `cores`.
  bool is_binding_requested = false;
};

struct HostPartition {
  messages::RankInfo rank_info{};  ///< Among the ranks on its host.
  cpu_set_t cores{};
  int threads = 1;
};

/// Ranks on the same cores divide them. A binding that was not requested remains only if it leaves no core
/// idle. The ranks of a host also divide `cpu_quota`, which is the `cpu_count` of their cgroup.
HostPartition get_host_partition(const std::vector<RankAffinity>& affinities, int rank,
                                 std::optional<int> cpu_quota = {});

/// Finds the ranks on this host, and divides its cores among them.
void partition_host(const ProcessGroup& all);

}  // namespace cairn::dist
