#include "cairn/autograd/detail/backward_listener.h"

#include <algorithm>

namespace cairn {
namespace {

/// Keeps one scope open for each checkpoint region around the current node, so that a recorded pass has the
/// regions of the forward pass.
class RegionListener final : public BackwardListener {
 public:
  ~RegionListener() override { enter(nullptr); }

  void before_step(size_t /*index*/, const BackwardStep& step) override {
    if (step.node->op) enter(step.node->region.get());
  }

 private:
  void enter(const CheckpointRegion* region) {
    std::vector<const CheckpointRegion*> path;
    for (; region != nullptr; region = region->parent.get()) path.insert(path.begin(), region);
    while (open_.size() > path.size() || (!open_.empty() && open_.back().first != path[open_.size() - 1])) {
      open_.pop_back();
    }
    for (size_t i = open_.size(); i < path.size(); ++i) open_.emplace_back(path[i], path[i]->reopen());
  }

  std::vector<std::pair<const CheckpointRegion*, std::unique_ptr<Scope>>> open_;
};

}  // namespace

bool add_backward_listener(std::unique_ptr<BackwardListener> listener) {
  BackwardListeners* listeners = get_thread_state<BackwardListeners*>();
  if (listeners != nullptr) listeners->add(std::move(listener));
  return listeners != nullptr;
}

BackwardListenerFactory& required_listener_factory() { return get_thread_state<BackwardListenerFactory>(); }

BackwardListeners::BackwardListeners() : innermost_(get_thread_state<BackwardListeners*>(), this) {}

BackwardListeners::~BackwardListeners() {
  while (!listeners_.empty()) listeners_.pop_back();
}

void BackwardListeners::start(std::span<const BackwardStep> steps, bool stores_gradients) {
  std::vector<BackwardListenerFactory> factories;
  const auto add_factory = [&](BackwardListenerFactory factory) {
    if (factory != nullptr && std::find(factories.begin(), factories.end(), factory) == factories.end())
      factories.push_back(factory);
  };
  if (stores_gradients) add_factory(required_listener_factory());
  for (const BackwardStep& step : steps) {
    if (!step.runs_rule && !step.stores_gradient) continue;
    for (const auto& annotation : step.node->annotations) add_factory(annotation->get_listener_factory());
  }
  for (const BackwardListenerFactory factory : factories) add(factory(steps, stores_gradients));
  if (grad_enabled()) add(std::make_unique<RegionListener>());
}

void BackwardListeners::before_step(size_t index, const BackwardStep& step) {
  // By index, here and below, because a listener may add another.
  for (size_t i = 0; i < listeners_.size(); ++i) listeners_[i]->before_step(index, step);
}

void BackwardListeners::finish() {
  for (size_t i = 0; i < listeners_.size(); ++i) listeners_[i]->finish();
}

bool BackwardListeners::has_work() const {
  return std::any_of(listeners_.begin(), listeners_.end(), std::mem_fn(&BackwardListener::has_work));
}

}  // namespace cairn
