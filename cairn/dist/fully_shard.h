// Data parallelism, sharding (ZeRO 1 to 3, FSDP) and streaming of parameters from the host or a disk.
//
//   dist::fully_shard<nn::Gpt2Block>(model, dist::world());
//   dist::fully_shard<nn::Gpt2Block>(model, {}, {.store = OffloadStore::open({"/scratch"})});  // One process.
//
// The model, its names and shapes, and the training loop stay as they are. Gradients are averaged over the
// group. Mixed precision is `Autocast` as usual: weights of linear and convolution layers are then gathered in
// 16 bits.
#pragma once

#include "cairn/checkpoint/modules.h"
#include "cairn/dist/process_group.h"

namespace cairn::dist {

struct ShardOptions {
  /// What is sharded. 0: nothing. 1: the optimizer's state and the weights that it updates.
  /// 2: gradients too. 3: all weights, except while their unit runs.
  int stage = 3;
  /// The modules that become units. A parameter belongs to the innermost unit that contains all of its owners,
  /// and the model itself is always one.
  ModuleSelection units{};
  /// A module also becomes a unit if it has this many elements that no unit inside it has. If `units` chooses
  /// nothing either, it is 2^20.
  std::optional<int64_t> min_unit_size{};
  /// Stores the shards and their gradients in host memory or on disk. Without it, a `MemoryBudget` may evict
  /// them.
  std::shared_ptr<OffloadStore> store{};
  /// How many units are fetched ahead of the one that runs.
  int64_t prefetch = 1;
  /// Stage 0 reduces gradients in buckets of about this size.
  int64_t bucket_bytes = int64_t{25} << 20;
};

/// A collective. Gives every rank the weights and buffers of rank 0, then shards them. Returns the
/// names of the units below the model.
///
/// The model must be on its device and in its dtype, and have no gradients. Parameters that an earlier call has
/// taken are left alone, so parts of a model can be sharded first, with options of their own.
std::vector<std::string> fully_shard(nn::Module& model, const ProcessGroup& group,
                                     const ShardOptions& options = {});

/// The same, choosing units among the modules that are a `Block`.
template <std::derived_from<nn::Module> Block>
std::vector<std::string> fully_shard(nn::Module& model, const ProcessGroup& group, ShardOptions options = {}) {
  options.units = options.units.among<Block>();
  return fully_shard(model, group, options);
}

/// Backward passes in this scope add to each rank's own, unsharded gradient and send nothing. The sum is
/// reduced by the next pass that does send, or else when a gradient is first read. That is the default of stage
/// 1, where `Accumulate(false)` lets the last pass overlap the reduction with its work.
class Accumulate : public Override<std::optional<bool>> {
 public:
  [[nodiscard]] explicit Accumulate(bool enabled = true);
};

/// A collective. This rank has `count` targets in all its micro-batches of a step. Multiplying their summed
/// losses by the result makes the averaged gradient that of the mean over all ranks' targets.
double loss_weight(const ProcessGroup& group, int64_t count);

/// A collective that gives every rank the buffers of rank 0, such as running statistics before a save.
void broadcast_buffers(nn::Module& model, const ProcessGroup& group);

}  // namespace cairn::dist
