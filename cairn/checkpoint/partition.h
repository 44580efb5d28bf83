// Activation partitioning: ranks that have the same activations, as those of a tensor-parallel group do, each
// keep one slice of every checkpoint region's inputs, and gather them again in backward.
//
//   const Partition partition(dist::peers_of(group));
//   model.loss(tokens, targets).backward();
#pragma once

#include "cairn/autograd/parameter_shard.h"
#include "cairn/autograd/saved.h"

namespace cairn {

/// What partitioning needs of its ranks. `dist::peers_of` makes one from a process group.
class PartitionGroup : public Communicator {
 public:
  /// A collective that fills the flat `unsharded`, of which each rank provides its `get_shard`.
  virtual void all_gather(const Array& shard, const Array& unsharded, std::string_view label) const = 0;
};

/// Of N elements that enter a region while it is alive, each of W ranks keeps ceil(N / W). Results and
/// gradients are bit for bit the same as without it, and no tensor changes. Every rank must run the same
/// regions and the same backward passes. If their values differ, backward throws before it uses any.
///
/// The slices go to the policy that would have saved the array, so `Offload` takes them inside this scope or
/// around it. It does not partition parameters, views of a larger tensor, or results that a selective region
/// keeps, which may differ between ranks.
class Partition final : public Scope {
 public:
  [[nodiscard]] explicit Partition(std::shared_ptr<const PartitionGroup> group);

  /// For regions: has `save` store this rank's slice. Null if no scope is open or the array is not partitioned.
  static std::shared_ptr<Source> pack(const Array& array,
                                      const std::function<std::shared_ptr<Source>(const Array&)>& save);

 private:
  Override<std::shared_ptr<const PartitionGroup>> group_;
};

}  // namespace cairn
