// A program's signal handlers may run at any time during the CPU kernels.
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "cairn/autograd/ops.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

std::atomic<uintptr_t> main_frame_address = 0;
std::atomic<int> handler_call_count = 0;

/// Exits if its frame is not on a stack. glibc stores a secondary thread's descriptor at the top of its stack.
void check_handler_stack(int /*signal*/) {
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  const uintptr_t stack_top = syscall(SYS_gettid) == getpid() ? main_frame_address.load() : pthread_self();
  constexpr uintptr_t kMaxStackUse = 4 << 20;
  if (stack_top - frame > kMaxStackUse) _exit(2);
  ++handler_call_count;
}

void signal_all_threads(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task"))
      syscall(SYS_tgkill, getpid(), std::stoi(task.path().filename()), SIGUSR1);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

/// Exits with 0 if every handler ran on a stack and every result is unchanged.
void multiply_under_signals() {
  // oneDNN moves the stack register into the heap for an inner dimension above about 250.
  const Tensor a = randn({96, 1024}), b = randn({1024, 96});
  const Tensor images = randn({2, 48, 12, 12}), filters = randn({48, 24, 3, 3});
  const auto compute = [&] {
    return Tensors{matmul(a, b), linear(a, a), matmul(b.transpose(), b),
                   conv2d(images, filters, {}, {.dilation = 2, .groups = 2})};
  };
  main_frame_address = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  std::signal(SIGUSR1, check_handler_stack);
  const std::jthread sender(signal_all_threads);
  for (const int thread_count : {1, 3, 2, 3}) {  // A larger team has new threads.
    set_num_threads(thread_count);
    const Tensors expected = compute();
    const int initial_call_count = handler_call_count;
    for (int i = 0; i < 10 || handler_call_count < initial_call_count + 50; ++i) {
      if (!std::ranges::equal(compute(), expected, [](auto& x, auto& y) { return equal(x, y); })) _exit(3);
    }
  }
  sigset_t mask;
  pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  _exit(sigismember(&mask, SIGUSR1) == 0 ? 0 : 4);
}

TEST(Signals, HandlersNeverRunOnTheHeapDuringProducts) {
  // This style starts a new process, in which oneDNN has not yet chosen its instruction set.
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT((setenv("DNNL_MAX_CPU_ISA", "AVX2", 1), multiply_under_signals()), testing::ExitedWithCode(0),
              "");
}

}  // namespace
}  // namespace cairn::test
