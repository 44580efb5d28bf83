// The memory and the transfers of a training step, estimated from shapes before any step has run.
#pragma once

#include <optional>

#include "cairn/extras/models/language_model.h"
#include "cairn/extras/train/training_settings.h"

namespace cairn::apps {

/// Of one forward pass over the largest batch.
struct PassSizes {
  int64_t saved_bytes = 0;  ///< The activations that backward reads.
  int64_t block_bytes = 0;  ///< Those of one block.
  int64_t layer_bytes = 0;  ///< The input and the output of the widest layer.
  int64_t logit_bytes = 0;
  int64_t matrix_elements = 0;  ///< Of the largest weight that an op reads at once.
};

PassSizes estimate_pass_sizes(nn::LanguageModel& model, int64_t token_count, DType dtype);

/// On one rank.
struct StepSizes {
  int64_t frozen_bytes = 0, trained_bytes = 0, gradient_bytes = 0, optimizer_bytes = 0;
  PassSizes pass{};
  /// An upper bound on the memory that a budget cannot evict at any one time.
  int64_t working_bytes = 0;

  int64_t get_state_bytes() const { return frozen_bytes + trained_bytes + gradient_bytes + optimizer_bytes; }
};

StepSizes estimate_step_sizes(const Parameters& parameters, const PassSizes& pass,
                              const dist::TrainingSettings& settings, int data_parallel_size);

struct MemoryResources {
  Device device{};
  std::optional<int64_t> budget_bytes{};
  bool has_store = false;             ///< For the budget.
  bool offloads_activations = false;  ///< By a fixed policy.
};

/// Whether the estimate leaves so much margin that the budget need not be checked by a trial step.
bool is_budget_sufficient(const StepSizes& sizes, const dist::Plan& plan, const MemoryResources& resources,
                          int rank_count);

/// A table of what is resident, streamed and recomputed, followed by the bytes read and written in a step.
std::string format_step_plan(const StepSizes& sizes, const dist::TrainingSettings& settings,
                             const MemoryResources& resources);

}  // namespace cairn::apps
