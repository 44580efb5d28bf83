#include "apps/common/launcher.h"

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "apps/common/stop_signals.h"
#include "cairn/dist/process_group.h"

namespace cairn::apps {
namespace {

using namespace std::chrono_literals;

// From the PMIx standard. They are declared here so that the build needs no PMIx header.
constexpr int kPmixNoActionTaken = -331, kPmixActionComplete = -334;
using PmixCompletion = void (*)(int status, void* results, size_t result_count, void* callback,
                                void* callback_data, void* notification_data);
using PmixHandler = void (*)(size_t id, int status, const void* source, void* info, size_t info_count,
                             void* results, size_t result_count, PmixCompletion complete, void* data);
using PmixRegister = int (*)(int* codes, size_t code_count, void* info, size_t info_count, PmixHandler handler,
                             void* callback, void* callback_data);

/// Used only by the signal thread, and never destroyed, since that thread runs until the process exits.
std::atomic<const dist::ProcessGroup*> heartbeat_group = nullptr;

[[noreturn]] void run_proxy(pid_t child, sigset_t signals) {
  sigaddset(&signals, SIGCHLD);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  int status = 0;
  for (int signal = 0; waitpid(child, &status, WNOHANG) == 0;) {
    if (sigwait(&signals, &signal) == 0 && signal != SIGCHLD) kill(child, signal);
  }
  if (WIFSIGNALED(status)) {
    const rlimit no_core_file{0, 0};  // It would replace the child's.
    setrlimit(RLIMIT_CORE, &no_core_file);
    std::signal(WTERMSIG(status), SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &signals, nullptr);
    std::raise(WTERMSIG(status));
  }
  _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
}

/// A handler of one code precedes Open MPI's default handler, which aborts the process.
void handle_lost_connection(size_t /*id*/, int /*status*/, const void* /*source*/, void* /*info*/,
                            size_t /*info_count*/, void* /*results*/, size_t /*result_count*/,
                            PmixCompletion complete, void* data) {
  if (complete == nullptr) return;
  complete(get_stop_signal() != 0 ? kPmixActionComplete : kPmixNoActionTaken, nullptr, 0, nullptr, nullptr,
           data);
}

void register_lost_connection_handler() {
  void* const library = dlopen("libpmix.so.2", RTLD_LAZY | RTLD_NOLOAD);  // Only the copy that MPI has loaded.
  if (library == nullptr) return;
  const auto register_handler = reinterpret_cast<PmixRegister>(dlsym(library, "PMIx_Register_event_handler"));
  if (register_handler == nullptr) return;
  // PMIX_ERR_LOST_CONNECTION, and PMIX_ERR_LOST_CONNECTION_TO_SERVER and PMIX_ERR_UNREACH before PMIx 4.
  static std::array<int, 3> codes{-61, -101, -25};
  for (int& code : codes) register_handler(&code, 1, nullptr, 0, handle_lost_connection, nullptr, nullptr);
}

}  // namespace

bool is_launched_by_open_mpi() { return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr; }

void fork_launcher_proxy(const sigset_t& stop_signals, int proxy_exit_signal) {
  std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, the child's status is discarded.
  const pid_t proxy = getpid(), child = fork();
  check(child >= 0, "cannot start the rank's process: {}", std::strerror(errno));
  if (child > 0) run_proxy(child, stop_signals);
  prctl(PR_SET_PDEATHSIG, proxy_exit_signal);
  if (getppid() != proxy) std::raise(SIGKILL);  // It terminated before the call above.
}

void prepare_for_launcher_exit() {
  if (!is_launched_by_open_mpi() || dist::world().size() == 1) return;
  register_lost_connection_handler();
  const auto* const group = new dist::ProcessGroup(dist::world().split(0));
  group->set_timeout(5s);
  heartbeat_group = group;
}

void monitor_other_ranks() {
  const dist::ProcessGroup* const group = heartbeat_group;
  if (group == nullptr) return;
  try {
    while (true) {
      group->exchange("", "heartbeat");
      std::this_thread::sleep_for(200ms);
    }
  } catch (const Error&) {
    std::this_thread::sleep_for(1s);  // If the other rank has exited normally, this one is about to.
    _exit(1);
  }
}

}  // namespace cairn::apps
