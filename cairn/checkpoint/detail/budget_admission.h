#pragma once

#include <unordered_map>

#include "cairn/checkpoint/detail/budget_graph.h"

namespace cairn::budget {

/// Decides which ops become calls. A call keeps its boundaries alive, which must not take memory that a run
/// with no budget would not. But the result of a rejected op is a boundary that cannot be dropped, so one mask
/// or residual stream could keep a whole model in memory. A boundary that is rejected repeatedly is
/// therefore admitted. Each such exception doubles the threshold for the next, so there are few.
class AdmissionFilter {
 public:
  /// `get_result_ids` returns the ids of the op's new storages.
  bool admit(const std::vector<PackedSaved>& inputs, int64_t result_bytes, const auto& get_result_ids) {
    int64_t pinned_bytes = 0, exempt_bytes = 0, max_count = 0;
    for (const PackedSaved& input : inputs) {
      if (const Value* value = get_newly_pinned(input)) {
        pinned_bytes += value->bytes;
        const auto found = rejection_counts_.find(value->id);
        const int64_t count = found == rejection_counts_.end() ? 0 : found->second;
        if (count >= rejection_threshold_) exempt_bytes += value->bytes;
        max_count = std::max(max_count, count);
      }
    }
    if (pinned_bytes <= result_bytes / 8) return true;
    if (pinned_bytes - exempt_bytes <= result_bytes / 8) {
      rejection_threshold_ *= 2;
      return true;
    }
    if (rejection_counts_.size() > kMaxTrackedStorages) rejection_counts_.clear();
    for (const PackedSaved& input : inputs) {
      if (const Value* value = get_newly_pinned(input)) ++rejection_counts_[value->id];
    }
    for (const uint64_t id : get_result_ids())
      rejection_counts_[id] = max_count;  // A residual stream inherits the count.
    return false;
  }

 private:
  static constexpr size_t kMaxTrackedStorages = 4096;

  static const Value* get_newly_pinned(const PackedSaved& input) {
    const Value* value = Value::from_saved(input);
    return value != nullptr && !value->call && !value->saved && value->consumers.empty() ? value : nullptr;
  }

  std::unordered_map<uint64_t, int64_t> rejection_counts_;  // By storage id.
  int64_t rejection_threshold_ = 2;
};

}  // namespace cairn::budget
