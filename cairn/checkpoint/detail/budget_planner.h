// The eviction policy of a budget, and the restoration of evicted values.
//
// Like Dynamic Tensor Rematerialization (Kirisame et al., 2021), it decides online. Candidates fall in tiers:
//
// 1. Values whose eviction creates no `EvictedComponent` longer than half of the memory for activations. One
//    replay restores such a component, so this tier costs about one forward pass at most. The lowest cost per
//    byte is evicted first: that of the calls that it adds to the replay, or that of the transfer if it can be
//    offloaded.
// 2. The values between those components, and any that are restored repeatedly. The one that creates the
//    shortest component relative to its distance from the current position is evicted first. Components then
//    grow with distance, and a long chain needs only a few passes.
// 3. Inputs of the running replay, and prefetched values.
//
// Remapping scattered free pages is slow on a GPU. There, adjacent values of tier 1 are evicted, so that they
// leave one hole of the requested size.
#pragma once

#include <chrono>
#include <map>

#include "cairn/checkpoint/budget.h"
#include "cairn/checkpoint/detail/budget_graph.h"
#include "cairn/tensor/memory/detail/residency.h"

namespace cairn::budget {

class Planner final : public Reclaimer {
 public:
  explicit Planner(const BudgetOptions& options);

  Device device() const { return device_; }
  BudgetStats stats() const;
  /// Weights, gradients and optimizer state are evicted between these two calls.
  void attach_residency();
  void detach_residency();

  // Events of the forward pass

  /// Adds a value that has just been computed, or is used for the first time. Its call, if any, is complete.
  void add_value(const std::shared_ptr<Value>& value);
  void add_call(Call& call, int64_t output_bytes, int64_t temporary_bytes);
  void mark_saved(Value& value);
  void end_forward();
  /// Turns a value whose graph is gone into a boundary. One that has been dropped waits for
  /// `restore_cut_values`.
  void cut(const std::shared_ptr<Value>& value);
  void restore_cut_values();
  /// The value is about to be pinned, evicted or destroyed.
  void uncount(Value& value);
  bool can_offload(const Value& value) const { return store_ && value.bytes >= Allocator::kLargeAlignment; }

  std::shared_ptr<Storage> fetch(Value& value);
  void restore(Value& value, std::shared_ptr<Storage> storage);
  bool reclaim(bool urgent) override;
  bool evict_adjacent(int64_t bytes) override;

 private:
  struct Rank {
    int tier;
    double cost;
    bool offload = false;  ///< It is to be copied out, not dropped.
    bool operator<(const Rank& other) const {
      return tier != other.tier ? tier < other.tier : cost < other.cost;
    }
  };
  struct Candidate {
    Rank rank;
    std::weak_ptr<Value> value;
    /// Reversed, for a min-heap.
    bool operator<(const Candidate& other) const { return other.rank < rank; }
  };
  class Replay;

  /// The bytes that the limit leaves for activations, and the bytes of live activations.
  std::pair<int64_t, int64_t> get_activation_memory() const;
  void track_resident(Value& value);

  std::optional<Rank> compute_rank(Value& value);
  void rank_all();
  /// Evicts what takes no write and no more than one pass of replay, or else what must be written.
  bool evict_cheapest();
  bool evict_one(int max_tier);
  void evict(Value& value, bool offload);
  /// The cost of the calls that recomputing the outputs of `call` requires, except those with `needs_replay`.
  double compute_added_cost(Call& call, bool marks_for_replay);
  void for_each_adjacent_component(const Value& value, const auto& visit);
  void merge_components(Value& value);

  std::shared_ptr<Storage> materialize(Value& value);
  /// Throws unless evictions could make `bytes` available.
  void require_replay_memory(int64_t bytes);
  bool is_worth_offloading(const Value& value) const;
  void write_behind();
  void prefetch();

  Device device_;
  Allocator& allocator_;
  ResidencyManager& residency_;
  std::shared_ptr<OffloadStore> store_;
  bool prefer_replay_, is_attached_ = false;
  BudgetStats stats_;

  Position end_position_ = 0;  // Of all that has been recorded.
  int64_t weight_bytes_read_ = 0;
  Position position_ = 0;  // Of the running forward or backward pass.
  uint64_t call_count_ = 0, search_count_ = 0, pass_count_ = 1;
  ReplayBound replay_bound_{store_ != nullptr};
  bool is_restoring_ = false;
  std::atomic<int64_t> counted_bytes_ = 0;  // Of values that are known to be evictable.
  bool retains_results_ = false;            // Unsaved ones too, until the end of this pass.
  int64_t max_component_bytes_ = 0;

  std::vector<std::weak_ptr<Value>> residents_;  // May include values that have been evicted or destroyed.
  size_t pruned_resident_count_ = 0;
  std::vector<std::weak_ptr<Value>> cut_values_;
  std::vector<Candidate> heap_;
  size_t change_count_ = 0;  // Since the heap was built.
  int last_tier_ = 1;        // Of the last eviction. A higher tier requires a recently built heap.

  // Offloading
  std::deque<std::weak_ptr<Value>> write_candidates_;
  std::multimap<Position, std::weak_ptr<Value>> offloaded_;
  int64_t write_allowance_ = 0;  // Bytes that are expected not to fit, and have yet to be written.
  int64_t overflow_bytes_ = 0;   // Bytes that did not fit in this step.
  double forward_cost_ = 0;
  std::chrono::steady_clock::time_point forward_start_;
  double cost_per_second_ = 2e11;  // An estimate, until a forward pass has been timed.
};

}  // namespace cairn::budget
