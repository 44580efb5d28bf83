// The interface through which reports and traces observe a thread's work.
//
// Every layer reports its events to the thread's observers, which costs one test of a thread-local pointer when
// there are none. Observers are separate from the modes because they must also see what happens inside an op or
// a hook. An observer owns no storage and runs no op, so it changes no result, reuse or byte count.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "cairn/tensor/array.h"
#include "cairn/tensor/thread_context.h"

namespace cairn {

/// An interval of a thread's work. Activities nest.
struct Activity {
  enum class Kind : uint8_t {
    op,        ///< One run of an op's `forward`, in any phase. `subject` is the op.
    rule,      ///< An op's backward rule. `subject` is the op.
    backward,  ///< An entire backward pass.
    module,    ///< A call of the module `subject`, inside any scopes that it opens. `name` is its type.
    region,    ///< An open checkpoint region.
    wait,      ///< Waiting for a copy to or from an offload store.
  };

  Kind kind = Kind::op;
  std::string_view name{};
  const void* subject = nullptr;
};

/// Receives the events of the thread that constructed it. Arguments are valid only during the call.
class Observer {
 public:
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() { stop_observing(); }

  // These three come after the allocator has counted the change.
  virtual void allocated(const Storage& /*storage*/) {}
  /// It has a new category, or a new id because it is about to be overwritten.
  virtual void changed(const Storage& /*storage*/, uint64_t /*old_id*/, MemoryCategory /*old_category*/) {}
  virtual void freed(uint64_t /*id*/, Device /*device*/, int64_t /*bytes*/, MemoryCategory /*category*/) {}

  virtual void entered(const Activity& /*activity*/) {}
  /// Ends the innermost activity, which may have begun before this observer did.
  virtual void left() {}
  /// The results of the running op: new memory, reused memory or views.
  virtual void produced(std::span<const Array> /*outputs*/) {}

  /// The backward rule of `op` needs this array for the lifetime of `source`. If its memory is freed earlier,
  /// a policy has dropped it.
  virtual void saved(const Array& /*array*/, std::string_view /*op*/, const std::weak_ptr<void>& /*source*/) {}
  /// The same, for an array that a region needs in order to replay.
  virtual void saved_boundary(const Array& /*array*/, const std::weak_ptr<void>& /*source*/) {}
  /// A copy to an offload store has started.
  virtual void offloaded(const Storage& /*storage*/) {}
  /// `storage` again has the contents that were known as `id`: from a store, or from the op that just ran.
  virtual void read_back(uint64_t /*id*/, const Storage& /*storage*/) {}
  virtual void replayed(uint64_t /*id*/, const Storage& /*storage*/) {}

  /// An optimizer keeps `buffer` for the parameter with this `Parameter::id`.
  virtual void updated(const void* /*parameter*/, std::string_view /*name*/, const Array& /*buffer*/) {}
  /// The parameter gets a new value, while a live graph or a tensor still references `old`.
  virtual void superseded(const void* /*parameter*/, const Array& /*old*/) {}

  static bool any() { return get_thread_context().first_observer != nullptr; }
  /// Sends an event to every observer: `Observer::notify(&Observer::offloaded, storage)`.
  template <class Event, class... Args>
  static void notify(Event event, const Args&... args) {
    for (Observer* observer = get_thread_context().first_observer; observer != nullptr;
         observer = observer->next_)
      [[unlikely]] (observer->*event)(args...);
  }

 protected:
  Observer() : next_(std::exchange(get_thread_context().first_observer, this)) {}
  void stop_observing() {
    Observer** link = &get_thread_context().first_observer;
    while (*link != nullptr && *link != this) link = &(*link)->next_;
    if (*link == this) *link = next_;
  }

 private:
  Observer* next_;
};

/// Announces an activity that lasts as long as this object.
class Observed {
 public:
  [[nodiscard]] explicit Observed(const Activity& activity) { Observer::notify(&Observer::entered, activity); }
  /// An activity of anything with a `name()`, which is called only if there is an observer.
  template <class Subject>
  [[nodiscard]] Observed(Activity::Kind kind, const Subject& subject) {
    if (Observer::any()) Observer::notify(&Observer::entered, Activity{kind, subject.name(), &subject});
  }
  Observed(const Observed&) = delete;
  Observed& operator=(const Observed&) = delete;
  ~Observed() { Observer::notify(&Observer::left); }
};

}  // namespace cairn
