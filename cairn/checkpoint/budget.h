#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "cairn/autograd/modes.h"
#include "cairn/tensor/offload_store.h"

namespace cairn {

struct BudgetOptions {
  Device device{};
  /// Takes the weights, gradients and optimizer state that do not fit and are not in a file, and the saved
  /// tensors that are cheaper to transfer than to recompute.
  std::shared_ptr<OffloadStore> offload{};
  /// Writes a saved tensor only if one more forward pass could not recompute it, since writes wear an SSD.
  bool prefer_replay = false;
};

/// What a budget has done so far.
struct BudgetStats {
  int64_t dropped_bytes = 0;    ///< Of tensors that backward needed, and so had to be replayed.
  int64_t offloaded_bytes = 0;  ///< Freed because a copy was in the store.
  int64_t replayed_ops = 0;
  int64_t planning_steps = 0;  ///< Records visited while choosing evictions: the budget's own work.
  /// Transfers of weights, gradients and optimizer state.
  CategoryBytes read_bytes{}, written_bytes{};
};

/// Keeps all tensor memory of a device, the allocator's cache included, within a number of bytes.
///
///   const MemoryBudget budget("2GiB");  // Then train as usual.
///
/// As memory fills, the budget evicts the weights, saved tensors, gradients and optimizer state that are
/// cheapest to restore. Results are bit for bit those of a run without it. It needs nothing from the model and
/// no warm-up, and the graph may change from step to step. If the limit cannot be met, an op throws
/// `OutOfMemory`, which gives a lower bound. If a budget suffices, so does every larger one. On the CPU, graph
/// records beyond 16 MiB count too.
///
/// It manages the graphs of the thread that made it. Other threads' tensors count, and are left alone.
class MemoryBudget : public Scope {
 public:
  [[nodiscard]] explicit MemoryBudget(int64_t bytes, const BudgetOptions& options = {});
  /// Takes a size as `parse_bytes` reads it: "400MiB", "2GB", "1.5 GiB".
  [[nodiscard]] explicit MemoryBudget(std::string_view size, const BudgetOptions& options = {})
      : MemoryBudget(parse_bytes(size), options) {}
  /// Lifts the limit. Graphs that were built under it can still be differentiated.
  ~MemoryBudget() override;

  BudgetStats stats() const;

  /// Runs `step` once, raising the limit wherever it would throw `OutOfMemory`, and then restores the limit.
  /// Returns the limit if the step fitted. Otherwise returns a budget under which it does, at most 1.2 times
  /// the minimum. Throws if it needs more than `max_bytes`.
  int64_t measure_required_bytes(const std::function<void()>& step, int64_t max_bytes = INT64_MAX) const;

 private:
  class Recording;
  std::unique_ptr<Recording> recording_;
};

/// All transfers of weights, gradients and optimizer state on `device` since the process started, under budgets
/// and fixed placements. Prefetches count even if they were evicted before their use.
ResidencyTraffic get_residency_traffic(Device device = {});

}  // namespace cairn
