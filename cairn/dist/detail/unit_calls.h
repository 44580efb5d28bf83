// What the forward pass does when it calls a unit or reads one of its parameters, and what it leaves for
// backward.
//
// A call gathers its unit on entry and frees it on exit. What autograd saves is a `Weight`, which has the
// forward-time shard only. Every node that is created meanwhile is annotated with the `Call`s that are open,
// so that backward can gather each again as it enters it, whatever this rank has saved.
//
// A call is extended in two cases. A checkpoint region can replay any op inside it, so a call within a region
// stays open until the region closes. And an op that takes a weight outside any call of its unit gets a call of
// its own.
#pragma once

#include "cairn/dist/detail/unit.h"

namespace cairn::dist {

/// Identifies a read of one member or all, so that another rank can repeat it.
struct WeightRead {
  int64_t time;  ///< On the clock.
  int64_t member;
  DType precision;  ///< As given to `Autocast`.
};

/// The source of a tensor that was read from a streamed member.
class Weight final : public Source, public std::enable_shared_from_this<Weight> {
 public:
  Weight(Part of, int64_t read_at);
  std::shared_ptr<Storage> fetch() override;
  std::unique_ptr<Scope> use() override;

  const std::shared_ptr<Unit> unit;
  const Part part;
  const int64_t time;
  std::shared_ptr<Storage> unsharded;
  int pin_count = 0;  ///< `WeightPin`s that have set `unsharded`.
  int calls = 0;      ///< Open calls that have it among theirs.
};

/// An interval of the forward pass in which these values may be used.
struct Call {
  std::shared_ptr<Unit> unit;
  WeightRead weight_read{};
  /// Empty unless the unit streams. They are for other ranks too, so they stay even if no weight was saved
  /// here.
  Parts parts{};
  std::vector<std::weak_ptr<Weight>> weights{};  ///< One for each part.
  int64_t begin = 0;                             ///< On the clock.
  bool ended = false;
};

/// Gives weights their unsharded values for as long as it lives. Each is freed sooner if nothing has its
/// source any more.
class WeightPin {
 public:
  WeightPin(std::vector<std::weak_ptr<Weight>> weights, const Arrays& unsharded_values);
  WeightPin(const WeightPin&) = delete;
  WeightPin& operator=(const WeightPin&) = delete;
  ~WeightPin();

 private:
  std::vector<std::weak_ptr<Weight>> weights_;
};

/// Annotates the nodes that are created in its scope with a call, if any can be recorded. These scopes may end
/// in any order.
class OpenCall final : public Scope {
 public:
  /// It `ticks` the clock only if every rank is sure to open it.
  OpenCall(Call call, bool ticks);
  /// Opens a call again, so that it reaches from its first beginning to here.
  explicit OpenCall(std::shared_ptr<Call> ended) { open(std::move(ended)); }
  ~OpenCall() override;

 private:
  void open(std::shared_ptr<Call> call);

  std::shared_ptr<Call> call_;
  bool ticks_ = false;
};

class UnitAnnotation : public NodeAnnotation {
 public:
  BackwardListenerFactory get_listener_factory() const final;
};

/// On an op.
struct CallAnnotation final : UnitAnnotation {
  CallAnnotation(int64_t now, std::vector<std::shared_ptr<Call>> open) : time(now), calls(std::move(open)) {}
  bool has_ended() const override;
  std::unique_ptr<Scope> resume() const override;

  int64_t time;
  std::vector<std::shared_ptr<Call>> calls;
};

/// On a member's leaf.
struct LeafAnnotation final : UnitAnnotation {
  explicit LeafAnnotation(std::weak_ptr<Member> of) : member(std::move(of)) {}
  std::weak_ptr<Member> member;
};

/// The `Autocast` under which `member` would be gathered in this dtype.
DType get_autocast_dtype(const Member& member, DType requested);

/// `Member::read` for a unit that streams.
Tensor read_streamed(Member& member, DType requested);

/// The `random_salt` of a data-parallel rank. Rank 0 draws what a single process would.
constexpr uint64_t get_rank_salt(int rank) { return static_cast<uint64_t>(rank) * 0x9E3779B97F4A7C15; }

/// The parameters of one `fully_shard`. Its modules own this and no graph does, so it ends at the same point on
/// all ranks.
struct ShardedModel {
  std::shared_ptr<Unit> first;  ///< Null if there is no unit.
  Parameters parameters;
};

/// The call scope for a module that is `unit`, or that is none and has a null one. The outermost such
/// call prefetches in the order that it saw last time, and gives this rank its own random numbers.
nn::Module::ScopeFactory unit_scope(std::shared_ptr<Unit> unit, std::shared_ptr<const ShardedModel> model,
                                    int rank);

/// Makes this thread's backward passes synchronize with the other ranks of the model's group, whatever the
/// passes reach, until one has had work there. All ranks make the same calls, so all await the same groups.
void await_backward(const std::shared_ptr<const ShardedModel>& model);

}  // namespace cairn::dist
