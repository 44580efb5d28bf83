#include "apps/common/step_estimate.h"

#include <algorithm>

namespace cairn::apps {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

int count_optimizer_buffers(const dist::OptimizerSettings& optimizer) {
  if (optimizer.type != dist::OptimizerSettings::Type::sgd) return 2;
  return optimizer.momentum != 0 ? 1 : 0;
}

}  // namespace

// A transformer saves about one input and one output of each linear layer.
PassSizes estimate_pass_sizes(nn::LanguageModel& model, int64_t token_count, DType dtype) {
  PassSizes sizes{.logit_bytes = token_count * model.head().out_features() * size_of(DType::f32)};
  for (const auto& [name, module] : model.named_modules()) {
    const auto* const layer = dynamic_cast<const nn::Linear*>(module);
    if (layer == nullptr || layer == &model.head()) continue;
    const int64_t bytes = token_count * (layer->in_features() + layer->out_features()) * size_of(dtype);
    sizes.saved_bytes += bytes;
    sizes.layer_bytes = std::max(sizes.layer_bytes, bytes);
    sizes.matrix_elements = std::max(sizes.matrix_elements, layer->in_features() * layer->out_features());
  }
  sizes.block_bytes = std::min(sizes.saved_bytes, 5 * sizes.layer_bytes);
  return sizes;
}

StepSizes estimate_step_sizes(const Parameters& parameters, const PassSizes& pass,
                              const dist::TrainingSettings& settings, int data_parallel_size) {
  StepSizes sizes{.pass = pass};
  int64_t max_parameter_bytes = 0, weight_working_bytes = 0;
  for (const Parameter& parameter : parameters) {
    const int64_t element_bytes = size_of(parameter.dtype()), bytes = parameter.numel() * element_bytes;
    (parameter.requires_grad() ? sizes.trained_bytes : sizes.frozen_bytes) += bytes;
    max_parameter_bytes = std::max(max_parameter_bytes, bytes);
    // The matrices of one MLP or, if they are trained, one with its cast, gradient and optimizer state.
    weight_working_bytes =
        std::max(weight_working_bytes, std::min(parameter.numel(), pass.matrix_elements) * element_bytes *
                                           (parameter.requires_grad() ? 6 : 3));
  }
  const auto shard = [&](int64_t bytes, int min_stage) {
    return settings.plan.stage >= min_stage ? bytes / data_parallel_size : bytes;
  };
  sizes.optimizer_bytes = shard(sizes.trained_bytes * count_optimizer_buffers(settings.optimizer), 1);
  sizes.gradient_bytes = shard(sizes.trained_bytes, 2);
  sizes.trained_bytes = shard(sizes.trained_bytes, 3);
  sizes.frozen_bytes = shard(sizes.frozen_bytes, 3);
  // The embedding, the head and the logits are processed in tiles. The last term is for workspaces and padding.
  const int64_t tile_bytes = std::min(128 * kMebibyte, 4 * (max_parameter_bytes + pass.logit_bytes));
  sizes.working_bytes = weight_working_bytes + 8 * pass.layer_bytes +
                        (settings.plan.checkpoint ? 2 * pass.block_bytes : 0) + tile_bytes + 32 * kMebibyte;
  return sizes;
}

bool is_budget_sufficient(const StepSizes& sizes, const dist::Plan& plan, const MemoryResources& resources,
                          int rank_count) {
  if (!resources.budget_bytes) return true;
  const int64_t spare_bytes = *resources.budget_bytes - sizes.working_bytes;
  // Gathered units are pinned as a whole, and the workspaces of a GPU's libraries do not follow from shapes.
  const bool can_evict_state =
      resources.has_store && resources.device == Device{} && rank_count == 1 && !plan.parameter_home;
  return spare_bytes >= (can_evict_state ? 0 : 2 * (sizes.get_state_bytes() + sizes.pass.saved_bytes));
}

std::string format_step_plan(const StepSizes& sizes, const dist::TrainingSettings& settings,
                             const MemoryResources& resources) {
  struct Category {
    std::string_view name;
    int64_t bytes;
    bool is_excluded;  // From memory, whatever the budget.
    bool is_evictable;
    std::string_view eviction;
    int64_t reads, writes;  // Of each evicted byte in one step.
  };
  const dist::Plan& plan = settings.plan;
  const int64_t passes = settings.accumulation;
  const bool offloads_weights = dist::saves_memory(plan.parameter_home, resources.device);
  const bool offloads_activations = resources.offloads_activations && !plan.checkpoint;
  const int64_t activation_transfers = offloads_activations ? passes : 0;
  // In the order in which they are retained: a write costs more than a replay, and a replay more than a read.
  const std::array<Category, 5> categories{{
      {"trained weights", sizes.trained_bytes, offloads_weights, resources.has_store, "streamed",
       2 * passes + 1, 1},
      {"gradients", sizes.gradient_bytes, offloads_weights, resources.has_store, "streamed", passes, passes},
      {"optimizer state", sizes.optimizer_bytes, dist::saves_memory(plan.optimizer_home, resources.device),
       resources.has_store, "streamed", 1, 1},
      {"activations", sizes.pass.saved_bytes, plan.checkpoint || offloads_activations, true,
       offloads_activations ? "streamed" : "recomputed", activation_transfers, activation_transfers},
      {"frozen weights", sizes.frozen_bytes, offloads_weights, true, "streamed", 2 * passes, 0},
  }};
  // What cannot be evicted is typically a third of the bound.
  int64_t capacity = resources.budget_bytes ? *resources.budget_bytes -
                                                  std::min(sizes.working_bytes / 3, *resources.budget_bytes / 2)
                                            : std::numeric_limits<int64_t>::max();
  int64_t read_bytes = 0, written_bytes = 0;
  std::string text;
  for (const Category& category : categories) {
    if (category.bytes == 0) continue;
    int64_t resident =
        category.is_evictable ? std::clamp<int64_t>(capacity, 0, category.bytes) : category.bytes;
    if (category.is_excluded) resident = 0;
    capacity -= resident;
    const int64_t evicted = category.bytes - resident;
    read_bytes += evicted * category.reads;
    written_bytes += evicted * category.writes;
    std::string state(evicted == 0 ? "resident" : category.eviction);
    if (evicted > 0 && resident > 0)
      state += fmt::format(", except for {} that is resident", format_bytes(resident));
    text += fmt::format("  {:<16}{:>11}  {}\n", category.name, format_bytes(category.bytes), state);
  }
  return text + fmt::format("  Each step reads {} and writes {}.\n", format_bytes(read_bytes),
                            format_bytes(written_bytes));
}

}  // namespace cairn::apps
