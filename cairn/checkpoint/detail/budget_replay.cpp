// How the planner restores an evicted value.
//
// Which calls a replay runs depends on the budget, but whether the budget is feasible must not. So once
// anything has been dropped, each fetch requires the memory of the worst replay that it could need,
// `Call::replay_bytes`, and an exhaustive replay is certain to finish within that.
#include <algorithm>
#include <bit>

#include "cairn/autograd/detail/tiled.h"
#include "cairn/checkpoint/detail/budget_planner.h"

namespace cairn::budget {
namespace {

/// After this many replays have lost an input to eviction, the next is exhaustive.
constexpr int kMaxInterruptedReplays = 4;

}  // namespace

int64_t ReplayBound::add_call(const Call& call, int64_t output_bytes, int64_t temporary_bytes) {
  int64_t input_bytes = 0, working_bytes = output_bytes + temporary_bytes;
  for (const PackedSaved& input : call.inputs) {
    Value* value = Value::from_saved(input);
    if (const EvictableArray* weight = find_evictable(*input.source);
        weight && (has_store_ || weight->get_reader()))
      input_bytes += weight->shape().product() * size_of(weight->type().dtype);
    if (value == nullptr || value->last_call == call.sequence) continue;
    const uint64_t last_call = std::exchange(value->last_call, call.sequence);
    if (value->call && value->call->pass == call.pass) {
      for (Peak& peak : peaks_) peak.bytes += peak.sequence > last_call ? value->bytes : 0;
    } else if (value->call) {
      working_bytes = std::max(working_bytes, value->call->replay_bytes);
    } else if (!value->planner->can_offload(*value)) {
      continue;  // It is pinned under every budget.
    }
    input_bytes += value->bytes;
  }
  peaks_.push_back({call.sequence, input_bytes + working_bytes});
  for (size_t i = peaks_.size() - 1; i > 0; --i) {
    if (peaks_[i - 1].bytes > peaks_[i].bytes && i < kMaxPeaks) continue;
    peaks_[i].bytes = std::max(peaks_[i].bytes, peaks_[i - 1].bytes);
    peaks_.erase(peaks_.begin() + static_cast<std::ptrdiff_t>(i) - 1);
  }

  // With no resident results to start from, the replays of n calls would take n / 2 passes. One more
  // result of the mean size for each doubling of n keeps that to a few.
  constexpr int64_t kCallsWithoutCheckpoints = 128;
  if (!has_store_ || output_bytes < Allocator::kLargeBlock) droppable_bytes_ += output_bytes;
  const auto doublings = std::bit_width(static_cast<uint64_t>(++call_count_ / kCallsWithoutCheckpoints));
  return peaks_[0].bytes + static_cast<int64_t>(doublings) * (droppable_bytes_ / call_count_);
}

/// The calls that recompute a dropped value, in their original order. Every result stays as a candidate for
/// eviction, so a replay obeys the budget like the forward pass.
///
/// An exhaustive replay relies on no evictable value. It visits their calls too, pins each result until its
/// last use, and restores the values of earlier passes when it reaches them.
class Planner::Replay {
 public:
  Replay(Planner& planner, Value& target, bool is_exhaustive)
      : planner_(planner), calls_{target.call}, pass_(target.call->pass), is_exhaustive_(is_exhaustive) {
    const uint64_t search = target.call->last_search = ++planner.search_count_;
    for (size_t i = 0; i < calls_.size();) {
      for (const PackedSaved& input : calls_[i++]->inputs) {
        Value* value = get_planned_value(input);
        if (value == nullptr || value->copy || (is_exhaustive ? value->is_pinned() : value->try_retain()))
          continue;
        if (std::exchange(value->call->last_search, search) != search) calls_.push_back(value->call);
      }
    }
    planner.stats_.planning_steps += std::ssize(calls_);
    std::sort(calls_.begin(), calls_.end(),
              [](const auto& a, const auto& b) { return a->sequence < b->sequence; });
    for (const std::shared_ptr<Call>& call : calls_) {
      for (const PackedSaved& input : call->inputs) {
        input.source->expect();
        if (Value* value = get_planned_value(input)) ++value->planned_uses;
      }
    }
  }
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() {
    while (next_ < calls_.size()) advance();
  }

  /// Stops early if an input has been dropped meanwhile.
  void run() {
    for (; next_ < calls_.size(); advance()) {
      Call& call = *calls_[next_];
      const auto is_dropped = [](const std::weak_ptr<Value>& weak) {
        const std::shared_ptr<Value> value = weak.lock();
        return value && !value->try_retain() && !value->copy;
      };
      if (std::ranges::any_of(call.outputs, is_dropped) && !run_call(call)) return;
      for (const std::weak_ptr<Value>& weak : call.outputs) {
        const std::shared_ptr<Value> value = is_exhaustive_ ? weak.lock() : nullptr;
        if (value && value->planned_uses > 0) pins_[value.get()] = value->resident;
      }
    }
  }

 private:
  Value* get_planned_value(const PackedSaved& input) const {
    Value* value = Value::from_saved(input);
    return !is_exhaustive_ || (value != nullptr && value->call && value->call->pass == pass_) ? value : nullptr;
  }

  bool run_call(Call& call) {
    Arrays arguments(call.inputs.size());
    // Resident inputs are pinned first, so that fetching the others cannot evict them.
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Value* value = Value::from_saved(call.inputs[i]);
      if (value != nullptr && value->is_dropped() && get_planned_value(call.inputs[i]) != nullptr) return false;
      if (value != nullptr && value->resident) arguments[i] = {value->resident, call.inputs[i].get_layout()};
    }
    arguments = call.fetch_arguments(std::move(arguments));
    const Arrays results = call.run(arguments, call.outputs.size());
    call.needs_replay = false;
    for (size_t i = 0; i < results.size(); ++i) {
      const std::shared_ptr<Value> value = call.outputs[i].lock();
      if (!value || !value->is_dropped()) continue;
      planner_.restore(*value, call.accept_result(results[i], value->id, value->bytes, value->dtype));
    }
    ++planner_.stats_.replayed_ops;
    return true;
  }

  void advance() {
    for (const PackedSaved& input : calls_[next_++]->inputs) {
      input.source->release();
      if (Value* value = get_planned_value(input); value != nullptr && --value->planned_uses == 0)
        pins_.erase(value);
    }
  }

  Planner& planner_;
  std::vector<std::shared_ptr<Call>> calls_;
  uint64_t pass_;
  bool is_exhaustive_;
  size_t next_ = 0;
  std::unordered_map<const Value*, std::shared_ptr<Storage>> pins_;
};

void Planner::restore(Value& value, std::shared_ptr<Storage> storage) {
  value.resident = std::move(storage);
  value.component.reset();
  ++value.restore_count;
  track_resident(value);
}

std::shared_ptr<Storage> Planner::materialize(Value& value) {
  const Override<bool> restoring(is_restoring_, true);
  uncount(value);
  if (!value.try_retain() && value.copy) restore(value, value.copy->fetch());
  const Override<Phase> replaying(modes().phase, Phase::replay);
  for (int count = 0; !value.resident; ++count) Replay(*this, value, count >= kMaxInterruptedReplays).run();
  return value.resident;
}

void Planner::cut(const std::shared_ptr<Value>& value) {
  uncount(*value);
  if (value->try_retain() || value->copy) return value->call.reset();
  cut_values_.push_back(value);
}

void Planner::restore_cut_values() {
  while (!cut_values_.empty()) {
    const std::shared_ptr<Value> value = cut_values_.back().lock();
    cut_values_.pop_back();
    if (!value || !value->call || (value->call->annotation && value->call->annotation->has_ended())) continue;
    materialize(*value);
    value->call.reset();
  }
}

void Planner::uncount(Value& value) {
  if (std::exchange(value.is_counted, false)) counted_bytes_ -= value.bytes;
}

void Planner::require_replay_memory(int64_t bytes) {
  // Counting what is evictable usually shows that the bytes could be had, without evicting it.
  int64_t missing_bytes = bytes - allocator_.available_bytes();
  if (missing_bytes <= counted_bytes_) return;
  missing_bytes -= residency_.count_unpinned_bytes(missing_bytes - counted_bytes_);
  if (missing_bytes <= counted_bytes_) return;
  // Counting twice what is required amortizes the scan.
  for (size_t i = residents_.size(); i > 0 && counted_bytes_ < missing_bytes + bytes; --i) {
    const std::shared_ptr<Value> value = residents_[i - 1].lock();
    ++stats_.planning_steps;
    if (!value || !value->resident || !(value->call || can_offload(*value)) || value->is_pinned()) continue;
    if (!std::exchange(value->is_counted, true)) counted_bytes_ += value->bytes;
  }
  if (missing_bytes > counted_bytes_) allocator_.ensure_available(bytes, "activations to replay");
}

std::shared_ptr<Storage> Planner::fetch(Value& value) {
  if (is_restoring_) return materialize(value);
  // Backward only moves to earlier positions, and has reached the last use of this value if not an earlier one.
  position_ = std::clamp(position_, value.position, value.last_use);
  if (is_attached_ && stats_.dropped_bytes > 0 && value.call && !value.is_pinned())
    require_replay_memory(value.call->replay_bytes);
  std::shared_ptr<Storage> storage = materialize(value);
  if (store_) {
    store_->collect();
    prefetch();
  }
  return storage;
}

}  // namespace cairn::budget
