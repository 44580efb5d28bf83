#include "cairn/tensor/cpu/parallel.h"

#include <omp.h>

#include <cstdlib>
#include <exception>
#include <utility>

#include "cairn/tensor/cpu/contention.h"
#include "cairn/tensor/resources.h"

namespace cairn {
namespace {

thread_local bool thread_count_initialized = false;

/// OpenMP's default is the size of the affinity mask, which ignores a CPU quota.
void limit_default_thread_count() {
  static const std::optional<int> quota = read_cgroup_limits().cpu_count;
  const bool is_default =
      std::getenv("OMP_NUM_THREADS") == nullptr && omp_get_max_threads() == omp_get_num_procs();
  if (is_default && quota) omp_set_num_threads(std::min(*quota, omp_get_max_threads()));
}

}  // namespace

int num_threads() {
  if (!std::exchange(thread_count_initialized, true)) limit_default_thread_count();
  return omp_get_max_threads();
}

void set_num_threads(int count) {
  constexpr int kMaxThreads = 4096;
  check(1 <= count && count <= kMaxThreads, "set_num_threads: the count must be from 1 to {}, not {}",
        kMaxThreads, count);
  thread_count_initialized = true;
  omp_set_num_threads(count);
}

namespace cpu {

int choose_worker_count(int64_t count, int64_t cost) {
  constexpr int64_t kMinWork = int64_t{1} << 14;  // Less is done before another thread could start on it.
  const int64_t useful = std::min(count, count * std::max<int64_t>(cost, 1) / kMinWork);
  return useful <= 1 ? 1 : static_cast<int>(std::min<int64_t>(useful, num_threads()));
}

void run_workers(int workers, void (*body)(const void* context, int worker), const void* context) {
  adapt_to_contention();
  std::exception_ptr error;
  int failed = workers;
  // Always the whole team: OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(static)
  for (int worker = 0; worker < workers; ++worker) {
    try {
      body(context, worker);
    } catch (...) {
#pragma omp critical(cairn_worker_error)
      if (worker < failed) {
        failed = worker;
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace cpu
}  // namespace cairn
