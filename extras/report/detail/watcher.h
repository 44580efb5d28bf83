// The base of reports and traces: it derives the lifetimes of values from `Observer` events.
//
// Policies do not report their drops. A value is dropped if its memory is freed while its autograd `Source` is
// alive. So regions, budgets, offload and users' hooks are all measured in the same way, and a tensor that a
// policy releases but another owner retains is not counted.
#pragma once

#include <chrono>
#include <set>
#include <unordered_map>

#include "cairn/extras/report/report.h"
#include "cairn/tensor/observer.h"

namespace cairn::report {

inline constexpr int kNoRegion = -1;

inline bool is_evictable_state(MemoryCategory category) {
  return category != MemoryCategory::activations && category != MemoryCategory::workspace;
}

/// The op, module, region and stage of an event. The strings belong to the watcher.
struct Location {
  std::string_view op{}, module{};
  int region = kNoRegion;  ///< Outermost regions are numbered from 0.
  Stage stage = Stage::forward;

  /// "linear in h.0.mlp"
  std::string text() const;
};

/// Contents that may be in several storages in turn.
struct Value {
  int64_t bytes = 0;
  Location origin{};
  std::string_view name{}, type{};
  std::weak_ptr<void> source{};  ///< Alive while backward needs the value.
  Location consumer{};           ///< The first rule to save it, or else a region's replay.
  bool saved = false, boundary = false, offloaded = false;
  std::optional<Stage> freed_in{};  ///< When the first storage was freed.
  bool dropped = false;             ///< Backward still needed it then.
  int64_t number = 0;               ///< Its identifier in a trace.
};

/// The interval during which a value is in one storage, under one category.
struct AllocationInterval {
  std::shared_ptr<Value> value{};
  MemoryCategory category = MemoryCategory::activations;
  int64_t since = 0;  ///< In `Watcher::tick`s. Zero if it is older than the watcher.
  bool restored = false;
};

/// How an interval ends. A value that has `moved` is still live, under another category or id.
enum class End : uint8_t { freed, overwritten, moved };

enum class Movement : uint8_t { read, write, replay };

struct OpenActivity {
  Activity::Kind kind;
  Location location;
  double start;  ///< Negative if it is not reported to the subclass.
};

class Watcher : private Observer {
 public:
  Watcher(const nn::Named<nn::Module*>& models, Device device);
  void stop();

 protected:
  /// The allocator's counters have changed.
  virtual void on_count() {}
  virtual void on_end(const AllocationInterval& /*interval*/, End /*end*/) {}
  /// For the first time, a rule or a region saves the value.
  virtual void on_save(const std::shared_ptr<Value>& /*value*/) {}
  /// Of any category. The next two are called for activations, and for other values only if they are saved.
  virtual void on_movement(const Storage& /*storage*/, Movement /*kind*/) {}
  virtual void on_offload(Value& /*value*/) {}
  virtual void on_restore(Value& /*value*/, bool /*replayed*/) {}
  /// Of nested regions, only the outermost is reported.
  virtual void on_enter(const OpenActivity& /*activity*/) {}
  virtual void on_leave(const OpenActivity& /*activity*/) {}

  Device device() const { return device_; }
  double now() const;
  /// Counts changes of memory.
  int64_t tick() const { return tick_; }
  Location get_location() const;
  bool is_in_op() const { return op_depth_ > 0; }
  const std::unordered_map<uint64_t, AllocationInterval>& get_intervals() const { return intervals_; }

 private:
  void allocated(const Storage& storage) final;
  void changed(const Storage& storage, uint64_t old_id, MemoryCategory old_category) final;
  void freed(uint64_t id, Device device, int64_t bytes, MemoryCategory category) final;
  void entered(const Activity& activity) final;
  void left() final;
  void produced(std::span<const Array> outputs) final;
  void saved(const Array& array, std::string_view op, const std::weak_ptr<void>& source) final;
  void saved_boundary(const Array& array, const std::weak_ptr<void>& source) final;
  void offloaded(const Storage& storage) final;
  void read_back(uint64_t id, const Storage& storage) final { restore(id, storage, false); }
  void replayed(uint64_t id, const Storage& storage) final { restore(id, storage, true); }
  void updated(const void* parameter, std::string_view name, const Array& buffer) final;
  void superseded(const void* parameter, const Array& old) override;

  std::string_view intern(std::string_view text);
  /// Creates the interval of a storage that is older than the watcher.
  AllocationInterval& find_interval(uint64_t id, int64_t bytes, MemoryCategory category);
  AllocationInterval& find_interval(const Storage& storage) {
    return find_interval(storage.id(), storage.bytes(), storage.category());
  }
  void begin_interval(const Storage& storage, std::shared_ptr<Value> value = nullptr, bool restored = false);
  void end_interval(const AllocationInterval& interval, End end);
  void record_save(const Array& array, std::string_view op, const std::weak_ptr<void>& source);
  void restore(uint64_t id, const Storage& storage, bool replayed);
  void describe(Value& value, const Array& array);
  void name(const Array& array, std::string_view name);
  void name_parameters();

  Device device_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::set<std::string, std::less<>> strings_;
  nn::Named<Parameter> parameters_;
  std::unordered_map<const void*, std::string_view> names_;     // Of modules and parameters.
  std::unordered_map<const void*, std::string_view> callers_;   // The module that ran each op, for its rule.
  std::unordered_map<uint64_t, AllocationInterval> intervals_;  // By storage id.
  std::unordered_map<uint64_t, std::shared_ptr<Value>> restorable_;  // By each id that they have had.
  std::vector<OpenActivity> open_;
  int64_t tick_ = 0, last_op_tick_ = 0;
  int regions_ = 0, op_depth_ = 0;
  bool updating_ = false;
  bool has_unnamed_state_ = false;  // A weight or a gradient was restored since `name_parameters`.
};

}  // namespace cairn::report
