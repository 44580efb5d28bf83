#include "cairn/tensor/memory/detail/access_forecast.h"

#include <algorithm>
#include <utility>

namespace cairn {
namespace {

/// The trace has this many accesses for each key, which covers a step of many micro-batches, within fixed
/// bounds.
constexpr int64_t kAccessesPerKey = 32, kMinTraceLength = 1024, kMaxTraceLength = int64_t{1} << 17;
/// How many accesses of the trace the present may skip, and how many earlier matches are compared.
constexpr int64_t kMaxSkipped = 64, kMaxMatchesCompared = 16;

}  // namespace

void AccessForecast::record(uint64_t key, int context) {
  Access access{key, context};
  if (!trace_.empty() && trace_.back().is_like(access)) return;
  access.previous = std::exchange(last_positions_.try_emplace(key, kNone).first->second, get_end());
  cursor_ = find_match(access);
  trace_.push_back(access);
  if (std::ssize(trace_) >
      std::clamp(kAccessesPerKey * std::ssize(last_positions_), kMinTraceLength, kMaxTraceLength))
    drop_oldest();
}

std::optional<int64_t> AccessForecast::find_match(const Access& access) const {
  if (cursor_) {
    for (int64_t position = *cursor_ + 1; position < std::min(get_end(), *cursor_ + kMaxSkipped); ++position) {
      if (at(position).is_like(access)) return position;
    }
  }
  // The latest match, preferring one that also had the same predecessor.
  std::optional<int64_t> latest;
  int64_t position = access.previous;
  for (int count = 0; position >= first_position_ && count < kMaxMatchesCompared;
       ++count, position = at(position).previous) {
    if (!at(position).is_like(access)) continue;
    if (position > first_position_ && at(position - 1).is_like(trace_.back())) return position;
    if (!latest) latest = position;
  }
  return latest;
}

void AccessForecast::drop_oldest() {
  if (const uint64_t key = trace_.front().key; last_positions_.at(key) == first_position_)
    last_positions_.erase(key);
  if (cursor_ == first_position_) cursor_.reset();
  trace_.pop_front();
  ++first_position_;
}

std::optional<uint64_t> AccessForecast::predict(int64_t offset) const {
  if (!cursor_ || *cursor_ + offset >= get_end()) return {};
  return at(*cursor_ + offset).key;
}

uint64_t AccessForecast::get_distance(uint64_t key, uint64_t current_key) const {
  if (const auto last = last_positions_.find(key);
      cursor_ && last != last_positions_.end() && last->second > *cursor_) {
    int64_t next = last->second;
    while (at(next).previous > *cursor_) next = at(next).previous;
    return next - *cursor_;
  }
  return kMaxTraceLength + (std::max(key, current_key) - std::min(key, current_key));
}

}  // namespace cairn
