// The planner's bookkeeping and evictions. Replay is in budget_replay.cpp.
#include "cairn/checkpoint/detail/budget_planner.h"

#include <algorithm>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn::budget {
namespace {

constexpr int kMaxCostedCalls = 32;
/// Each restoration of a value quadruples its cost. After this many, it is ranked by distance alone.
constexpr int kMaxCheapRestores = 2;
/// The slowdown of the computation by an asynchronous transfer, in FLOPs per byte. Cheaper values are
/// replayed.
constexpr double kTransferOverhead = 100;

bool has_consumer_to_replay(const Value& value) {
  return std::any_of(value.consumers.begin(), value.consumers.end(), [](const std::weak_ptr<Value>& weak) {
    const std::shared_ptr<Value> consumer = weak.lock();
    return consumer && consumer->call && consumer->call->needs_replay;
  });
}

bool is_needed(const Value& value) { return value.saved || has_consumer_to_replay(value); }

}  // namespace

Planner::Planner(const BudgetOptions& options)
    : device_(options.device),
      allocator_(backend(device_).allocator()),
      residency_(ResidencyManager::get(device_)),
      store_(options.offload && options.offload->saves_memory(device_) ? options.offload : nullptr),
      prefer_replay_(options.prefer_replay) {}

void Planner::attach_residency() {
  static_assert(static_cast<int>(Phase::backward) == ResidencyManager::kBackwardPhase);
  is_attached_ = residency_.attach(
      {store_, [] { return static_cast<int>(modes().phase); }, [this] { return evict_cheapest(); }});
}

void Planner::detach_residency() {
  if (std::exchange(is_attached_, false)) residency_.detach();
}

BudgetStats Planner::stats() const {
  BudgetStats stats = stats_;
  const ResidencyTraffic traffic = residency_.get_traffic();
  stats.read_bytes = traffic.read_bytes;
  stats.written_bytes = traffic.written_bytes;
  return stats;
}

std::pair<int64_t, int64_t> Planner::get_activation_memory() const {
  const MemoryStats memory = allocator_.stats();
  const int64_t live = memory[MemoryCategory::activations].live;
  // Clean arrays give way to activations, but for those that are being read. Dirty ones do only for a minimum.
  const auto [clean_bytes, dirty_bytes] = residency_.get_evictable_bytes();
  const int64_t limit = allocator_.limit();
  const int64_t available = limit - (memory.total.live - live) + std::max<int64_t>(clean_bytes - limit / 4, 0);
  return {std::max(available, std::min(available + dirty_bytes, limit / 2)), live};
}

void Planner::track_resident(Value& value) {
  ++change_count_;
  if (std::exchange(value.is_tracked, true)) return;
  if (residents_.size() > 2 * pruned_resident_count_ + 64) {
    std::erase_if(residents_, std::mem_fn(&std::weak_ptr<Value>::expired));
    pruned_resident_count_ = residents_.size();
  }
  residents_.push_back(value.weak_from_this());
}

void Planner::add_value(const std::shared_ptr<Value>& value) {
  value->position = value->last_use = position_ = end_position_;
  // Results that nothing saves are retained as starting points for replay, but not while memory is
  // ample: everything saved until then can be replayed as one component.
  if (!retains_results_) {
    const auto [available, live] = get_activation_memory();
    retains_results_ = live > available / 4;
  }
  if (!value->call || retains_results_) value->try_retain();
  if (value->call) value->last_call = call_count_ + 1;
  track_resident(*value);
}

void Planner::add_call(Call& call, int64_t output_bytes, int64_t temporary_bytes) {
  call.sequence = ++call_count_;
  call.pass = pass_count_;
  call.replay_bytes = replay_bound_.add_call(call, output_bytes, temporary_bytes);
  // Weights that had to be read lengthen a component, so that they are still resident when backward follows its
  // replay. They count half, since they need not leave space for another component.
  const int64_t read_bytes = residency_.get_traffic().read_bytes[MemoryCategory::parameters];
  if (forward_cost_ > 0) end_position_ += (read_bytes - weight_bytes_read_) / 2;
  weight_bytes_read_ = read_bytes;
  if (forward_cost_ == 0) {  // A step begins.
    forward_start_ = std::chrono::steady_clock::now();
    write_allowance_ = std::exchange(overflow_bytes_, 0);
    std::erase_if(offloaded_, [](const auto& item) { return item.second.expired(); });
  }
  forward_cost_ += call.cost;
  for (const PackedSaved& input : call.inputs) {
    Value* value = Value::from_saved(input);
    if (value == nullptr) continue;
    value->last_use = end_position_;
    value->consumers.insert(value->consumers.end(), call.outputs.begin(), call.outputs.end());
  }
  write_behind();
}

void Planner::mark_saved(Value& value) {
  if (!std::exchange(value.saved, true)) {
    end_position_ += value.bytes;
    if (is_worth_offloading(value)) write_candidates_.push_back(value.weak_from_this());
  }
  value.last_use = position_ = end_position_;
}

void Planner::end_forward() {
  ++pass_count_;
  replay_bound_ = ReplayBound(store_ != nullptr);
  retains_results_ = false;
  if (forward_cost_ == 0) return;
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - forward_start_;
  cost_per_second_ = forward_cost_ / elapsed.count();
  forward_cost_ = 0;
  write_candidates_.clear();
}

void Planner::for_each_adjacent_component(const Value& value, const auto& visit) {
  for (const PackedSaved& input : value.call->inputs) {
    if (const Value* earlier = Value::from_saved(input); earlier != nullptr && earlier->component)
      visit(earlier->component);
  }
  for (const std::weak_ptr<Value>& weak : value.consumers) {
    if (const std::shared_ptr<Value> later = weak.lock(); later && later->component) visit(later->component);
  }
  stats_.planning_steps += std::ssize(value.call->inputs) + std::ssize(value.consumers);
}

void Planner::merge_components(Value& value) {
  value.component = std::make_shared<EvictedComponent>(value.position, value.position + value.bytes);
  for_each_adjacent_component(value, [&](std::shared_ptr<EvictedComponent> other) {
    while (other->parent) other = other->parent;
    if (other == value.component) return;
    if (other->rank > value.component->rank) std::swap(other, value.component);
    EvictedComponent& merged = *value.component;
    merged.rank += other->rank == merged.rank ? 1 : 0;
    merged.first = std::min(merged.first, other->first);
    merged.last = std::max(merged.last, other->last);
    other->parent = value.component;
  });
}

double Planner::compute_added_cost(Call& call, bool marks_for_replay) {
  double cost = 0;
  std::vector<Call*> work{&call};
  call.last_search = ++search_count_;
  for (int count = 0; !work.empty(); ++count) {
    if (!marks_for_replay && count == kMaxCostedCalls) return 2 * cost;  // An estimate for a long chain.
    Call& next = *work.back();
    work.pop_back();
    ++stats_.planning_steps;
    if (next.needs_replay) continue;
    next.needs_replay = marks_for_replay;
    cost += next.cost;
    for (const PackedSaved& input : next.inputs) {
      const Value* earlier = Value::from_saved(input);
      if (earlier == nullptr || !earlier->is_dropped() ||
          std::exchange(earlier->call->last_search, search_count_) == search_count_)
        continue;
      work.push_back(earlier->call.get());
    }
  }
  return cost;
}

std::optional<Planner::Rank> Planner::compute_rank(Value& value) {
  ++stats_.planning_steps;
  if (value.copy && value.copy->is_prefetched())
    return Rank{3, -static_cast<double>(std::abs(position_ - value.last_use))};
  if (!value.resident || value.is_pinned() || value.bytes == 0) return std::nullopt;

  const auto bytes = static_cast<double>(value.bytes);
  const Position next_use = value.last_use <= position_ ? value.last_use : value.position;
  const auto distance = static_cast<double>(std::abs(position_ - next_use)) + 1;
  const auto max_span = static_cast<double>(max_component_bytes_);
  const bool needed = is_needed(value);
  const auto make_rank = [&](double span, double replay_cost, bool offload) {
    if (value.planned_uses > 0) return Rank{3, 1 / bytes, offload};
    if (span > max_span || (value.restore_count >= kMaxCheapRestores && needed))
      return Rank{2, std::max(span, bytes) / distance / bytes, offload};
    replay_cost *= 1 << 2 * std::min(value.restore_count, kMaxCheapRestores);
    return Rank{1, replay_cost / bytes * (1 + max_span / (distance + max_span)),
                offload};  // Ties evict the furthest.
  };

  std::optional<Rank> best;
  if (value.copy || (store_ && !prefer_replay_ && value.bytes >= Allocator::kLargeBlock)) {
    const double wait =
        value.copy && value.copy->written() ? 0 : bytes / store_->write_bandwidth() * cost_per_second_;
    best = make_rank(0, wait + bytes * (value.copy ? kTransferOverhead / 2 : kTransferOverhead), true);
  } else if (store_ && value.bytes >= (value.call ? Allocator::kLargeBlock : Allocator::kLargeAlignment)) {
    // A last resort, for a boundary even if the transfer is small and slow.
    best = make_rank(max_span + 1, 0, true);
  }
  if (value.call && !value.copy) {
    Position first = value.position, last = next_use;  // A skip connection joins two distant positions.
    for_each_adjacent_component(value, [&](const std::shared_ptr<EvictedComponent>& component) {
      first = std::min(first, component->find_root().first);
      last = std::max(last, std::min(component->find_root().last, std::max(position_, value.last_use)));
    });
    // A value that nothing needs adds no replay yet. Among those, the cheapest call is evicted first.
    const double replay_cost = needed ? compute_added_cost(*value.call, false) : 1e-6 * value.call->cost;
    const Rank dropped = make_rank(static_cast<double>(last - first), replay_cost, false);
    if (!best || dropped < *best) best = dropped;
  }
  return best;
}

void Planner::rank_all() {
  retains_results_ = true;
  max_component_bytes_ = get_activation_memory().first / 2;
  std::erase_if(residents_, [&](const std::weak_ptr<Value>& weak) {
    const std::shared_ptr<Value> value = weak.lock();
    if (!value) return true;
    if (value->try_retain() || (value->copy && value->copy->is_prefetched())) return false;
    if (value->is_dropped() && !value->component) merge_components(*value);  // It was never retained.
    value->is_tracked = false;
    return true;
  });
  heap_.clear();
  for (const std::weak_ptr<Value>& weak : residents_) {
    if (const std::optional<Rank> found = compute_rank(*weak.lock())) heap_.push_back({*found, weak});
  }
  std::make_heap(heap_.begin(), heap_.end());
  change_count_ = 0;
}

bool Planner::evict_one(int max_tier) {
  // Rebuilding the heap is amortized over the changes since the last rebuild. In between, a rank is recomputed
  // when it reaches the top.
  bool is_rebuilt = change_count_ > residents_.size() / 4;
  if (is_rebuilt) rank_all();
  for (;;) {
    const bool is_recent = is_rebuilt || change_count_ < residents_.size() / 32;
    const int tier_limit = is_recent ? max_tier : std::min(max_tier, last_tier_);
    if (heap_.empty() || heap_.front().rank.tier > tier_limit) {
      if (is_rebuilt) return false;
      rank_all();
      is_rebuilt = true;
      continue;
    }
    std::pop_heap(heap_.begin(), heap_.end());
    const std::shared_ptr<Value> value = heap_.back().value.lock();
    heap_.pop_back();
    const std::optional<Rank> current = value ? compute_rank(*value) : std::nullopt;
    if (!current) continue;
    if (current->tier > tier_limit || (!heap_.empty() && heap_.front().rank < *current)) {
      heap_.push_back({*current, value});
      std::push_heap(heap_.begin(), heap_.end());
      continue;
    }
    last_tier_ = std::min(current->tier, 2);
    evict(*value, current->offload);
    return true;
  }
}

void Planner::evict(Value& value, bool offload) {
  uncount(value);
  ++change_count_;
  if (value.copy && value.copy->is_prefetched()) return value.copy->cancel_prefetch();
  if (offload) {
    if (!value.copy) value.copy = store_->write(value.resident);
    value.copy->wait_written();
    offloaded_.emplace(value.last_use, value.weak_from_this());
    stats_.offloaded_bytes += value.bytes;
    overflow_bytes_ += value.bytes;
  } else {
    if (is_needed(value)) {
      compute_added_cost(*value.call, true);
      stats_.dropped_bytes += value.bytes;
      if (is_worth_offloading(value)) overflow_bytes_ += value.bytes;
    }
    merge_components(value);
  }
  value.resident.reset();
}

bool Planner::evict_cheapest() {
  using Victim = ResidencyManager::Victim;
  return residency_.evict(Victim::clean) || evict_one(1) || residency_.evict(Victim::dirty);
}

bool Planner::reclaim(bool urgent) {
  using Victim = ResidencyManager::Victim;
  if (residency_.evict(Victim::clean)) return true;
  // A search of the first tier alone ranks all values when it fails, so it is made only if there is an
  // alternative.
  if (residency_.can_evict(Victim::dirty) && evict_cheapest()) return true;
  return evict_one(2) ||
         (urgent && (residency_.end_transfer() || residency_.evict(Victim::upcoming) || evict_one(3)));
}

bool Planner::evict_adjacent(int64_t bytes) {
  constexpr int64_t kRanksPerPage = 256;  // In the time that moving a page takes.
  if (std::ssize(residents_) > kRanksPerPage * ceil_div(bytes, Pages::kSize)) return false;
  rank_all();
  const auto address = [](const Candidate& candidate) -> const std::byte* {
    const std::shared_ptr<Value> value = candidate.value.lock();
    return candidate.rank.tier == 1 && value ? value->resident->data() : nullptr;
  };
  Allocator::EvictionCosts costs;
  for (const Candidate& candidate : heap_) {
    if (const std::byte* data = address(candidate))
      costs[data] = candidate.rank.cost * static_cast<double>(candidate.value.lock()->bytes);
  }
  const std::byte* chosen = allocator_.find_block_to_evict(bytes, costs);
  if (chosen == nullptr) return false;
  const Candidate& candidate = *std::ranges::find(heap_, chosen, address);
  evict(*candidate.value.lock(), candidate.rank.offload);
  return true;
}

bool Planner::is_worth_offloading(const Value& value) const {
  return store_ && !prefer_replay_ && value.bytes >= Allocator::kLargeBlock &&
         (!value.call || value.call->cost > kTransferOverhead * static_cast<double>(value.bytes));
}

/// Writes the oldest expensive values during the forward pass, up to the bytes that did not fit in the last
/// step and as the store's bandwidth allows. Evicting them is then free.
void Planner::write_behind() {
  if (!store_) return;
  store_->collect();
  while (write_allowance_ > 0 && !write_candidates_.empty() &&
         store_->bytes_in_flight() <= max_component_bytes_ / 2) {
    const std::shared_ptr<Value> value = write_candidates_.front().lock();
    write_candidates_.pop_front();
    if (!value || !value->resident || value->copy) continue;
    value->copy = store_->write(value->resident);
    write_allowance_ -= value->bytes;
  }
}

/// Starts to read the offloaded values that backward will reach within `max_component_bytes_ / 2`.
void Planner::prefetch() {
  while (!offloaded_.empty()) {
    auto next = offloaded_.upper_bound(position_);
    if (next == offloaded_.begin() || (--next)->first < position_ - max_component_bytes_ / 2) return;
    const std::shared_ptr<Value> value = next->second.lock();
    if (value && !value->resident && is_needed(*value)) {
      while (allocator_.available_bytes() < value->bytes) {
        if (!evict_cheapest()) return;
      }
      value->copy->prefetch();
      track_resident(*value);
    }
    offloaded_.erase(next);
  }
}

}  // namespace cairn::budget
