#include <algorithm>
#include <bit>

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/memory/detail/residency.h"

namespace cairn {
namespace {

/// The fraction of the budget that is read ahead, and that is written ahead of its eviction.
constexpr int64_t kWindowDivisor = 16;
/// A handle of more than this fraction of the budget would displace too much to be read ahead.
constexpr int64_t kMaxPrefetchDivisor = 3;
constexpr int kMaxUpcoming = 64;

uint64_t get_role(uint64_t key) { return key % (uint64_t{1} << kKeyArrayShift) >> kKeyRoleShift; }

}  // namespace

ResidencyManager& ResidencyManager::get(Device device) {
  // Never destroyed, since static parameters may outlive any static object of this function.
  static auto& mutex = *new std::mutex;
  static auto& managers = *new std::vector<std::unique_ptr<ResidencyManager>>;
  const std::scoped_lock lock(mutex);
  for (const std::unique_ptr<ResidencyManager>& manager : managers) {
    if (manager->device_ == device) return *manager;
  }
  return *managers.emplace_back(new ResidencyManager(device));
}

bool ResidencyManager::attach(Budget budget) {
  const auto guard = lock();
  if (thread_ != std::thread::id()) return false;
  budget_ = std::move(budget);
  thread_ = std::this_thread::get_id();
  traffic_before_attach_ = get_total_traffic();
  traffic_ = {};
  return true;
}

int64_t ResidencyManager::get_budget_bytes() const {
  return thread_ == std::this_thread::get_id() ? backend(device_).allocator().limit() : 0;
}

void ResidencyManager::detach() {
  const auto guard = lock();
  for (const auto& [key, handle] : handles_) {
    if (handle->thread_ == thread_) handle->cancel_prefetch();
  }
  budget_ = {};
  thread_ = {};
  read_store_.reset();
  tracked_copies_.clear();
  forecast_ = {};
}

std::pair<int64_t, int64_t> ResidencyManager::get_evictable_bytes() {
  const auto guard = lock();
  return {clean_bytes_, budget_.store ? dirty_bytes_ : 0};
}

int64_t ResidencyManager::count_unpinned_bytes(int64_t max_bytes) {
  const auto guard = lock();
  if (clean_bytes_ == 0 && !budget_.store) return 0;
  int64_t bytes = 0;
  for (auto entry = handles_.begin(); entry != handles_.end() && bytes < max_bytes; ++entry) {
    const ResidencyHandle& handle = *entry->second;
    const int64_t evictable = handle.counted_clean_bytes_ + (budget_.store ? handle.counted_dirty_bytes_ : 0);
    if (evictable > 0 && handle.thread_ == thread_ && !handle.is_pinned()) bytes += evictable;
  }
  return bytes;
}

void ResidencyManager::track_copy(const std::shared_ptr<OffloadedCopy>& copy) {
  const auto guard = lock();
  if (get_budget_bytes() == 0) return;
  if (std::has_single_bit(tracked_copies_.size()))
    std::erase_if(tracked_copies_, std::mem_fn(&std::weak_ptr<OffloadedCopy>::expired));
  tracked_copies_.push_back(copy);
}

bool ResidencyManager::end_transfer() {
  const auto guard = lock();
  const auto end = [](const std::shared_ptr<OffloadedCopy>& copy) {
    if (!copy || (copy->written() && !copy->is_prefetched())) return false;
    copy->cancel_prefetch();
    copy->wait_written();
    return copy->written();
  };
  for (const auto& [key, handle] : handles_) {
    if (handle->thread_ == thread_ && !handle->is_resident() && !handle->is_prefetched() && end(handle->copy_))
      return true;
  }
  return std::ranges::any_of(tracked_copies_, [&](const auto& weak) { return end(weak.lock()); });
}

ResidencyTraffic ResidencyManager::get_traffic() {
  const auto guard = lock();
  return traffic_;
}

ResidencyTraffic ResidencyManager::get_total_traffic() {
  const auto guard = lock();
  ResidencyTraffic total = traffic_before_attach_;
  for (int i = 0; i < kMemoryCategories; ++i) {
    total.read_bytes.bytes[i] += traffic_.read_bytes.bytes[i];
    total.written_bytes.bytes[i] += traffic_.written_bytes.bytes[i];
  }
  return total;
}

OffloadStore& ResidencyManager::get_read_store() {
  if (get_budget_bytes() > 0 && budget_.store) return *budget_.store;
  if (!read_store_) read_store_ = OffloadStore::open();
  return *read_store_;
}

ResidencyHandle* ResidencyManager::find_victim(Victim kind) const {
  const bool may_write = budget_.store != nullptr && dirty_bytes_ > 0 && kind != Victim::clean;
  if (!may_write && (kind == Victim::dirty || clean_bytes_ == 0)) return nullptr;
  ResidencyHandle* victim = nullptr;
  uint64_t max_distance = 0;
  for (const auto& [key, handle] : handles_) {
    const bool is_dirty = handle->counted_dirty_bytes_ > 0;
    if (is_dirty ? !may_write : handle->counted_clean_bytes_ == 0 || kind == Victim::dirty) continue;
    if (handle->thread_ != thread_ || (kind != Victim::upcoming && handle->upcoming_at_ == access_count_))
      continue;
    const uint64_t distance = forecast_.get_distance(key, scan_key_);
    if (distance <= max_distance || handle->is_pinned()) continue;
    victim = handle;
    max_distance = distance;
  }
  return victim;
}

bool ResidencyManager::can_evict(Victim kind) {
  const auto guard = lock();
  return find_victim(kind) != nullptr;
}

bool ResidencyManager::evict(Victim kind) {
  const auto guard = lock();
  ResidencyHandle* victim = find_victim(kind);
  if (victim == nullptr) return false;
  victim->cancel_prefetch();
  if (!victim->is_resident()) return true;
  const bool was_dirty = victim->is_dirty();
  if (budget_.store) victim->start_write(*budget_.store);
  if (was_dirty) write_behind();
  try {
    if (victim->copy_) victim->copy_->wait_written();
  } catch (...) {
    victim->copy_.reset();
    victim->update_counters();
    throw;
  }
  victim->origin_.storage.reset();
  victim->update_counters();
  return true;
}

/// Starts to write the next victims too, so that evicting them will not wait.
void ResidencyManager::write_behind() {
  const int64_t window_bytes = get_budget_bytes() / kWindowDivisor;
  for (int64_t bytes = 0; bytes < window_bytes;) {
    ResidencyHandle* next = find_victim(Victim::dirty);
    if (next == nullptr || next->get_bytes() > window_bytes - bytes) return;
    next->start_write(*budget_.store);
    bytes += std::max(next->get_bytes(), window_bytes / kMaxUpcoming);
  }
}

/// The handles that the forecast expects next or, without one, those that follow in construction order.
std::vector<std::weak_ptr<ResidencyHandle>> ResidencyManager::find_upcoming(uint64_t key, int phase) const {
  std::vector<std::weak_ptr<ResidencyHandle>> upcoming;
  const int64_t budget_bytes = get_budget_bytes();
  int64_t bytes = 0;
  const auto add = [&](ResidencyHandle& handle) {
    if (handle.thread_ == thread_ && !handle.has_fixed_store_ &&
        handle.get_bytes() <= budget_bytes / kMaxPrefetchDivisor) {
      upcoming.push_back(handle.weak_from_this());
      bytes += handle.get_bytes();
    }
    return bytes < budget_bytes / kWindowDivisor;
  };
  const auto add_neighbours = [&](auto entry, auto end) {
    for (int count = 0; entry != end && count < kMaxUpcoming; ++entry, ++count) {
      if (get_role(entry->first) == get_role(key) && !add(*entry->second)) return;
    }
  };
  if (forecast_.predict(1)) {
    for (int offset = 1; offset <= kMaxUpcoming; ++offset) {
      const std::optional<uint64_t> next = forecast_.predict(offset);
      if (!next) break;
      const auto [first, end] = handles_.equal_range(*next);
      if (first != end && !add(*std::prev(end)->second)) break;
    }
  } else if (phase == kBackwardPhase) {
    add_neighbours(std::make_reverse_iterator(handles_.lower_bound(key)), handles_.rend());
  } else {
    add_neighbours(handles_.upper_bound(key), handles_.end());
  }
  return upcoming;
}

void ResidencyManager::record_access(ResidencyHandle& handle, bool is_write) {
  handle.thread_ = std::this_thread::get_id();
  if (handle.thread_ != thread_) return;
  const int phase = budget_.get_phase();
  forecast_.record(handle.entry_->first, 2 * phase + (is_write ? 1 : 0));
  // An array that has only ever been in memory, such as an adapter, may be far from the layers that stream.
  if (!handle.is_dirty() || clean_bytes_ == 0) scan_key_ = handle.entry_->first;
  handle.upcoming_at_ = ++access_count_;  // The next op often uses it again.
  // Until something has been read, all is resident and an ample budget has nothing to do.
  if (traffic_.read_bytes == CategoryBytes{} && traffic_.written_bytes == CategoryBytes{}) return;
  const std::vector<std::weak_ptr<ResidencyHandle>> upcoming = find_upcoming(scan_key_, phase);
  for (const std::weak_ptr<ResidencyHandle>& weak : upcoming) {
    if (const std::shared_ptr<ResidencyHandle> next = weak.lock()) next->upcoming_at_ = access_count_;
  }
  for (const std::weak_ptr<ResidencyHandle>& weak : upcoming) {
    if (const std::shared_ptr<ResidencyHandle> next = weak.lock()) next->prefetch();
  }
}

bool ResidencyManager::reserve_for_prefetch(int64_t bytes) {
  const auto guard = lock();
  if (get_budget_bytes() == 0) return true;
  const Allocator& allocator = backend(device_).allocator();
  while (allocator.available_bytes() < bytes) {
    if (!budget_.reclaim_cheaply()) return false;
  }
  return true;
}

}  // namespace cairn
