// The flags that distribute training over ranks and offload its state, and the equivalent DeepSpeed config.
#pragma once

#include "apps/common/flags.h"
#include "cairn/extras/train/deepspeed.h"

namespace cairn::apps {

struct TrainingOptions;

struct ScalingOptions {
  int64_t zero = 0;
  int64_t tensor_parallel = 1;
  bool partition_activations = false;
  std::string offload_params = "none";
  std::string offload_optimizer = "none";
  std::string deepspeed = "none";

  void add_to(Flags& flags);
};

/// Reconciles the flags, --deepspeed, the resumed save and the number of ranks.
class Scaling {
 public:
  /// Sets the flags that the config has values for. `saved` is the result of `state` in the resumed run, or
  /// null.
  Scaling(const TrainingOptions& options, Flags& flags, const Json& saved, const dist::Cluster& cluster);

  /// The effective settings: `defaults`, overridden by the flags and the config.
  dist::DeepSpeedConfig resolve(dist::TrainingSettings defaults = {.total_steps = 1}) const;
  /// Describes them to the user; empty for one rank without offload or a config.
  std::string format_summary(const dist::DeepSpeedConfig& resolved) const;

  /// The examples of all ranks in one step.
  int64_t global_batch() const { return global_batch_; }
  Json state() const;

 private:
  void apply_config(Flags& flags) const;
  void restore_global_batch(Flags& flags, const Json& saved);
  int data_parallel() const;

  const TrainingOptions& options_;
  dist::Cluster cluster_;
  std::optional<std::string> config_;  // The contents of --deepspeed.
  int64_t global_batch_ = 0;
  std::string note_;
};

}  // namespace cairn::apps
