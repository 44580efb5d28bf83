// Blocking asynchronous signals. Those that a faulting instruction raises, such as SIGSEGV, stay unblocked.
#pragma once

#include <csignal>

namespace cairn::cpu {

/// Blocks them in the calling thread. A signal that arrives meanwhile is delivered when the scope ends.
class BlockedSignals {
 public:
  BlockedSignals();
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals();

 private:
  sigset_t previous_mask_{};
};

/// Blocks them permanently in the other threads of the calling thread's OpenMP team. OpenMP replaces those
/// threads when the team's size changes, so call this before each use of the team.
void block_signals_in_workers();

}  // namespace cairn::cpu
