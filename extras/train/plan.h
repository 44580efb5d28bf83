// One value that says how a model is spread over ranks and where its tensors are stored, and the call that
// applies it.
//
//   const dist::Mesh mesh = dist::make_mesh(dist::world(), plan.tensor_parallel);
//   dist::apply<nn::LlamaBlock>(model, plan, mesh);
#pragma once

#include "cairn/checkpoint/modules.h"
#include "cairn/dist/tensor_parallel.h"

namespace cairn::dist {

/// Where a tensor is stored between uses: on its device if this is empty, or else in such a store.
using Placement = std::optional<OffloadOptions>;

/// Whether tensors of `device` leave its memory. Host memory is the CPU's own.
inline bool saves_memory(const Placement& placement, Device device) {
  return placement && (!placement->directory.empty() || device != Device{});
}
/// Null for the device.
inline std::shared_ptr<OffloadStore> open_store(const Placement& placement) {
  return placement ? OffloadStore::open(*placement) : nullptr;
}

struct Plan {
  int stage = 0;            ///< Of `fully_shard`, among the data-parallel ranks.
  int tensor_parallel = 1;  ///< The ranks that share each block, and one batch.
  Placement parameter_home{};
  Placement optimizer_home{};  ///< For `Optimizer::offload`.

  /// Makes the blocks regions. The fields below apply to their boundaries.
  std::optional<CheckpointOptions> checkpoint{};
  int64_t segments = 0;     ///< How many regions; 0 means one for each block.
  bool partition = false;   ///< Each tensor-parallel rank keeps one slice.
  bool contiguous = false;  ///< They are kept in one `BoundaryArena`.
  Placement boundary_home{};
};

/// Where a plan is to run.
struct Cluster {
  int ranks = 1;
  Device device{};
};

/// What a plan does there, in lines of a name and a value. What has no effect is left out.
nn::Named<std::string> describe(const Plan& plan, const Cluster& cluster);

/// A collective that splits, shards, offloads and checkpoints the `blocks` of a model, which is on its device.
/// It is an error if they match no module.
void apply(nn::Module& model, const ModuleSelection& blocks, const Plan& plan, const Mesh& mesh);
template <std::derived_from<nn::Module> Block>
void apply(nn::Module& model, const Plan& plan, const Mesh& mesh) {
  apply(model, ModuleSelection{}.among<Block>(), plan, mesh);
}

/// Replaces the part of that which is about regions and boundaries.
void apply_checkpoints(nn::Module& model, const ModuleSelection& blocks, const Plan& plan, const Mesh& mesh);

}  // namespace cairn::dist
