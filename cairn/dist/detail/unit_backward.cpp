// What a backward pass does for units.
//
// Before the first rule runs, each rank lists the calls that its pass will enter and the parameters that it
// will reach, each with its age: how long ago it was, on the clock of calls. The ranks exchange their lists,
// and each derives the same schedule from the union: gather a call at the youngest age at which any rank is
// inside it, and reduce a bucket at the oldest at which any rank adds to it. So the collectives and their order
// cannot depend on what a rank saved, skipped or dropped, and prefetching is exact. A rank whose loss does not
// depend on the model at all takes part with an empty list.
#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>

#include "cairn/autograd/detail/backward_listener.h"
#include "cairn/dist/detail/reducer.h"
#include "cairn/dist/detail/unit_calls.h"

namespace cairn::dist {
namespace {

struct ReductionState {
  std::optional<bool> is_accumulating;
  std::map<int64_t, std::weak_ptr<const ShardedModel>> awaiting_models;  // By the first unit's id.
};

ReductionState& get_state() { return get_thread_state<ReductionState>(); }

/// One line of a rank's list. All times are ages.
struct Entry {
  int64_t unit;
  int64_t member;
  int64_t read = kGradient;  ///< When the values were read, or else that this is about a gradient.
  int64_t precision = 0;
  int64_t begin = 0;    ///< Of the call.
  int64_t changed = 0;  ///< Of a gradient: whether the parameter has changed since its last one.

  static constexpr int64_t kGradient = -1;
  bool operator<(const Entry& other) const {
    return std::tie(unit, member, read, precision, begin, changed) <
           std::tie(other.unit, other.member, other.read, other.precision, other.begin, other.changed);
  }
};

/// The first of a rank's steps, which have these `ages`, that is at least as old as `age`.
size_t first_step(const std::vector<int64_t>& ages, int64_t age) {
  return std::lower_bound(ages.begin(), ages.end(), age) - ages.begin();
}

/// The schedule of one pass for the units of one group.
class Schedule {
 public:
  Schedule(const ProcessGroup& group, int64_t now) : group_(group), now_(now), reducer_(group) {}

  const ProcessGroup& group() const { return group_; }
  /// After `agree`, whether any rank has listed anything.
  bool has_work() const { return !ages_.empty(); }

  /// The pass enters `call` at this age.
  void add(const Call& call, int64_t age) {
    const WeightRead& weight_read = call.weight_read;
    const Entry entry{call.unit->id, weight_read.member, now_ - weight_read.time,
                      static_cast<int64_t>(weight_read.precision), now_ - call.begin};
    add_entry(entry, age);
    calls_[entry].push_back(call);
  }

  /// This rank's gradient of `member` is complete after this step, which has this age.
  void add(Member& member, size_t step, int64_t age) {
    add_entry({.unit = member.unit.id, .member = member.index, .changed = member.changed ? 1 : 0}, age);
    complete_[&member] = step + 1;
  }

  /// `ages` are those of this rank's steps.
  void agree(const std::vector<int64_t>& ages) {
    if (group_.size() > 1) exchange();
    std::map<int64_t, std::vector<std::pair<int64_t, Member*>>> gradients;  // By unit, with their ages.
    for (const auto& [entry, age] : ages_) {
      const std::shared_ptr<Unit>& unit = units_.emplace_back(Unit::find(entry.unit));
      if (entry.read == Entry::kGradient) {
        Member& member = unit->members.at(entry.member);
        auto& listed = gradients[entry.unit];
        check(listed.empty() || listed.back().second != &member,
              "backward: {} has changed on some ranks and not on others; all must run the same number of "
              "passes in each step, and assign to a parameter together",
              member.name);
        listed.emplace_back(age, &member);
        member.begin_pass();
        continue;
      }
      Window& window = windows_.emplace_back();
      window.calls = calls_.contains(entry) ? std::move(calls_[entry]) : std::vector{repeat(unit, entry)};
      actions_.push_back({age, Action::enter, first_step(ages, age), &window});
      actions_.push_back({entry.begin, Action::leave, first_step(ages, entry.begin + 1), &window});
    }
    for (auto& entry : gradients) add_reductions(entry.second, ages);
    std::stable_sort(actions_.begin(), actions_.end(), [](const Action& a, const Action& b) {
      return std::pair(a.age, a.kind) < std::pair(b.age, b.kind);
    });
    for (const Action& action : actions_) {
      if (action.kind == Action::enter) entering_.push_back(action.window);
    }
  }

  void reach(size_t step) {
    while (next_ < actions_.size() && actions_[next_].due <= step) {
      const Action& action = actions_[next_++];
      if (action.kind == Action::enter) enter(*action.window);
      if (action.kind == Action::leave) action.window->leave();
      if (action.kind == Action::reduce) reducer_.send(action.bucket);
    }
  }

  void finish() {
    reach(SIZE_MAX);
    reducer_.finish();
    for (Member* member : deferred_) {
      member->extract_graph();
      member->has_deferred_reduction = true;
    }
  }

 private:
  /// The time that the pass spends in one call. This rank may have several that are equivalent for the other
  /// ranks.
  struct Window {
    void leave() {
      reopened.clear();
      pins.clear();
      calls.clear();
    }

    std::vector<Call> calls;
    std::optional<Gather> gather;
    std::deque<WeightPin> pins;
    std::deque<OpenCall> reopened;
  };

  struct Action {
    enum Kind : uint8_t { enter, leave, reduce };
    int64_t age;
    Kind kind;
    size_t due;  // It may run before this step, and a gather must.
    Window* window = nullptr;
    std::vector<Member*> bucket{};
  };

  void add_entry(const Entry& entry, int64_t age) {
    int64_t& agreed = ages_.try_emplace(entry, age).first->second;
    agreed = entry.read == Entry::kGradient ? std::max(agreed, age) : std::min(agreed, age);
  }

  void exchange() {
    struct Line {
      Entry entry;
      int64_t age;
    };
    std::string local;
    for (const auto& [entry, age] : ages_) {
      const Line line{entry, age};
      local.append(reinterpret_cast<const char*>(&line), sizeof line);
    }
    for (const std::string& remote : group_.exchange(local, "the start of backward")) {
      if (remote == local) continue;
      for (size_t at = 0; at + sizeof(Line) <= remote.size(); at += sizeof(Line)) {
        Line line{};
        std::memcpy(&line, remote.data() + at, sizeof line);
        add_entry(line.entry, line.age);
      }
    }
  }

  /// A call that only other ranks enter. They still need this rank's shards.
  Call repeat(const std::shared_ptr<Unit>& unit, const Entry& entry) const {
    const WeightRead weight_read{now_ - entry.read, entry.member, static_cast<DType>(entry.precision)};
    Call call{unit, weight_read, current_parts(*unit, weight_read.member, weight_read.precision)};
    for (const Part& part : call.parts) {
      check(part.member->changed_at < weight_read.time,
            "backward: another rank needs the forward-time value of {}, which has changed here since this "
            "rank's graph stopped depending on {}",
            part.member->name, unit->name);
    }
    return call;
  }

  void add_reductions(std::vector<std::pair<int64_t, Member*>>& gradients, const std::vector<int64_t>& ages) {
    // Within an age, later parameters tend to be done first.
    std::sort(gradients.begin(), gradients.end(), [](const auto& a, const auto& b) {
      return std::pair(a.first, -a.second->index) < std::pair(b.first, -b.second->index);
    });
    std::vector<Member*> members;
    members.reserve(gradients.size());
    for (const auto& gradient : gradients) members.push_back(gradient.second);
    if (group_.size() > 1 && get_state().is_accumulating.value_or(members[0]->unit.stage == 1)) {
      deferred_.insert(deferred_.end(), members.begin(), members.end());
      return;
    }
    size_t taken = 0;
    for (std::vector<Member*>& bucket : make_buckets(members)) {
      taken += bucket.size();
      const int64_t age = gradients[taken - 1].first;
      // A rank that adds nothing must not send sooner than the others, for a younger rule may be a collective.
      size_t due = first_step(ages, age);
      for (Member* member : bucket) due = std::max(due, complete_[member]);
      actions_.push_back({age, Action::reduce, due, nullptr, std::move(bucket)});
    }
  }

  void start_gathers(size_t end) {
    for (; started_ < std::min(end, entering_.size()); ++started_) {
      const Call& call = entering_[started_]->calls[0];
      const std::string& name =
          call.weight_read.member == kAllMembers ? call.unit->name : call.parts[0].member->name;
      entering_[started_]->gather.emplace(call.unit, call.parts, name + ", in backward");
    }
  }

  void enter(Window& window) {
    start_gathers(++entered_);
    const Arrays unsharded_values = window.gather->finish();
    window.gather.reset();
    for (const Call& call : window.calls) {
      window.pins.emplace_back(call.weights, unsharded_values);
      // If the pass is recorded, its ops may save the weights again, or tensors that are replayed from them.
      window.reopened.emplace_back(call, /*ticks=*/window.reopened.empty());
    }
    start_gathers(entered_ + window.calls[0].unit->prefetch);
  }

  ProcessGroup group_;
  int64_t now_;
  std::vector<std::shared_ptr<Unit>> units_;
  std::map<Entry, int64_t> ages_;
  std::map<Entry, std::vector<Call>> calls_;
  std::unordered_map<Member*, size_t> complete_;

  Reducer reducer_;
  std::deque<Window> windows_;
  std::vector<Window*> entering_;  // In order.
  std::vector<Action> actions_;
  std::vector<Member*> deferred_;
  size_t next_ = 0, entered_ = 0, started_ = 0;
};

class UnitListener final : public BackwardListener {
 public:
  static std::unique_ptr<BackwardListener> create(std::span<const BackwardStep> steps, bool stores) {
    return std::make_unique<UnitListener>(steps, stores);
  }

  UnitListener(std::span<const BackwardStep> steps, bool stores) {
    std::vector<int64_t> ages(steps.size());
    std::unordered_map<const Call*, int64_t> entered;
    std::vector<const Call*> calls;
    std::unordered_map<const Node*, size_t> last_use;
    const CallAnnotation* previous = nullptr;
    for (size_t i = 0; i < steps.size(); ++i) {
      if (i > 0) ages[i] = ages[i - 1];  // Outside calls, any age between the neighbours' is valid.
      if (!steps[i].runs_rule && !steps[i].stores_gradient) continue;
      const Node* node = steps[i].node.get();
      for (const Edge& input : node->inputs) {
        if (input.node && !input.node->op) last_use[input.node.get()] = i;
      }
      if (const auto* leaf = node->find_annotation<LeafAnnotation>()) {
        const size_t step = last_use.try_emplace(node, i).first->second;
        add_gradient(*leaf, step, ages[step]);
      } else if (const auto* op = node->find_annotation<CallAnnotation>(); op != nullptr && op != previous) {
        previous = op;
        ages[i] = std::max(ages[i], now_ - op->time);
        for (const std::shared_ptr<Call>& call : op->calls) {
          if (entered.try_emplace(call.get(), ages[i]).second) calls.push_back(call.get());
        }
      }
    }
    for (const Call* call : calls) {
      const Unit& unit = *call->unit;
      if (stores) get_schedule(unit, unit.group);  // Other ranks may have gradients for it.
      if (!call->parts.empty())
        get_schedule(unit, unit.sharded() ? unit.group : local_group_).add(*call, entered[call]);
    }
    for (const auto& entry : get_state().awaiting_models) {
      if (const auto model = entry.second.lock(); model && stores)
        get_schedule(*model->first, model->first->group);
    }
    std::sort(schedules_.begin(), schedules_.end(),
              [](const auto& a, const auto& b) { return a.first < b.first; });
    for (const auto& entry : schedules_) entry.second->agree(ages);
    if (stores) stop_awaiting();
  }

  void before_step(size_t index, const BackwardStep& /*step*/) override {
    for (const auto& entry : schedules_) entry.second->reach(index);
  }
  void finish() override {
    for (const auto& entry : schedules_) entry.second->finish();
  }
  bool has_work() const override {
    return std::any_of(schedules_.begin(), schedules_.end(),
                       [](const auto& entry) { return entry.second->has_work(); });
  }

 private:
  void stop_awaiting() {
    std::erase_if(get_state().awaiting_models, [&](const auto& entry) {
      const auto model = entry.second.lock();
      return !model || get_schedule(*model->first, model->first->group).has_work();
    });
    if (get_state().awaiting_models.empty()) required_listener_factory() = nullptr;
  }

  void add_gradient(const LeafAnnotation& annotation, size_t step, int64_t age) {
    const std::shared_ptr<Member> member = annotation.member.lock();
    if (member) get_schedule(member->unit, member->unit.group).add(*member, step, age);
  }

  Schedule& get_schedule(const Unit& unit, const ProcessGroup& requested) {
    const ProcessGroup& group = requested.size() > 1 ? requested : local_group_;
    auto found = std::find_if(schedules_.begin(), schedules_.end(),
                              [&](const auto& entry) { return entry.second->group() == group; });
    if (found == schedules_.end())
      found = schedules_.emplace(found, unit.id, std::make_unique<Schedule>(group, now_));
    found->first = std::min(found->first, unit.id);
    return *found->second;
  }

  const int64_t now_ = clock_now();
  const ProcessGroup local_group_;
  std::vector<std::pair<int64_t, std::unique_ptr<Schedule>>> schedules_;  // Each with its first unit's id.
};

}  // namespace

Accumulate::Accumulate(bool enabled) : Override(get_state().is_accumulating, enabled) {}

void await_backward(const std::shared_ptr<const ShardedModel>& model) {
  if (model->first->group.size() == 1) return;
  get_state().awaiting_models[model->first->id] = model;
  required_listener_factory() = &UnitListener::create;
}

BackwardListenerFactory UnitAnnotation::get_listener_factory() const { return &UnitListener::create; }

}  // namespace cairn::dist
