// Cgroup limits, read from mock directory trees.
#include "cairn/tensor/resources.h"

#include <fstream>
#include <map>

#include "tests/support/support.h"

namespace cairn::test {
namespace {

using MockFiles = std::map<std::string, std::string>;

void write_mock_files(const TempDir& root, const MockFiles& files) {
  for (const auto& [path, content] : files) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << content << '\n';
  }
}

CgroupLimits read_mock_limits(const MockFiles& files) {
  const TempDir root;
  write_mock_files(root, files);
  return read_cgroup_limits(root.path());
}

TEST(Cgroups, AvailableMemoryExcludesUsageExceptThePageCache) {
  const TempDir root;
  write_mock_files(root, {{"proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 100 kB"}});
  EXPECT_EQ(read_available_host_memory(root.path()), 102400);
  write_mock_files(root,
                   {{"proc/self/cgroup", "0::/job\n4:memory:/"},
                    {"proc/self/mountinfo",
                     "30 22 0:26 / /v2 rw - cgroup2 cgroup2 rw\n31 22 0:27 / /v1 rw - cgroup cgroup rw,memory"},
                    {"v2/job/memory.max", "50000"},
                    {"v2/memory.max", "60000"},
                    {"v2/memory.current", "45000"},
                    {"v2/memory.stat", "anon 40000\ninactive_file 3000\nactive_file 2000"}});
  EXPECT_EQ(read_available_host_memory(root.path()), 20000);
  write_mock_files(root, {{"v1/memory.limit_in_bytes", "9000"},
                          {"v1/memory.usage_in_bytes", "8000"},
                          {"v1/memory.stat", "active_file 1\ntotal_active_file 500"}});
  EXPECT_EQ(read_available_host_memory(root.path()), 1500);
}

TEST(Cgroups, V2TakesTheTightestLimitAmongAncestors) {
  const CgroupLimits limits = read_mock_limits({
      {"proc/self/cgroup", "0::/jobs/job:1/step"},
      {"proc/self/mountinfo",
       "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
       "30 22 0:26 / /control\\040groups rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"},
      {"control groups/jobs/cpu.max", "250000 100000"},
      {"control groups/jobs/memory.max", "8000"},
      {"control groups/jobs/job:1/cpu.max", "400000 50000"},
      {"control groups/jobs/job:1/memory.max", "5000"},
      {"control groups/jobs/job:1/step/cpu.max", "max 100000"},
      {"control groups/jobs/job:1/step/memory.max", "max"},
      {"control groups/jobs/job:1/step/memory.swap.max", "0"},
      {"control groups/jobs/sibling/memory.max", "1"},
  });
  EXPECT_EQ(limits.cpu_count, 3);
  EXPECT_EQ(limits.memory_bytes, 5000);
  EXPECT_EQ(limits.swap_bytes, 0);
}

TEST(Cgroups, V2InANamespaceReadsTheMountPoint) {
  const CgroupLimits limits = read_mock_limits({
      {"proc/self/cgroup", "0::/"},
      {"proc/self/mountinfo", "30 22 0:26 / /sys/fs/cgroup ro - cgroup2 cgroup rw"},
      {"sys/fs/cgroup/cpu.max", "20000 100000"},
  });
  EXPECT_EQ(limits.cpu_count, 1);
  EXPECT_EQ(limits.memory_bytes, std::nullopt);
}

TEST(Cgroups, V1InAContainerResolvesPathsAgainstTheMountRoot) {
  const CgroupLimits limits = read_mock_limits({
      {"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc/worker\n3:memory:/docker/abc\n0::/"},
      {"proc/self/mountinfo",
       "31 22 0:27 / /cg/cpuset ro - cgroup cgroup rw,cpuset\n"
       "32 22 0:28 /docker/abc /cg/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
       "33 22 0:29 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n"
       "34 22 0:29 /docker/xyz /cg/unrelated ro - cgroup cgroup rw,memory"},
      {"cg/cpu,cpuacct/cpu.cfs_quota_us", "-1"},
      {"cg/cpu,cpuacct/cpu.cfs_period_us", "100000"},
      {"cg/cpu,cpuacct/worker/cpu.cfs_quota_us", "200000"},
      {"cg/cpu,cpuacct/worker/cpu.cfs_period_us", "100000"},
      {"cg/memory/memory.limit_in_bytes", "9223372036854771712"},
      {"cg/memory/memory.stat", "cache 12\nhierarchical_memory_limit 4096"},
      {"cg/memory/memory.memsw.limit_in_bytes", "8192"},
      {"cg/unrelated/memory.limit_in_bytes", "1"},
  });
  EXPECT_EQ(limits.cpu_count, 2);
  EXPECT_EQ(limits.memory_bytes, 4096);
  EXPECT_EQ(limits.memory_and_swap_bytes, 8192);
}

TEST(Cgroups, MissingOrMalformedFilesSetNoLimit) {
  EXPECT_EQ(read_mock_limits({}).cpu_count, std::nullopt);
  const CgroupLimits limits = read_mock_limits({
      {"proc/self/cgroup", "0::/"},
      {"proc/self/mountinfo", "- cgroup2\n30 22 0:26 / /cg ro - cgroup2 cgroup rw"},
      {"cg/cpu.max", "100000 0"},
      {"cg/memory.max", "99999999999999999999"},
  });
  EXPECT_EQ(limits.cpu_count, std::nullopt);
  EXPECT_EQ(limits.memory_bytes, std::nullopt);
}

TEST(Cgroups, LimitsCapTheResourcesOfTheMachine) {
  EXPECT_EQ(available_cpu_count({.cpu_count = 1}), 1);
  EXPECT_EQ(available_cpu_count({.cpu_count = 100000}), available_cpu_count({}));
  EXPECT_EQ(read_memory_limits({}).total_bytes, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  EXPECT_EQ(read_memory_limits({.memory_bytes = INT64_MAX}).total_bytes, read_memory_limits({}).total_bytes);
  const MemoryLimits limits = read_memory_limits({.memory_bytes = 4096, .memory_and_swap_bytes = 4096});
  EXPECT_EQ(limits.total_bytes, 4096);
  EXPECT_EQ(limits.swap_bytes, 0);
}

}  // namespace
}  // namespace cairn::test
