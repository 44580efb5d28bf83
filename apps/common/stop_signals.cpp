#include "apps/common/stop_signals.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <string_view>
#include <thread>

#include "apps/common/launcher.h"

namespace cairn::apps {
namespace {

std::atomic<bool> is_recording = false;
std::atomic<int> last_signal = 0;
std::mutex callback_mutex;
std::function<void()> stop_callback;

int get_proxy_exit_signal() { return SIGRTMIN; }

/// Delivers the signal to this thread under its disposition, which is to terminate or to ignore.
void raise_unblocked(int signal, const sigset_t& signals) {
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  std::raise(signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

/// A second Ctrl-C does not terminate the process, because it would often arrive during the save.
void receive_signals(sigset_t signals) {
  constexpr std::string_view kNotice = "\nStopping. Ctrl-\\ quits without saving.\n";
  int interrupt_count = 0;
  for (int signal = 0; sigwait(&signals, &signal) == 0;) {
    if (signal == get_proxy_exit_signal()) {
      if (last_signal == 0) std::raise(SIGKILL);
      monitor_other_ranks();
      continue;
    }
    if (!is_recording && last_signal == 0) {
      raise_unblocked(signal, signals);
      continue;
    }
    if (last_signal.exchange(signal) == 0) {
      if (is_launched_by_open_mpi()) setsid();
      const std::scoped_lock lock(callback_mutex);
      if (stop_callback) stop_callback();
    }
    if (signal == SIGINT && ++interrupt_count == 2) {
      [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, kNotice.data(), kNotice.size());
    }
  }
}

}  // namespace

void start_signal_thread() {
  sigset_t signals;
  sigemptyset(&signals);
  // Launchers forward SIGUSR1, and do not follow it with SIGKILL.
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) sigaddset(&signals, signal);
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // nohup ignores it.
  sigset_t received_signals = signals;
  if (is_launched_by_open_mpi()) sigaddset(&received_signals, get_proxy_exit_signal());
  pthread_sigmask(SIG_BLOCK, &received_signals, nullptr);
  if (is_launched_by_open_mpi()) fork_launcher_proxy(signals, get_proxy_exit_signal());
  std::thread(receive_signals, received_signals).detach();
}

StopSignalScope::StopSignalScope() { is_recording = true; }
StopSignalScope::~StopSignalScope() { is_recording = false; }

int get_stop_signal() { return last_signal; }

void set_stop_callback(std::function<void()> callback) {
  const std::scoped_lock lock(callback_mutex);
  stop_callback = std::move(callback);
}

}  // namespace cairn::apps
