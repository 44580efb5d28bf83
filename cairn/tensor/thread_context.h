// The thread-local state of the library. Only the CPU back end has other thread-local variables, for its
// caches.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace cairn {

class Observer;

/// It has no destructor, so the destructors of static and thread-local objects can still use it.
struct ThreadContext {
  /// The state of one type; see `get_thread_state`.
  struct Slot {
    void* state = nullptr;
    void (*destroy)(void* state) = nullptr;
  };
  static constexpr size_t kSlotCount = 32;

  /// Stores a value-initialized state in the slot at `index`, which it assigns first if that is 0. The state is
  /// destroyed when the thread exits.
  void* create_state(std::atomic<size_t>& index, void* (*create)(), void (*destroy)(void*));

  Observer* first_observer = nullptr;
  std::array<Slot, kSlotCount> slots{};  ///< Slot 0 stays empty.
};

/// It is exported so that a program and the shared library use the same object, whatever their compiler flags.
[[gnu::visibility("default")]] inline ThreadContext& get_thread_context() {
  static thread_local constinit ThreadContext context;
  return context;
}

/// The calling thread's instance of `State`, through which a higher layer adds its state to the context.
template <class State>
[[gnu::visibility("default")]] State& get_thread_state() {
  static std::atomic<size_t> index{0};
  ThreadContext& context = get_thread_context();
  void* state = context.slots[index.load(std::memory_order_relaxed)].state;
  if (state == nullptr) [[unlikely]] {
    state = context.create_state(
        index, []() -> void* { return new State(); }, [](void* old) { delete static_cast<State*>(old); });
  }
  return *static_cast<State*>(state);
}

}  // namespace cairn
