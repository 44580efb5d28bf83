// The graph that a budget records: values, and the calls that recompute them.
//
// Unlike in a checkpoint region, any value, saved or not, may be resident or evicted at any moment, so replay
// cannot be scheduled in advance. Autograd's slots and nodes own the values, and a value owns its call, which
// owns its inputs. The planner has only weak references, so these records are destroyed with the graph.
#pragma once

#include "cairn/autograd/detail/graph.h"
#include "cairn/checkpoint/detail/replay_record.h"
#include "cairn/tensor/offload_store.h"

namespace cairn::budget {

class Planner;
struct Value;

/// A point in the forward pass, as the number of bytes saved before it. The distance between two positions
/// bounds the saved bytes that a replay from one to the other restores.
using Position = int64_t;

/// A connected set of dropped values, which one replay may have to restore together. A union-find node.
struct EvictedComponent {
  EvictedComponent(Position from, Position to) : first(from), last(to) {}
  EvictedComponent(const EvictedComponent&) = delete;
  EvictedComponent& operator=(const EvictedComponent&) = delete;
  EvictedComponent& find_root() { return parent ? parent->find_root() : *this; }

  Position first, last;
  int rank = 0;  // Union by rank keeps the chain of parents short.
  std::shared_ptr<EvictedComponent> parent;
};

/// One recorded run of an op. The sources of its inputs are values, or others such as parameters.
struct Call : ReplayRecord {
  std::vector<std::weak_ptr<Value>> outputs;
  std::shared_ptr<const NodeAnnotation> annotation;  ///< The calls of units in which it ran.
  double cost = 0;                                   ///< In FLOPs, with memory traffic converted to the same.
  uint64_t pass = 0;         ///< The forward pass, or recorded backward pass, that it belongs to.
  int64_t replay_bytes = 0;  ///< The memory that suffices to recompute it from boundaries.
  RecordBytes record_bytes;
  bool needs_replay = false;  ///< A value that is already dropped depends on it.
  uint64_t last_search = 0;   ///< The last graph search that visited it.
};

/// The contents of one storage.
struct Value final : Source, std::enable_shared_from_this<Value> {
  Value(std::shared_ptr<Planner> owner, std::weak_ptr<Storage> storage, uint64_t storage_id, int64_t size,
        DType type)
      : planner(std::move(owner)), weak_storage(std::move(storage)), id(storage_id), bytes(size), dtype(type) {}
  Value(std::shared_ptr<Planner> owner, const std::shared_ptr<Storage>& storage)
      : Value(std::move(owner), storage, storage->id(), storage->bytes(), storage->dtype()) {}

  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;
  ~Value() override;

  /// Null if the source is of another kind.
  static Value* from_saved(const PackedSaved& saved) {
    Source& source = *saved.source;
    return typeid(source) == typeid(Value) ? static_cast<Value*>(&source) : nullptr;
  }

  std::shared_ptr<Storage> fetch() override;

  /// Takes a strong reference to the storage if it still exists. Returns whether the value is resident.
  bool try_retain();
  /// Whether something other than the budget uses the storage, so that evicting it would free nothing.
  bool is_pinned();
  /// True if only a replay can restore it.
  bool is_dropped() const { return !resident && !copy; }

  std::shared_ptr<Planner> planner;
  std::shared_ptr<Call> call;  ///< Null for a boundary, which cannot be replayed.
  std::vector<std::weak_ptr<Value>> consumers;

  std::shared_ptr<Storage> resident;
  std::weak_ptr<Storage> weak_storage;
  std::shared_ptr<OffloadedCopy> copy;
  std::shared_ptr<EvictedComponent> component;  ///< Set while it is known to be dropped.

  uint64_t id;
  int64_t bytes;
  Position position = 0, last_use = 0;
  RecordBytes record_bytes;
  uint64_t last_call = 0;  ///< The sequence of the last call that computed or read it.
  int restore_count = 0;
  int planned_uses = 0;  ///< By the replay that is running.
  DType dtype;
  bool saved = false;        ///< A backward rule reads it.
  bool is_tracked = false;   ///< It is in the planner's `residents_`.
  bool is_counted = false;   ///< Its bytes are in the planner's `counted_bytes_`.
  bool is_detached = false;  ///< An op has read it without its graph.
};

/// Computes `Call::replay_bytes` for the calls of one pass, from sizes alone. Between two calls, a replay in
/// the original order needs only the results that a later call reads. The bound is the peak of those.
class ReplayBound {
 public:
  explicit ReplayBound(bool has_store) : has_store_(has_store) {}
  /// Returns the bound of a call that has just run.
  int64_t add_call(const Call& call, int64_t output_bytes, int64_t temporary_bytes);

 private:
  /// The bytes in use during one call. A later call that reads an older result adds to them.
  struct Peak {
    uint64_t sequence;
    int64_t bytes;
  };
  static constexpr size_t kMaxPeaks = 16;

  bool has_store_;
  std::vector<Peak> peaks_;  // Those that no later call exceeds, so the first is the maximum.
  int64_t call_count_ = 0, droppable_bytes_ = 0;
};

}  // namespace cairn::budget
