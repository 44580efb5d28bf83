// Every save gets a position, and backward mostly reads them in descending order. So the prefetches are the
// saves that backward has announced, and then a prediction: the positions just below. A misprediction costs
// only time, and is cancelled when the window advances or the pass ends.
#include "cairn/checkpoint/offload.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "cairn/autograd/detail/backward_listener.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/memory/detail/residency.h"

namespace cairn {
namespace {

/// A budget cannot reclaim memory that is in flight, so this limits it to a fraction of the memory that is
/// available to activations.
int64_t limit_to_budget(int64_t bytes, Device device) {
  const Allocator& allocator = backend(device).allocator();
  const int64_t limit = allocator.limit();
  if (limit == 0) return bytes;
  const MemoryStats memory = allocator.stats();
  return std::min(bytes, (limit - memory.total.live + memory[MemoryCategory::activations].live) / 8);
}

}  // namespace

/// The saves that are in one store, in order.
class OffloadSchedule : public std::enable_shared_from_this<OffloadSchedule> {
 public:
  static std::shared_ptr<OffloadSchedule> get_or_create(const std::shared_ptr<OffloadStore>& store) {
    std::shared_ptr<OffloadSchedule> schedule = store->schedule_.lock();
    if (!schedule) store->schedule_ = schedule = std::make_shared<OffloadSchedule>(store);
    return schedule;
  }

  explicit OffloadSchedule(std::shared_ptr<OffloadStore> store) : store_(std::move(store)) {}

  const OffloadStore& store() const { return *store_; }
  bool contains(const Storage& storage) const { return entries_.contains(storage.id()); }

  std::shared_ptr<Source> add(const std::shared_ptr<Storage>& storage, const OffloadRules& rules) {
    // The host must stay ahead of an accelerator, so it should not wait for the transfers that it queued last.
    if (storage->device().type != DeviceType::cpu)
      default_window_ = std::clamp(3 * storage->bytes(), default_window_, kLargestDefaultWindow);
    if (!contains(*storage)) {
      store_->drain(limit_to_budget(rules.in_flight_bytes.value_or(default_window_), storage->device()));
      const std::shared_ptr<OffloadedCopy> copy = store_->write(storage);
      entries_.emplace(storage->id(), Entry{copy});
      ResidencyManager::get(storage->device()).track_copy(copy);
    }
    return std::make_shared<Save>(shared_from_this(), storage->id(),
                                  rules.prefetch_bytes.value_or(default_window_));
  }

 private:
  static constexpr int64_t kLargestDefaultWindow = int64_t{1} << 30;

  struct Entry {
    std::shared_ptr<OffloadedCopy> copy;
    int64_t saves = 0;
  };

  class Save final : public SharingSource {
   public:
    Save(std::shared_ptr<OffloadSchedule> schedule, uint64_t id, int64_t window)
        : schedule_(std::move(schedule)),
          id_(id),
          entry_(schedule_->entries_.at(id)),
          position_(++schedule_->last_position_),
          window_(window) {
      schedule_->saves_.emplace(position_, entry_.copy.get());
      ++entry_.saves;
    }

    ~Save() override {
      schedule_->announced_.erase(position_);
      schedule_->saves_.erase(position_);
      if (--entry_.saves > 0) return;
      std::erase(schedule_->prefetched_, entry_.copy.get());
      schedule_->entries_.erase(id_);
    }

   private:
    void on_first_expect() override { schedule_->announce(position_); }
    void on_last_release() noexcept override { schedule_->announced_.erase(position_); }

    std::shared_ptr<Storage> make() override {
      schedule_->store_->collect();
      std::shared_ptr<Storage> storage = entry_.copy->fetch();
      schedule_->announced_.erase(position_);
      // While `storage` is referenced, so that its next save needs no second read.
      schedule_->start_prefetches(limit_to_budget(window_, storage->device()));
      return storage;
    }

    std::shared_ptr<OffloadSchedule> schedule_;
    uint64_t id_;
    Entry& entry_;
    int64_t position_, window_;
  };

  /// Cancels the outstanding prefetches when the pass ends.
  class PassListener final : public BackwardListener {
   public:
    explicit PassListener(std::weak_ptr<OffloadSchedule> schedule) : schedule_(std::move(schedule)) {}
    ~PassListener() override {
      const std::shared_ptr<OffloadSchedule> schedule = schedule_.lock();
      if (!schedule) return;
      schedule->in_pass_ = schedule->announcing_ = false;
      schedule->set_prefetched({});
    }

   private:
    std::weak_ptr<OffloadSchedule> schedule_;
  };

  void announce(int64_t position) {
    // A region announces all its saves together, and backward continues from the lowest.
    cursor_ = std::exchange(announcing_, true) ? std::min(cursor_, position) : position;
    announced_.insert(position);
  }

  /// The copies that backward will read next, the most urgent first.
  std::vector<OffloadedCopy*> find_upcoming(int64_t window) const {
    std::vector<OffloadedCopy*> copies;
    int saves_left = 64;  // Bounds the work per fetch, however small the tensors.
    const auto has_capacity = [&] { return window > 0 && saves_left > 0; };
    const auto append = [&](OffloadedCopy* copy) {
      --saves_left;
      if (std::find(copies.begin(), copies.end(), copy) != copies.end()) return;
      copies.push_back(copy);
      window -= copy->bytes();
    };
    for (auto it = announced_.begin(); it != announced_.end() && has_capacity(); ++it) append(saves_.at(*it));
    for (auto it = saves_.upper_bound(cursor_); it != saves_.end() && has_capacity(); ++it) append(it->second);
    return copies;
  }

  void start_prefetches(int64_t window) {
    announcing_ = false;
    if (!in_pass_) in_pass_ = add_backward_listener(std::make_unique<PassListener>(weak_from_this()));
    if (!in_pass_) return;
    set_prefetched(find_upcoming(window));
    try {
      // By index: an allocation may make a budget drop saves.
      for (size_t i = 0; i < prefetched_.size(); ++i) {
        if (prefetched_[i]->is_prefetched()) continue;
        if (!ResidencyManager::get(prefetched_[i]->device()).reserve_for_prefetch(prefetched_[i]->bytes()))
          break;
        if (i < prefetched_.size()) prefetched_[i]->prefetch();
      }
    } catch (const OutOfMemory&) {
      // Then the tensor is read when it is needed, by which time others are gone.
    }
  }

  void set_prefetched(std::vector<OffloadedCopy*> copies) {
    for (OffloadedCopy* copy : prefetched_) {
      if (std::find(copies.begin(), copies.end(), copy) == copies.end()) copy->cancel_prefetch();
    }
    prefetched_ = std::move(copies);
  }

  std::shared_ptr<OffloadStore> store_;
  std::unordered_map<uint64_t, Entry> entries_;              // By the id of the storage.
  std::map<int64_t, OffloadedCopy*, std::greater<>> saves_;  // By position.
  std::set<int64_t, std::greater<>> announced_;              // Expected, and not yet fetched.
  std::vector<OffloadedCopy*> prefetched_;
  int64_t last_position_ = 0, cursor_ = 0;
  int64_t default_window_ = int64_t{32} << 20;
  bool announcing_ = false, in_pass_ = false;
};

Offload::Offload(const std::shared_ptr<OffloadStore>& store, const OffloadRules& rules) : rules_(rules) {
  check(store != nullptr, "Offload: the store is null");
  const auto check_size = [](std::string_view name, int64_t bytes) {
    check(bytes >= 0, "Offload: sizes cannot be negative: {} {}", name, bytes);
  };
  check_size("min_bytes", rules.min_bytes);
  check_size("in_flight_bytes", rules.in_flight_bytes.value_or(0));
  check_size("prefetch_bytes", rules.prefetch_bytes.value_or(0));
  schedule_ = OffloadSchedule::get_or_create(store);
}

std::shared_ptr<Source> Offload::move_out(const Array& array) {
  // A small view, such as a batch of a data set, mostly belongs to a tensor that stays in memory anyway.
  constexpr int64_t kMaxViewRatio = 8;
  const Storage& storage = *array.storage();
  const bool is_beneficial =
      schedule_->store().saves_memory(storage.device()) && storage.bytes() >= rules_.min_bytes &&
      storage.category() != MemoryCategory::parameters && array.numel() >= storage.count() / kMaxViewRatio;
  return is_beneficial || schedule_->contains(storage) ? schedule_->add(array.storage(), rules_) : nullptr;
}

Saved Offload::pack(const Array& array) {
  std::shared_ptr<Source> source = rules_.what == OffloadWhat::all ? move_out(array) : nullptr;
  return source ? Saved{std::move(source), array.layout()} : pack_outside(array);
}

std::shared_ptr<Source> Offload::pack_boundary(const Array& array) {
  std::shared_ptr<Source> source = move_out(array);
  return source ? source : pack_boundary_outside(array);
}

std::unique_ptr<Scope> open_offload(const std::shared_ptr<OffloadStore>& store, const OffloadRules& rules) {
  return std::make_unique<Offload>(store, rules);
}

}  // namespace cairn
