#include "cairn/dist/detail/unit_calls.h"

#include <algorithm>

namespace cairn::dist {
namespace {

std::vector<std::shared_ptr<Call>>& open_calls() {
  return get_thread_state<std::vector<std::shared_ptr<Call>>>();
}

void update_annotation() {
  current_annotation() =
      open_calls().empty() ? nullptr : std::make_shared<CallAnnotation>(clock_now(), open_calls());
}

int64_t tick() {
  const int64_t now = clock_tick();
  update_annotation();
  return now;
}

void count_call(const Call& call, int change) {
  for (const std::weak_ptr<Weight>& weak : call.weights) {
    if (const std::shared_ptr<Weight> weight = weak.lock()) weight->calls += change;
  }
}

void end_call(const std::shared_ptr<Call>& call) {
  call->ended = true;
  count_call(*call, -1);
  std::erase(open_calls(), call);
  update_annotation();
}

/// Null outside checkpoint regions.
const CheckpointRegion* outermost_region() {
  return modes().recorder != nullptr ? CheckpointRegion::find_outermost(modes().recorder->region().get())
                                     : nullptr;
}

/// A region records ops even under `NoGrad`.
bool is_recorded() { return grad_enabled() || outermost_region() != nullptr; }

/// What a call of `unit` has to fetch.
Parts parts_to_gather(Unit& unit, DType precision) {
  Parts parts = current_parts(unit, kAllMembers, precision);
  std::erase_if(parts, [](const Part& part) {
    return part.member->get_cached(part.dtype).defined() ||
           part.member->get_cached(part.member->type.dtype).defined();
  });
  return parts;
}

/// The sources for one read.
struct Sources {
  /// It ticks the clock. If an open call has these very parts, as when a region repeats a unit, they are that
  /// call's, so that backward needs one copy of the weights however often they were read.
  explicit Sources(const Parts& parts) : time(tick()) {
    const auto open = std::find_if(open_calls().begin(), open_calls().end(),
                                   [&](const auto& call) { return call->parts == parts; });
    covered = open != open_calls().end();
    for (size_t i = 0; i < parts.size(); ++i) {
      std::shared_ptr<Weight> weight = covered ? (*open)->weights[i].lock() : nullptr;
      if (!weight) {
        weight = std::make_shared<Weight>(parts[i], time);
        weight->calls = covered ? 1 : 0;
        if (covered) (*open)->weights[i] = weight;
      }
      weights.push_back(std::move(weight));
    }
  }

  int64_t time;
  bool covered;
  std::vector<std::shared_ptr<Weight>> weights;
};

struct Visit {
  std::weak_ptr<Unit> unit;
  DType precision;
};

/// Lasts for the outermost call, and gathers the units that followed the running one last time. Ranks that make
/// the same calls make the same predictions.
class GatherPrefetcher {
 public:
  GatherPrefetcher(std::vector<Visit>& last, int rank)
      : last_(last), salted_(random_salt(), random_salt() ^ get_rank_salt(rank)) {}

  Arrays gather(const std::shared_ptr<Unit>& unit, const Parts& parts, DType precision) {
    seen_.push_back({unit, precision});
    const auto is_this = [&](const Visit& visit) { return visit.unit.lock() == unit; };
    const auto found = std::find_if(last_.begin() + next_, last_.end(), is_this);
    const bool is_predicted =
        found == last_.begin() + next_ && !prefetched_.empty() && prefetched_.front().parts() == parts;
    if (!is_predicted) {
      prefetched_.clear();
      prefetched_.emplace_back(unit, parts, unit->name);
    }
    Arrays unsharded_values = prefetched_.front().finish();
    prefetched_.pop_front();
    follows_trace_ = found != last_.end();
    if (follows_trace_) next_ = found - last_.begin() + 1;
    return unsharded_values;
  }

  void prefetch(const Unit& running) {
    while (follows_trace_ && std::ssize(prefetched_) < std::min(running.prefetch, std::ssize(last_) - next_)) {
      const Visit& visit = last_[next_ + prefetched_.size()];
      const std::shared_ptr<Unit> unit = visit.unit.lock();
      if (!unit) return;
      // Naming the caller makes ranks that have diverged disagree immediately.
      prefetched_.emplace_back(unit, parts_to_gather(*unit, visit.precision),
                               fmt::format("{}, prefetched in {}", unit->name, running.name));
    }
  }

  void finish() { last_ = std::move(seen_); }
  /// After an error, the pending gathers may be in any state.
  void cancel() { prefetched_.clear(); }

 private:
  std::vector<Visit>& last_;
  std::vector<Visit> seen_;
  int64_t next_ = 0;  // In `last_`.
  bool follows_trace_ = false;
  std::deque<Gather> prefetched_;  // For `next_` and those after it.
  Override<uint64_t> salted_;
};

GatherPrefetcher*& get_prefetcher() { return get_thread_state<GatherPrefetcher*>(); }

class ModuleCall final : public Scope {
 public:
  ModuleCall(const std::shared_ptr<Unit>& unit, std::vector<Visit>& last, int rank) {
    if (get_prefetcher() == nullptr) outermost_.emplace(get_prefetcher(), &own_.emplace(last, rank));
    if (!unit) return;
    const DType precision = modes().autocast.value_or(DType::f32);
    Call call{.unit = unit, .weight_read = {.time = 0, .member = kAllMembers, .precision = precision}};
    if (!unit->in_place()) {
      try {
        fetch(call);
        get_prefetcher()->prefetch(*unit);
      } catch (...) {
        get_prefetcher()->cancel();
        throw;
      }
    }
    open_.emplace(std::move(call), /*ticks=*/true);
  }

  ~ModuleCall() override {
    if (own_ && std::uncaught_exceptions() == exceptions_) own_->finish();
  }

 private:
  void fetch(Call& call) {
    Unit& unit = *call.unit;
    Parts parts = parts_to_gather(unit, call.weight_read.precision);
    Arrays unsharded_values = get_prefetcher()->gather(call.unit, parts, call.weight_read.precision);
    if (unit.caches()) {
      for (size_t i = 0; i < parts.size(); ++i) parts[i].member->set_cached(std::move(unsharded_values[i]));
      return;
    }
    Sources sources(parts);
    weights_ = std::move(sources.weights);
    std::vector<std::weak_ptr<Weight>> watched(weights_.begin(), weights_.end());
    pin_.emplace(watched, unsharded_values);
    running_.emplace(unit.running, &weights_);
    if (sources.covered) return;
    call.weight_read.time = sources.time;
    call.parts = std::move(parts);
    call.weights = std::move(watched);
  }

  int exceptions_ = std::uncaught_exceptions();
  std::optional<GatherPrefetcher> own_;
  std::optional<Override<GatherPrefetcher*>> outermost_;
  std::vector<std::shared_ptr<Weight>> weights_;
  std::optional<WeightPin> pin_;
  std::optional<Override<const std::vector<std::shared_ptr<Weight>>*>> running_;
  std::optional<OpenCall> open_;
};

}  // namespace

Weight::Weight(Part of, int64_t read_at)
    : unit(of.member->unit.shared_from_this()), part(std::move(of)), time(read_at) {}

std::shared_ptr<Storage> Weight::fetch() {
  if (unsharded) return unsharded;
  check(!unit->sharded(),
        "{} is needed outside the call of {} that read it, where the other ranks do not gather it; a backward "
        "rule must not expose a tensor that it saved",
        part.member->name, unit->name);
  return Gather(unit, {part}, {}).finish()[0].storage();
}

std::unique_ptr<Scope> Weight::use() {
  if (calls > 0 || !is_recorded()) return nullptr;
  const WeightRead weight_read{time, part.member->index, get_autocast_dtype(*part.member, part.dtype)};
  return std::make_unique<OpenCall>(Call{unit, weight_read, {part}, {weak_from_this()}}, /*ticks=*/false);
}

WeightPin::WeightPin(std::vector<std::weak_ptr<Weight>> weights, const Arrays& unsharded_values)
    : weights_(std::move(weights)) {
  for (size_t i = 0; i < weights_.size(); ++i) {
    const std::shared_ptr<Weight> weight = weights_[i].lock();
    if (weight && weight->pin_count++ == 0) weight->unsharded = unsharded_values[i].storage();
  }
}

WeightPin::~WeightPin() {
  for (const std::weak_ptr<Weight>& weak : weights_) {
    if (const std::shared_ptr<Weight> weight = weak.lock(); weight && --weight->pin_count == 0)
      weight->unsharded.reset();
  }
}

OpenCall::OpenCall(Call call, bool ticks) : ticks_(ticks) {
  if (!is_recorded()) return;
  call.begin = ticks ? clock_tick() : clock_now();
  open(std::make_shared<Call>(std::move(call)));
}

void OpenCall::open(std::shared_ptr<Call> call) {
  call_ = std::move(call);
  call_->ended = false;
  count_call(*call_, 1);
  open_calls().push_back(call_);
  update_annotation();
}

OpenCall::~OpenCall() {
  if (!call_) return;
  if (ticks_) tick();
  if (const CheckpointRegion* region = call_->parts.empty() ? nullptr : outermost_region()) {
    region->on_close.emplace_back([call = call_] { end_call(call); });
  } else {
    end_call(call_);
  }
}

bool CallAnnotation::has_ended() const {
  return std::any_of(calls.begin(), calls.end(),
                     [](const auto& call) { return call->ended && !call->parts.empty(); });
}

std::unique_ptr<Scope> CallAnnotation::resume() const {
  struct Resumed : Scope {
    std::deque<OpenCall> calls;
  };
  auto resumed = std::make_unique<Resumed>();
  for (const std::shared_ptr<Call>& call : calls) {
    if (call->ended && !call->parts.empty()) resumed->calls.emplace_back(call);
  }
  return resumed;
}

DType get_autocast_dtype(const Member& member, DType requested) {
  return requested == member.type.dtype ? DType::f32 : requested;
}

Tensor read_streamed(Member& member, DType requested) {
  Unit& unit = member.unit;
  if (unit.running != nullptr) {
    const std::shared_ptr<Weight>& weight = (*unit.running)[member.index];
    const Part& part = weight->part;
    if (part.version == member.version && (part.dtype == requested || part.dtype == member.type.dtype))
      return Tensor(Array(weight->unsharded, Layout::contiguous(member.type.shape)), {}, weight);
  }
  Gather gather(unit.shared_from_this(),
                current_parts(unit, member.index, get_autocast_dtype(member, requested)), member.name);
  return Tensor(gather.finish()[0], {}, Sources(gather.parts()).weights[0]);
}

nn::Module::ScopeFactory unit_scope(std::shared_ptr<Unit> unit, std::shared_ptr<const ShardedModel> model,
                                    int rank) {
  return [unit = std::move(unit), model = std::move(model), rank,
          last = std::make_shared<std::vector<Visit>>()]() -> std::unique_ptr<Scope> {
    if (!unit && get_prefetcher() != nullptr) return nullptr;
    // No backward pass need ever reach a frozen model, such as a teacher, so waiting for one would never end.
    if (grad_enabled() && std::ranges::any_of(model->parameters, &Parameter::requires_grad))
      await_backward(model);
    return std::make_unique<ModuleCall>(unit, *last, rank);
  };
}

}  // namespace cairn::dist
