// The oracle of the sharding tests. A scenario runs unsharded, with this process playing every rank in turn,
// and then once for each configuration. Alone the two must agree bit for bit, and across ranks within rounding.
#pragma once

#include "cairn/dist/fully_shard.h"
#include "tests/checkpoint/oracle.h"
#include "tests/dist/harness.h"

namespace cairn::test {

/// Where the shards are stored between uses.
enum class MemoryTier : uint8_t { device, host, disk };

struct Config {
  int stage = 3;
  MemoryTier placement = MemoryTier::device;
  bool checkpoint = false;
};
using Configs = std::vector<Config>;

/// The stages and memory tiers for this number of ranks, with and without checkpoints. One to four cover all.
Configs all_configs();
/// Those of them in which each call gathers its unit.
Configs streaming_configs();
/// The simplest such configuration.
inline Config streaming_config() {
  return {3, dist::world().size() > 1 ? MemoryTier::device : MemoryTier::disk};
}

class Job : public Trial {
 public:
  /// With no configuration, the baseline run.
  explicit Job(std::optional<Config> how);

  /// Moves the model to the test's device and, unless this is the baseline run, shards it. Blocks are units
  /// unless `options` says otherwise, and are checkpointed if the configuration says so.
  void prepare_model(nn::Module& model, dist::ShardOptions options = {});
  /// Has each rank run `work(rank)`, which calls backward. The baseline run averages the gradients.
  void on_each_rank(const std::function<void(int rank)>& work);
  void backward(const std::function<Tensor(int rank)>& loss) {
    on_each_rank([&](int rank) { loss(rank).backward(); });
  }
  /// Notes a result of one rank's own.
  void note_for_rank(int rank, const std::string& name, const Tensor& value) {
    if (rank == group.rank()) note(name, value);
  }
  void forget_parameters() { parameters_.clear(); }
  bool baseline() const { return !config; }
  int ranks() const { return group.size(); }

  const std::optional<Config> config;
  const dist::ProcessGroup group = fresh_group();
  std::shared_ptr<OffloadStore> store;

 private:
  TempDir directory_;
  Parameters parameters_;
};

/// Runs `scenario` once for each configuration, and checks that it leaves no byte or mode behind.
void for_configs(const Configs& configs, const std::function<void(Job&)>& scenario);
/// The same, and compares the notes and the next random number with those of the baseline run. The tolerance is
/// relative to a tensor's largest element.
void expect_equal_to_baseline(const Configs& configs, const std::function<void(Job&)>& scenario,
                              double tolerance = 2e-5);

/// Normal values on the test's device that depend on `seed` alone.
Tensor sample(const Shape& shape, int seed);

/// The f32 bytes of one `Block`.
inline int64_t block_bytes(int64_t width) { return 4 * (4 * width * width + 3 * width); }
inline int64_t live(MemoryCategory category) { return memory_stats(trial_device)[category].live; }
inline int64_t peak(MemoryCategory category) { return memory_stats(trial_device)[category].peak; }

}  // namespace cairn::test
