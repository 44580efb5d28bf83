// Units: groups of parameters that are gathered and reduced together.
#pragma once

#include <deque>

#include "cairn/autograd/detail/parameter_placement.h"
#include "cairn/dist/fully_shard.h"

namespace cairn::dist {

struct Unit;
class Weight;

/// A logical clock that advances whenever a call of a unit begins or ends. Ranks that make the same calls can
/// therefore identify a position in their forward passes, however their graphs differ.
int64_t clock_now();
int64_t clock_tick();

/// One parameter of a unit.
class Member final : public ParameterPlacement {
 public:
  Member(Unit& owner, std::string path, const Parameter& parameter, bool only_in_products);

  std::shared_ptr<const NodeAnnotation> adopt(EvictableArray unsharded, const DeferredValue& deferred,
                                              std::shared_ptr<GradSlot> slot) override;
  Tensor read(DType requested) override;
  Tensor grad() override;
  std::shared_ptr<const Communicator> shard_communicator() const override;
  EvictableArray& get_value() override { return value; }
  void commit_value() override;
  bool has_grad() override;
  EvictableArray& get_gradient() override { return gradient; }
  void set_grad_shard(Array shard) override;
  void drop_graph() override;

  /// The pointer that the parameter owns. It owns the gradient's graph, which leads back to the unit, so there
  /// is no cycle.
  std::shared_ptr<ParameterPlacement> handle();
  /// A pass that adds to the gradient, on any rank, is starting.
  void begin_pass();
  /// Detaches `local_gradient` and stores its edge, if any. Only the elements are reduced.
  void extract_graph();

  /// The dtype in which it is gathered under `Autocast(precision)`.
  DType get_gather_dtype(DType precision) const;
  /// The unsharded value that stages 1 and 2 cache until it changes; undefined if there is none. A budget can
  /// evict it, but restores it with no collective.
  const EvictableArray& get_cached(DType dtype) const { return cached_[get_cache_index(dtype)]; }
  void set_cached(Array unsharded);
  /// Adds a reduced shard to `gradient`. The unit's store, if any, is not drained.
  void add_to_gradient(Array shard);
  Shape shard_shape() const;

  Unit& unit;
  const int64_t index;  ///< In the unit.
  const std::string name;
  const void* const id;
  const ValueType type;

  EvictableArray value, gradient;            ///< This rank's shards. The gradient may be undefined.
  int64_t version = 0;                       ///< Of `value`.
  int64_t changed_at = 0;                    ///< On the clock.
  bool changed = false;                      ///< Since backward last reached it.
  std::shared_ptr<GradSlot> local_gradient;  ///< This rank's unsharded gradient, until it is reduced.
  bool has_deferred_reduction = false;       ///< Some rank has one from an earlier pass.

 private:
  size_t get_cache_index(DType dtype) const { return dtype == type.dtype ? 0 : dtype == DType::bf16 ? 1 : 2; }

  bool only_in_products_;
  bool recorded_ = false;                   // The last pass had `create_graph`.
  std::weak_ptr<std::vector<Edge>> graph_;  // This rank's terms of the gradient.
  std::array<EvictableArray, 3> cached_;
};

struct Unit : std::enable_shared_from_this<Unit> {
  /// `id` is the same on all ranks of the group, and `next_id` or more on each.
  static std::shared_ptr<Unit> create(int64_t id, std::string name, const ProcessGroup& group,
                                      const ShardOptions& options, std::shared_ptr<OffloadStore> store);
  /// The first of `count` ids that no other thread will be given.
  static int64_t next_id(int64_t count);
  /// Throws if it is gone.
  static std::shared_ptr<Unit> find(int64_t id);
  /// In order of id.
  static std::vector<std::shared_ptr<Unit>> find_all(const ProcessGroup& group);

  /// A rank has only its shard of each member.
  bool sharded() const { return peers != nullptr; }
  /// The members are unsharded and have no fixed store, so they are read like ordinary parameters.
  bool in_place() const { return !sharded() && !store; }
  /// Unsharded values stay on the device from their first use until they change.
  bool caches() const { return !in_place() && (stage == 1 || stage == 2); }
  /// Each call fetches them, and backward fetches them again.
  bool streams() const { return !in_place() && !caches(); }
  /// Waits until at most `bytes` are being written to `store`. Throws if a write has failed.
  void drain(int64_t bytes = 0) const {
    if (store) store->drain(bytes);
  }

  int64_t id = 0;
  std::string name;
  ProcessGroup group;
  std::shared_ptr<const Communicator> peers;
  int stage = 0;
  int64_t prefetch = 0, bucket_bytes = 0;
  std::shared_ptr<OffloadStore> store;  ///< The fixed placement of the shards. Null leaves them to a budget.
  std::deque<Member> members;
  /// What the running call has gathered, by member.
  const std::vector<std::shared_ptr<Weight>>* running = nullptr;
};

/// One value of one member, in the dtype to gather it in.
struct Part {
  Member* member;
  EvictableArray value;  ///< A live graph thus retains the forward-time shard when the parameter changes.
  int64_t version;
  DType dtype;

  bool operator==(const Part& other) const {
    return member == other.member && version == other.version && dtype == other.dtype;
  }
};
using Parts = std::vector<Part>;

/// Stands for all members of a unit, instead of an index.
inline constexpr int64_t kAllMembers = -1;
/// The current values of one member or all, as they are gathered under `Autocast(precision)`.
Parts current_parts(Unit& unit, int64_t member, DType precision);

/// Produces unsharded values of one unit on the device, with at most one collective.
class Gather {
 public:
  /// Starts the work that does not block.
  Gather(std::shared_ptr<Unit> unit, Parts parts, std::string label);
  Gather(const Gather&) = delete;
  Gather& operator=(const Gather&) = delete;
  ~Gather();

  const Parts& parts() const { return parts_; }
  /// One array for each part. Call it once.
  Arrays finish();

 private:
  void start();

  std::shared_ptr<Unit> unit_;
  Parts parts_;
  std::string label_;
  bool started_ = false;
  Arrays unsharded_values_;
  Pending pending_;
};

}  // namespace cairn::dist
