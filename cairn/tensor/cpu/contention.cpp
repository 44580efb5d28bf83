#include "cairn/tensor/cpu/contention.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <system_error>
#include <thread>
#include <utility>

#include "cairn/tensor/cpu/signal_mask.h"

namespace cairn::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A thread that shares a CPU with a busy process waits half of the time. A few lost time slices stay below the
// threshold, since sleeping costs more than they do.
constexpr Clock::duration kSampleInterval = 50ms;
constexpr double kMaxWaitFraction = 0.35;
// Contention is measured only while threads spin, so each suspension ends in a slow interval. Doubling the
// duration makes those rare under lasting contention, and keeps the cost of a short burst low.
constexpr Clock::duration kMinSuspension = 200ms, kMaxSuspension = 3200ms;

const int initial_cpu_count = omp_get_num_procs();  // The runtime compares with the count at start-up.
std::atomic<bool> spinning_suspended = false;

/// The fraction of the time since its last call that this thread was runnable but not running.
double measure_wait_fraction(Clock::time_point interval_start) {
  static thread_local int64_t previous_wait_ns = 0;
  int64_t run_ns = 0, wait_ns = 0;
  if (!(std::ifstream("/proc/thread-self/schedstat") >> run_ns >> wait_ns)) return 0;
  const std::chrono::duration<double, std::nano> waited(wait_ns - std::exchange(previous_wait_ns, wait_ns));
  return waited / (Clock::now() - interval_start);
}

double measure_team_wait_fraction(Clock::time_point interval_start) {
  double fraction = 0;
#pragma omp parallel reduction(max : fraction)
  fraction = measure_wait_fraction(interval_start);
  return fraction;
}

void suspend_spinning(Clock::duration duration, int working_team_size) {
  if (spinning_suspended.exchange(true)) return;
  // The runtime counts one thread, plus the workers of each team.
  const int team_size = std::max(2, std::max(initial_cpu_count, omp_get_num_procs()) - working_team_size + 2);
  const BlockedSignals blocked;  // The new threads inherit the mask, so they take no signal from the program.
  try {
    std::thread([duration, team_size] {
#pragma omp parallel num_threads(team_size)
      std::this_thread::sleep_for(duration);
      spinning_suspended = false;
    }).detach();
  } catch (const std::system_error&) {  // At the limit of threads, the kernels still work, with spinning.
    spinning_suspended = false;
  }
}

/// The state of one thread that runs kernels.
class ContentionMonitor {
 public:
  void poll() {
    if (spinning_suspended) {
      has_baseline_ = false;
      return;
    }
    if (has_baseline_ && Clock::now() - interval_start_ < kSampleInterval) return;
    const bool contended = measure_team_wait_fraction(interval_start_) > kMaxWaitFraction;
    interval_start_ = Clock::now();
    if (!std::exchange(has_baseline_, true)) return;
    if (contended) suspend_spinning(suspension_, omp_get_max_threads());
    suspension_ = std::clamp(contended ? 2 * suspension_ : suspension_ / 2, kMinSuspension, kMaxSuspension);
  }

 private:
  bool has_baseline_ = false;
  Clock::time_point interval_start_;
  Clock::duration suspension_ = kMinSuspension;
};

}  // namespace

void adapt_to_contention() {
  static const bool policy_is_set = std::getenv("OMP_WAIT_POLICY") != nullptr ||
                                    std::getenv("GOMP_SPINCOUNT") != nullptr ||
                                    std::getenv("KMP_BLOCKTIME") != nullptr;
  if (policy_is_set || omp_get_max_threads() == 1 || omp_in_parallel() != 0) return;
  static thread_local ContentionMonitor monitor;
  monitor.poll();
}

}  // namespace cairn::cpu
