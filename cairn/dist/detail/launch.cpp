#include "cairn/dist/detail/launch.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "cairn/dist/detail/channel.h"
#include "cairn/tensor/cuda/cuda_backend.h"  // Back end: to count the GPUs.
#include "cairn/tensor/resources.h"

namespace cairn::dist {
namespace {

messages::RankInfo world_info, host_info;

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

int64_t read_count(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::strtol(text, nullptr, 10) : 0;
}

bool contains_any(std::string_view text, std::initializer_list<std::string_view> patterns) {
  return std::ranges::any_of(patterns,
                             [&](std::string_view pattern) { return text.find(pattern) != text.npos; });
}

/// Open MPI makes each rank the leader of a process group, so this skips any script that wraps the program.
pid_t get_launcher_pid() {
  pid_t parent = getppid();
  std::ifstream status(fmt::format("/proc/{}/status", getpgrp()));
  for (std::string word; status >> word;) {
    if (word == "PPid:") status >> parent;
  }
  return parent;
}

/// Open MPI 4 passes its binding options to the ranks in the environment. Open MPI 5 does not, so they are read
/// from the command line of mpirun, which is the launcher on its own host.
bool is_binding_requested() {
  std::vector<std::string> variables, arguments;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (variable.starts_with("OMPI_MCA_") || variable.starts_with("PRTE_MCA_"))
      variables.emplace_back(variable);
  }
  if (is_set("PRTE_LAUNCHED")) {
    std::ifstream command_line(fmt::format("/proc/{}/cmdline", get_launcher_pid()));
    for (std::string argument; std::getline(command_line, argument, '\0');) arguments.push_back(argument);
  }
  return requests_binding(variables) || requests_binding(arguments);
}

void move_all_threads_to(const cpu_set_t& cores) {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    sched_setaffinity(std::stoi(thread.path().filename()), sizeof cores, &cores);  // It may have just ended.
  }
}

}  // namespace

std::chrono::milliseconds timeout_from_environment() {
  const char* text = std::getenv("CAIRN_TIMEOUT");
  if (text == nullptr) return kDefaultTimeout;
  char* end = nullptr;
  const std::chrono::duration<double> time(std::strtod(text, &end));
  check(*end == '\0' && time.count() > 0 && time <= kLongestTimeout,
        "CAIRN_TIMEOUT must be a positive number of seconds, up to a year, not '{}'", text);
  return std::chrono::ceil<std::chrono::milliseconds>(time);
}

messages::RankInfo join_launcher() {
  const auto reject_if_distributed = [](const char* variable, std::string_view launcher,
                                        std::string_view remedy) {
    const int64_t count = read_count(variable);
    check(count <= 1,
          "world: {} started {} processes ({}), but MPI cannot see them, so each would train alone; use {}",
          launcher, count, variable, fmt::format(fmt::runtime(remedy), count));
  };
  if (is_set("TORCHELASTIC_RUN_ID")) reject_if_distributed("WORLD_SIZE", "torchrun", "mpirun -n {}");
  // Under mpirun, the variables of an enclosing Slurm job are ignored.
  if (read_count("OMPI_COMM_WORLD_SIZE") == 1) return {};

  if (is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK") || is_set("PMI_RANK")) {
    world_info = messages::join();
    std::atexit([] {
      try {
        Channel::close_all(world_info);
      } catch (const Error&) {  // MPI is not finalized then, and the launcher reports that.
      }
    });
  }
  if (world_info.size == 1) {
    reject_if_distributed("WORLD_SIZE", "a launcher like torchrun", "mpirun -n {}");
    reject_if_distributed("SLURM_STEP_NUM_TASKS", "srun", "srun --mpi=pmix -n {0}, or mpirun -n {0}");
    for (const char* variable : {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"})
      reject_if_distributed(variable, "a launcher", "the mpirun of the MPI that Cairn was built with");
  }
  return world_info;
}

bool requests_binding(const std::vector<std::string>& words) {
  for (size_t index = 0; index < words.size(); ++index) {
    const size_t separator = words[index].find('=');
    const std::string_view name = std::string_view(words[index]).substr(0, separator);
    if (name.find('/') != std::string_view::npos) continue;  // A path.
    if (contains_any(name, {"-bind-to", "-cpu-set", "-cpu-list", "-cpus-per-", "rankfile", "_binding_policy",
                            "_cpu_set", "_cpu_list"}))
      return true;
    if (!name.ends_with("-map-by") && !name.ends_with("_mapping_policy")) continue;
    std::string policy = separator != std::string::npos ? words[index].substr(separator + 1)
                         : index + 1 < words.size()     ? words[index + 1]
                                                        : "";
    std::ranges::transform(policy, policy.begin(), [](unsigned char code) { return std::tolower(code); });
    // A mapping by node or by slot selects no cores.
    if (contains_any(policy,
                     {"pe=", "pe-list", "rankfile", "hwthread", "core", "cache", "numa", "socket", "package"}))
      return true;
  }
  return false;
}

HostPartition get_host_partition(const std::vector<RankAffinity>& affinities, int rank,
                                 std::optional<int> cpu_quota) {
  const RankAffinity& local = affinities.at(rank);
  HostPartition partition{{0, 0}, local.cores};
  cpu_set_t used{};
  int sharing_rank_count = 0;
  for (const RankAffinity& affinity : affinities) {
    if (affinity.host != local.host) continue;
    if (&affinity == &local) partition.rank_info.rank = partition.rank_info.size;
    ++partition.rank_info.size;
    CPU_OR(&used, &used, &affinity.cores);
    if (CPU_EQUAL(&affinity.cores, &local.cores)) ++sharing_rank_count;
  }
  if (std::ranges::none_of(affinities, &RankAffinity::is_binding_requested) &&
      CPU_COUNT(&used) < CPU_COUNT(&local.allowed)) {
    partition.cores = local.allowed;
    sharing_rank_count = partition.rank_info.size;
  }
  partition.threads = std::max(1, CPU_COUNT(&partition.cores) / std::max(1, sharing_rank_count));
  if (cpu_quota) partition.threads = std::clamp(*cpu_quota / partition.rank_info.size, 1, partition.threads);
  return partition;
}

void partition_host(const ProcessGroup& all) {
  RankAffinity local;
  gethostname(local.host.data(), local.host.size() - 1);
  sched_getaffinity(0, sizeof local.cores, &local.cores);
  local.allowed = local.cores;
  // Open MPI 4 and 5 bind each rank to one core, or one socket, by default.
  if (is_set("OMPI_MCA_orte_bound_at_launch") || is_set("PRTE_LAUNCHED")) {
    sched_getaffinity(get_launcher_pid(), sizeof local.allowed, &local.allowed);
    local.is_binding_requested = is_binding_requested();
  }

  const CgroupLimits limits = read_cgroup_limits();
  const HostPartition partition =
      get_host_partition(all.exchange_values(local, "start"), all.rank(), limits.cpu_count);
  host_info = partition.rank_info;
  const bool threads_are_chosen = is_set("OMP_NUM_THREADS") || num_threads() != available_cpu_count(limits);
  if (!CPU_EQUAL(&partition.cores, &local.cores)) move_all_threads_to(partition.cores);
  if (!threads_are_chosen) set_num_threads(partition.threads);
}

int local_rank() {
  world();
  return host_info.rank;
}

int local_size() {
  world();
  return host_info.size;
}

Device local_device(std::string_view name) {
#ifdef CAIRN_HAS_CUDA
  if (name == "cuda") return parse_device(fmt::format("cuda:{}", local_rank() % cuda::device_count()));
#endif
  return parse_device(name);
}

}  // namespace cairn::dist
