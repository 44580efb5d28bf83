#include "cairn/extras/train/plan.h"

#include "cairn/checkpoint/arena.h"
#include "cairn/dist/communicator.h"
#include "cairn/dist/fully_shard.h"

namespace cairn::dist {
namespace {

constexpr const char* kArena = "arena";

std::string format_placement(const OffloadOptions& placement) {
  return placement.directory.empty() ? "in host memory" : "on disk, in " + placement.directory.string();
}

void validate(const Plan& plan) {
  check(0 <= plan.stage && plan.stage <= 3, "Plan: the stage must be 0, 1, 2 or 3, not {}", plan.stage);
  check(plan.tensor_parallel > 0, "Plan: tensor_parallel must be positive, not {}", plan.tensor_parallel);
  check(plan.segments >= 0, "Plan: segments must not be negative, but is {}", plan.segments);
  if (plan.checkpoint) plan.checkpoint->validate();
}

}  // namespace

nn::Named<std::string> describe(const Plan& plan, const Cluster& cluster) {
  validate(plan);
  nn::Named<std::string> lines;
  const int data = cluster.ranks / plan.tensor_parallel;
  if (cluster.ranks > 1) {
    lines.emplace_back("ranks", fmt::format("{} = {} data-parallel x {} tensor-parallel", cluster.ranks, data,
                                            plan.tensor_parallel));
  }
  if (data > 1) {
    constexpr std::array kShards{"nothing", "the optimizer's state", "the optimizer's state and gradients",
                                 "the optimizer's state, gradients and weights"};
    lines.emplace_back("sharding", fmt::format("stage {}: {}", plan.stage, kShards.at(plan.stage)));
  }
  for (const auto& [name, placement] :
       {std::pair("weights", plan.parameter_home), std::pair("moments", plan.optimizer_home)}) {
    if (placement && saves_memory(placement, cluster.device))
      lines.emplace_back(name, format_placement(*placement));
  }
  if (!plan.checkpoint) return lines;
  std::string text = plan.segments > 0 ? fmt::format("{} in all, and at most one for each block", plan.segments)
                                       : "one for each block";
  lines.emplace_back("checkpoints", text + (plan.checkpoint->is_selective() ? ", selective" : ""));
  text = plan.partition && plan.tensor_parallel > 1
             ? fmt::format("partitioned over {} ranks", plan.tensor_parallel)
             : "whole";
  if (plan.boundary_home && saves_memory(plan.boundary_home, cluster.device))
    text += ", " + format_placement(*plan.boundary_home);
  lines.emplace_back("boundaries", text + (plan.contiguous ? ", in one arena" : ""));
  return lines;
}

void apply(nn::Module& model, const ModuleSelection& blocks, const Plan& plan, const Mesh& mesh) {
  validate(plan);
  check(mesh.tensor.size() == plan.tensor_parallel,
        "apply: the plan has tensor-parallel groups of {}, and the mesh of {}", plan.tensor_parallel,
        mesh.tensor.size());
  select_modules("apply", model, blocks);  // It throws if there are none, before anything has changed.
  const std::shared_ptr<OffloadStore> store = open_store(plan.parameter_home);
  if (plan.tensor_parallel > 1) tensor_parallel(model, mesh.tensor);
  apply_checkpoints(model, blocks, plan, mesh);
  fully_shard(model, mesh.data, {.stage = plan.stage, .units = blocks, .store = store});
}

void apply_checkpoints(nn::Module& model, const ModuleSelection& blocks, const Plan& plan, const Mesh& mesh) {
  validate(plan);
  clear_checkpoints(model);
  const nn::Named<nn::Module*> modules = model.named_modules();
  for (const auto& entry : modules) entry.second->set_call_scope(kArena, nullptr);
  if (!plan.checkpoint) return;

  ModuleSelection regions = blocks;
  regions.segments = std::min(plan.segments, std::ssize(select_modules("apply", model, blocks)));
  const std::vector<std::string> names = checkpoint_modules(model, regions, *plan.checkpoint);
  if (plan.partition && mesh.tensor.size() > 1) partition_modules(model, blocks, peers_of(mesh.tensor));
  if (plan.boundary_home)
    offload_modules(model, blocks, open_store(plan.boundary_home), {.what = OffloadWhat::boundaries});
  if (!plan.contiguous) return;
  const std::set<std::string> selected_names(names.begin(), names.end());
  const auto arena = std::make_shared<BoundaryArena>();
  for (const auto& [name, module] : modules) {
    // Outermost, so that it gets what the others leave on the device.
    if (selected_names.contains(name))
      module->set_call_scope(
          kArena, [arena] { return arena->open(); }, /*outside=*/true);
  }
}

}  // namespace cairn::dist
