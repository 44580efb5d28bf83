#include "tests/programs/program.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <sstream>
#include <utility>

namespace cairn::test {
namespace {

/// The ends to read from and to write to.
std::array<int, 2> open_channel(int columns) {
  std::array<int, 2> ends{};
  if (columns == 0) {
    check(pipe2(ends.data(), O_CLOEXEC) == 0, "cannot make a pipe");
    return ends;
  }
  ends[0] = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  check(ends[0] >= 0 && grantpt(ends[0]) == 0 && unlockpt(ends[0]) == 0, "cannot make a terminal");
  ends[1] = open(ptsname(ends[0]), O_RDWR | O_NOCTTY | O_CLOEXEC);
  const winsize size{24, static_cast<unsigned short>(columns), 0, 0};
  ioctl(ends[1], TIOCSWINSZ, &size);
  return ends;
}

}  // namespace

Program::Program(const std::string& name, const std::string& arguments, const std::filesystem::path& directory,
                 int columns, int ranks) {
  const char* bin = std::getenv("CAIRN_BIN");
  check(bin != nullptr, "set CAIRN_BIN to the directory of the programs");
  std::istringstream stream(arguments);
  std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
  std::replace(words.begin(), words.end(), std::string("''"), std::string());
  const bool simulated = arguments.find("--device sim") != std::string::npos;
  words.insert(words.begin(), std::filesystem::absolute(bin) / (simulated ? name + "-sim" : name));
  if (ranks > 0) words.insert(words.begin(), {fixture("../dist/run"), std::to_string(ranks)});
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();

  const std::array<int, 2> ends = open_channel(columns);
  pid_ = fork();
  check(pid_ >= 0, "cannot start {}", name);
  if (pid_ == 0) {
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    setenv("OMP_NUM_THREADS", "1", 1);
    setenv("TERM", "xterm", 1);
    if (chdir(directory.c_str()) == 0) execv(argv[0], argv.data());
    _exit(127);
  }
  close(ends[1]);
  from_program_ = ends[0];
}

Program::~Program() {
  if (pid_ > 0) {
    send(SIGKILL);
    finish();
  }
  close(from_program_);
}

bool Program::read_more() {
  std::array<char, 4096> block{};
  const ssize_t count = read(from_program_, block.data(), block.size());
  if (count > 0) output_.append(block.data(), count);
  return count > 0;
}

void Program::wait_for(std::string_view text) {
  while (output_.find(text) == std::string::npos && read_more()) continue;
}

bool Program::is_running() const {
  siginfo_t ended{};
  return waitid(P_PID, pid_, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid == 0;
}

void Program::send(int signal) const {
  if (pid_ > 0) kill(pid_, signal);
}

std::vector<pid_t> Program::children() const {
  std::ifstream list(fmt::format("/proc/{0}/task/{0}/children", pid_));
  return {std::istream_iterator<pid_t>(list), {}};
}

// Not `wait4`, whose peak starts at the resident memory of this process.
int64_t Program::watch_peak_resident_bytes() const {
  int64_t kibibytes = 0;
  for (; is_running(); usleep(2000)) {
    std::ifstream status(fmt::format("/proc/{}/status", pid_));
    for (std::string word; status >> word;) {
      if (word == "VmHWM:") status >> kibibytes;
    }
  }
  return kibibytes << 10;
}

Outcome Program::finish() {
  while (read_more()) continue;
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), output_};
}

}  // namespace cairn::test
