// The modes that decide what running an op also does. Each belongs to one thread and is set by a scope.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "cairn/tensor/dtype.h"
#include "cairn/tensor/thread_context.h"

namespace cairn {

class Profiler;
class Recorder;
class SavedTensorPolicy;

/// A base for objects that have an effect from construction to destruction. Scopes end in reverse order.
class Scope {
 public:
  Scope() = default;
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  virtual ~Scope() = default;
};

/// Gives a variable another value for the duration of a scope.
template <class T>
class Override : public Scope {
 public:
  [[nodiscard]] Override(T& variable, T value)
      : variable_(variable), outer_(std::exchange(variable, std::move(value))) {}
  ~Override() override { variable_ = std::move(outer_); }
  const T& outer() const { return outer_; }

 private:
  T& variable_;
  T outer_;
};

enum class Phase : uint8_t { forward, backward, replay };

/// It is exported so that a program and the shared library use the same slot of the thread context.
struct [[gnu::visibility("default")]] Modes {
  bool grad_enabled = true;
  std::optional<DType> autocast{};
  Phase phase = Phase::forward;
  SavedTensorPolicy* policy = nullptr;
  Recorder* recorder = nullptr;
  Profiler* profiler = nullptr;
};

/// The calling thread's modes.
inline Modes& modes() { return get_thread_state<Modes>(); }

inline bool grad_enabled() { return modes().grad_enabled; }

/// Turns the recording of the graph on or off.
class GradMode : public Override<bool> {
 public:
  [[nodiscard]] explicit GradMode(bool enabled) : Override(modes().grad_enabled, enabled) {}
};

/// While one is alive, this thread's ops record no graph and save nothing.
class NoGrad : public GradMode {
 public:
  [[nodiscard]] NoGrad() : GradMode(false) {}
};

/// For ops that are not part of the model, such as a hook's. They have no graph, are not autocast, and are
/// unknown to regions and budgets. A profiler still counts them, under `phase`.
class Unrecorded : public Override<Modes> {
 public:
  [[nodiscard]] explicit Unrecorded(Phase phase = modes().phase)
      : Override(modes(), {.grad_enabled = false, .phase = phase, .profiler = modes().profiler}) {}
};

}  // namespace cairn
