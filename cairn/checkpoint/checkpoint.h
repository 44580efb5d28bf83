// Activation checkpointing: trading the memory of saved tensors for the time to compute them again.
#pragma once

#include <memory>
#include <utility>

#include "cairn/autograd/modes.h"
#include "cairn/checkpoint/policy.h"

namespace cairn {

/// An open checkpoint region, which lasts until it is destroyed. See `checkpoint`.
class Checkpoint : public Scope {
 public:
  /// While the returned scope lasts, ops save their tensors as they would without this region, and it never
  /// replays them.
  [[nodiscard]] virtual std::unique_ptr<Scope> pause() = 0;
};

/// Null if gradients are off, since nothing will be saved.
[[nodiscard]] std::unique_ptr<Checkpoint> open_checkpoint(const CheckpointOptions& options = {});

/// What a region has recorded so far.
struct RegionRecord;
/// Continues the region of `record` or, if that is null, starts one and stores it there. So one region can
/// span several calls. Drop the record after the last, since it retains all that they read.
[[nodiscard]] std::unique_ptr<Checkpoint> continue_checkpoint(std::shared_ptr<RegionRecord>& record,
                                                              const CheckpointOptions& options = {});

/// Calls `function(args...)` and returns its result, keeping for backward only the tensors that it takes from
/// outside. Backward recomputes the others, by replaying the recorded ops.
///
/// The function itself runs exactly once, so it may have side effects, capture by reference, and take and
/// return anything. Results and gradients are bit for bit those of a direct call. Regions nest.
template <class Function, class... Args>
requires(!std::same_as<std::remove_cvref_t<Function>, CheckpointOptions>) decltype(auto)
    checkpoint(Function&& function, Args&&... args) {
  const std::unique_ptr<Checkpoint> region = open_checkpoint();
  return std::forward<Function>(function)(std::forward<Args>(args)...);
}

/// The same, but the results that `options` keep or offload are treated like tensors from outside.
template <class Function, class... Args>
decltype(auto) checkpoint(const CheckpointOptions& options, Function&& function, Args&&... args) {
  const std::unique_ptr<Checkpoint> region = open_checkpoint(options);
  return std::forward<Function>(function)(std::forward<Args>(args)...);
}

}  // namespace cairn
