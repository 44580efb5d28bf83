#include "cairn/tensor/thread_context.h"

#include <pthread.h>

#include <mutex>
#include <utility>

#include "cairn/tensor/error.h"

namespace cairn {
namespace {

/// The destructor of a key runs after those of thread-local objects, and not at all when the process exits. It
/// runs again if destroying one state creates another.
pthread_key_t create_cleanup_key() {
  pthread_key_t key{};
  const int error = pthread_key_create(&key, [](void* context) {
    for (ThreadContext::Slot& slot : static_cast<ThreadContext*>(context)->slots) {
      if (void* state = std::exchange(slot.state, nullptr)) slot.destroy(state);
    }
  });
  check(error == 0, "ThreadContext: pthread_key_create failed with error {}", error);
  return key;
}

void assign_slot_index(std::atomic<size_t>& index) {
  static constinit std::mutex mutex;
  static size_t last_index = 0;
  const std::scoped_lock lock(mutex);
  if (index != 0) return;
  check(last_index + 1 < ThreadContext::kSlotCount, "ThreadContext: all {} slots are in use", last_index);
  index = ++last_index;
}

}  // namespace

void* ThreadContext::create_state(std::atomic<size_t>& index, void* (*create)(), void (*destroy)(void*)) {
  static const pthread_key_t cleanup_key = create_cleanup_key();
  assign_slot_index(index);
  pthread_setspecific(cleanup_key, this);
  slots[index] = {create(), destroy};
  return slots[index].state;
}

}  // namespace cairn
