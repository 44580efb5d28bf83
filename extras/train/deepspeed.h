// DeepSpeed's JSON configs. docs/scaling.md lists the keys.
//
//   const auto config = dist::read_deepspeed("ds.json", {.micro_batch = 4}, {world.size(), device});
//   std::cout << config.account();
//   const dist::Mesh mesh = dist::make_mesh(world, config.settings.plan.tensor_parallel);
//   dist::apply<nn::LlamaBlock>(model, config.settings.plan, mesh);
//   const auto optimizer = dist::make_optimizer(config.settings, model.parameters());
#pragma once

#include "cairn/extras/train/config_section.h"
#include "cairn/extras/train/training_settings.h"

namespace cairn::dist {

struct DeepSpeedConfig {
  TrainingSettings settings{};
  Cluster cluster{};
  int data_parallel = 1;    ///< The ranks that have batches of their own.
  std::string scheduler{};  ///< `settings.curve` in words.
  std::vector<IdleKey> idle{};

  /// What is in effect, and each key that is not, with the reason. Print it at the start of a run.
  std::string account() const;
};

/// Throws, naming the key, for one that is unknown, has a wrong value, or asks for something that would change
/// the results and is not implemented.
DeepSpeedConfig parse_deepspeed(std::string_view text, const TrainingSettings& defaults = {},
                                const Cluster& cluster = {});
DeepSpeedConfig read_deepspeed(const std::filesystem::path& path, const TrainingSettings& defaults = {},
                               const Cluster& cluster = {});
inline constexpr int64_t kMaxDeepSpeedBytes = int64_t{1} << 20;

}  // namespace cairn::dist
