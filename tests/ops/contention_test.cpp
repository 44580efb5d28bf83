// The CPU kernels beside a busy thread.
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <thread>

#include "cairn/autograd/ops.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

int64_t count_voluntary_context_switches() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_nvcsw;
}

/// Exits with 0 once the team sleeps between kernels, and with 2 if a result changes.
void compute_until_threads_sleep() {
  alarm(60);  // The timeout.
  cpu_set_t one_cpu;
  CPU_ZERO(&one_cpu);
  CPU_SET(sched_getcpu(), &one_cpu);
  sched_setaffinity(0, sizeof one_cpu, &one_cpu);
  set_num_threads(2);
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
    }
  });
  const Tensor x = randn({128, 512}), expected = softmax(linear(x, x));
  constexpr int kBatchSize = 8;
  for (int64_t sleep_count = 0; sleep_count < 2 * kBatchSize;) {
    const int64_t initial_count = count_voluntary_context_switches();
    for (int i = 0; i < kBatchSize; ++i) {
      if (!equal(softmax(linear(x, x)), expected)) _exit(2);
    }
    sleep_count = count_voluntary_context_switches() - initial_count;
  }
  _exit(0);
}

TEST(Contention, ThreadsStopSpinningAndResultsStayTheSame) {
  if (!std::filesystem::exists("/proc/thread-self/schedstat")) GTEST_SKIP() << "no scheduler statistics";
  // This style starts a new process, in which OpenMP reads its wait policy again.
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const char* variable = std::getenv("OMP_WAIT_POLICY");
  const std::string wait_policy = variable != nullptr ? variable : "";
  unsetenv("OMP_WAIT_POLICY");
  EXPECT_EXIT(compute_until_threads_sleep(), testing::ExitedWithCode(0), "");
  if (!wait_policy.empty()) setenv("OMP_WAIT_POLICY", wait_policy.c_str(), 1);
}

}  // namespace
}  // namespace cairn::test
