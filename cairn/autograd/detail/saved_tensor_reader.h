#pragma once

#include "cairn/autograd/detail/backward_step.h"

namespace cairn {

/// Unpacks saved tensors for the rules of one pass, by the protocol of `Source`. It announces all uses in a
/// checkpoint region together, so that each replayed tensor is computed once and freed after its last use.
class SavedTensorReader {
 public:
  SavedTensorReader(std::string_view caller, std::span<BackwardStep> steps, bool retains_graph)
      : caller_(caller), steps_(steps), retains_graph_(retains_graph) {}
  SavedTensorReader(const SavedTensorReader&) = delete;
  SavedTensorReader& operator=(const SavedTensorReader&) = delete;
  ~SavedTensorReader();

  void begin_rule(size_t step_index);
  /// Valid until `end_rule`. With `is_recorded`, the tensor has its original edge.
  Tensor& unpack(const BackwardStep& step, Saver::Choice choice, bool is_recorded);
  /// Frees what the node saved, and its annotations, unless the graph is retained.
  void end_rule(const BackwardStep& step);

 private:
  void announce_region(size_t first_index);
  void release_slot(const BackwardStep& step, size_t slot_index);

  std::string_view caller_;
  std::span<BackwardStep> steps_;
  bool retains_graph_;
  size_t announced_step_count_ = 0;
  std::vector<std::shared_ptr<Source>> expected_;  // Null once released.
  Tensors unpacked_;                               // For the running rule, by slot.
};

}  // namespace cairn
