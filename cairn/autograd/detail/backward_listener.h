// The one interface through which other layers take part in a backward pass: sharding gathers weights and
// reduces gradients, checkpoint regions reopen, and offloading cancels its prefetches.
#pragma once

#include "cairn/autograd/detail/backward_step.h"

namespace cairn {

/// Belongs to one pass, which destroys it last: after removing its stored gradients, if it has failed.
class BackwardListener {
 public:
  /// The pass has ended. If `finish` was not called, it has failed.
  virtual ~BackwardListener() = default;
  /// All steps before `step`, which is at `index`, are done.
  virtual void before_step(size_t /*index*/, const BackwardStep& /*step*/) {}
  /// All steps are done.
  virtual void finish() {}
  /// Whether the pass has work for this listener, on this rank or another.
  virtual bool has_work() const { return false; }
};

/// Adds `listener` to the innermost pass on this thread. Returns false if no pass is running.
bool add_backward_listener(std::unique_ptr<BackwardListener> listener);

/// If not null, each pass on this thread that stores gradients gets this listener, even if it visits no
/// annotated node: the losses of other ranks may depend on a model that this rank's loss does not.
BackwardListenerFactory& required_listener_factory();

/// The listeners of one pass.
class BackwardListeners {
 public:
  BackwardListeners();
  ~BackwardListeners();

  /// Creates one listener from each distinct factory that the annotations of the visited nodes name.
  void start(std::span<const BackwardStep> steps, bool stores_gradients);
  void add(std::unique_ptr<BackwardListener> listener) { listeners_.push_back(std::move(listener)); }

  void before_step(size_t index, const BackwardStep& step);
  void finish();
  bool has_work() const;

 private:
  Override<BackwardListeners*> innermost_;
  std::vector<std::unique_ptr<BackwardListener>> listeners_;
};

}  // namespace cairn
