#include "cairn/tensor/random.h"

#include <unistd.h>

#include <optional>

#include "cairn/tensor/thread_context.h"

namespace cairn {
namespace {

// Threads share a generator by default: with one each, all workers would draw the same numbers and ignore the
// program's seed.
constinit Generator shared_generator;

struct RandomState {
  std::optional<Generator> claimed_generator;
  uint64_t salt = 0;
};

}  // namespace

Generator& default_generator() {
  auto& claimed = get_thread_state<RandomState>().claimed_generator;
  return claimed ? *claimed : shared_generator;
}

Generator& claim_default_generator() {
  auto& claimed = get_thread_state<RandomState>().claimed_generator;
  if (!claimed && gettid() != getpid()) claimed.emplace().set_state(shared_generator.state());
  return default_generator();
}

uint64_t& random_salt() { return get_thread_state<RandomState>().salt; }

RandomKey next_key(Generator* generator) {
  if (generator != nullptr) return generator->next();
  const RandomKey key = default_generator().next();
  return {key.seed ^ random_salt(), key.offset};
}

}  // namespace cairn
