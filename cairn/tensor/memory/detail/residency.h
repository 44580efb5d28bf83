// Which weights, gradients and optimizer state of a device are in its memory.
//
// A `ResidencyHandle` is the contents of one storage. It is pinned while anything else shares that storage, and
// it can be restored from a copy in a store, from a file that is read in place, or by computing it again. It is
// *dirty* if none of those applies, and must then be written before it can be evicted.
//
// The device's `ResidencyManager` tracks all handles. Under a budget it records their accesses, evicts the
// handle whose next use is furthest away, and reads ahead of the computation. A wrong forecast costs only time.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "cairn/tensor/memory/detail/access_forecast.h"
#include "cairn/tensor/memory/evictable.h"
#include "cairn/tensor/offload_store.h"

namespace cairn {

class ResidencyManager;

/// A trace key is the array's position in construction order, then its role, then its tile plus 1.
inline constexpr int kKeyRoleShift = 20, kKeyArrayShift = 24;

/// Every method needs the manager's lock.
class ResidencyHandle : public std::enable_shared_from_this<ResidencyHandle> {
 public:
  /// How the contents are first obtained. Exactly one of `storage`, `reader` and `make` is set.
  struct Origin {
    std::shared_ptr<Storage> storage{};
    ElementReader reader{};
    std::function<Array()> make{};  ///< Returns a contiguous array that covers its storage.
    bool is_repeatable = false;     ///< Whether `make` may run again after an eviction.
  };

  ResidencyHandle(ResidencyManager& manager, const ArrayType& type, uint64_t key, Origin origin);
  ResidencyHandle(const ResidencyHandle&) = delete;
  ResidencyHandle& operator=(const ResidencyHandle&) = delete;
  ~ResidencyHandle();

  const Origin& origin() const { return origin_; }
  bool is_resident() const { return origin_.storage != nullptr; }
  void set_key(uint64_t key);

  /// With a `fixed_store`, only the result retains the memory.
  Array pin(OffloadStore* fixed_store);
  Array pin_writable(bool has_fixed_store);
  /// Has `function` run after each restore, unless the handle is resident. Returns whether it did so.
  bool defer(const std::function<void(const Array&)>& function);
  void prefetch();
  void cancel_prefetch() noexcept;
  /// Starts to write the contents to `store` unless they can be restored already, and releases the storage.
  void move_to(OffloadStore& store);

 private:
  friend class ResidencyManager;

  int64_t get_bytes() const { return type_.shape.product() * size_of(type_.dtype); }
  bool is_dirty() const { return !copy_ && !origin_.reader && !origin_.make; }
  bool is_prefetched() const { return copy_ && copy_->is_prefetched(); }
  bool is_pinned() const;
  std::shared_ptr<Storage> load();
  void restore();
  /// Starts a write if the contents are dirty, or if `store` has host memory that is faster to read than their
  /// file.
  void start_write(OffloadStore& store);
  void update_counters();

  ResidencyManager& manager_;
  ArrayType type_;
  Origin origin_;
  std::shared_ptr<OffloadedCopy> copy_;
  std::vector<std::function<void(const Array&)>> deferred_;  // What the restored contents lack.
  bool has_fixed_store_ = false;    // Its owner then schedules its transfers, and the forecast omits it.
  bool copy_is_file_read_ = false;  // `copy_` is only a prefetch through `origin_.reader`.
  std::multimap<uint64_t, ResidencyHandle*>::iterator entry_;
  std::thread::id thread_ = std::this_thread::get_id();  // Of the last access.
  uint64_t upcoming_at_ = 0;                             // The last access whose prefetch window included it.
  int64_t counted_clean_bytes_ = 0, counted_dirty_bytes_ = 0;
};

class ResidencyManager {
 public:
  /// What the manager needs from a budget.
  struct Budget {
    std::shared_ptr<OffloadStore> store{};  ///< Null if nothing may be written.
    std::function<int()> get_phase{};       ///< `kBackwardPhase` while accesses run against construction order.
    std::function<bool()> reclaim_cheaply{};  ///< Frees memory for a prefetch, and returns whether it could.
  };
  static constexpr int kBackwardPhase = 1;

  static ResidencyManager& get(Device device);
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  /// From now on, this thread's handles may be evicted. Returns false if the device has a budget already.
  bool attach(Budget budget);
  void detach();
  /// Zero if this thread has no budget on the device.
  int64_t get_budget_bytes() const;

  /// The kinds of handle to evict, from the cheapest. An `upcoming` one is in the prefetch window.
  enum class Victim : uint8_t { clean, dirty, upcoming };
  bool can_evict(Victim kind);
  /// Evicts the handle of this kind whose next use is furthest away, and returns whether there was one.
  bool evict(Victim kind);

  /// Resident bytes that could be evicted without a write, and with one.
  std::pair<int64_t, int64_t> get_evictable_bytes();
  /// Of those, the bytes that are not pinned. It stops counting at `max_bytes`.
  int64_t count_unpinned_bytes(int64_t max_bytes);

  /// Makes `bytes` available by cheap evictions, and returns whether it could.
  bool reserve_for_prefetch(int64_t bytes);
  /// Lets `end_transfer` reach a copy that no handle owns.
  void track_copy(const std::shared_ptr<OffloadedCopy>& copy);
  /// Frees the memory of one transfer of a fixed placement, by waiting for a write or cancelling a prefetch.
  bool end_transfer();
  /// Since `attach`.
  ResidencyTraffic get_traffic();
  /// Since the process started.
  ResidencyTraffic get_total_traffic();

 private:
  friend class ResidencyHandle;

  explicit ResidencyManager(Device device) : device_(device) {}
  ResidencyHandle* find_victim(Victim kind) const;
  void write_behind();
  void record_access(ResidencyHandle& handle, bool is_write);
  std::vector<std::weak_ptr<ResidencyHandle>> find_upcoming(uint64_t key, int phase) const;
  /// The store whose queue reads files ahead.
  OffloadStore& get_read_store();

  Device device_;
  std::recursive_mutex mutex_;
  std::multimap<uint64_t, ResidencyHandle*> handles_;  // By trace key; the newest of equal keys is last.
  int64_t clean_bytes_ = 0, dirty_bytes_ = 0;

  Budget budget_;
  std::thread::id thread_;
  std::shared_ptr<OffloadStore> read_store_;
  std::vector<std::weak_ptr<OffloadedCopy>> tracked_copies_;
  AccessForecast forecast_;
  uint64_t access_count_ = 1;
  uint64_t scan_key_ = 0;  // The position in construction order, which serves where there is no forecast.
  ResidencyTraffic traffic_, traffic_before_attach_;
};

}  // namespace cairn
