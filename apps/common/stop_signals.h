// The signals that ask a run to save and stop: SIGINT, SIGTERM, SIGHUP and SIGUSR1.
//
// They have no handler. A handler's frame is pushed on the stack of whichever thread it interrupts, and a JIT
// kernel may have pointed the stack register into the heap. All threads block them, and one waits for them.
#pragma once

#include <functional>

namespace cairn::apps {

/// Call it before any other thread is created, since threads inherit the signal mask. The signals have their
/// default effect until a `StopSignalScope` is opened. Under mpirun it returns in a child process; see
/// launcher.h.
void start_signal_thread();

/// While one is alive, the signals are recorded and do not terminate the process.
class StopSignalScope {
 public:
  StopSignalScope();
  StopSignalScope(const StopSignalScope&) = delete;
  StopSignalScope& operator=(const StopSignalScope&) = delete;
  ~StopSignalScope();
};

/// The last signal that was recorded, or 0.
int get_stop_signal();

/// `callback` runs on the signal thread when the first signal is recorded, and must not throw. Once this
/// function has returned, the previous callback is not running.
void set_stop_callback(std::function<void()> callback);

}  // namespace cairn::apps
