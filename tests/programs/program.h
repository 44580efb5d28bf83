// Runs the built programs as a user does. Their directory is in the environment variable CAIRN_BIN.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

#include "tests/support/support.h"

namespace cairn::test {

struct Outcome {
  int status;          ///< The exit status, or minus the signal that killed it.
  std::string output;  ///< Standard output and standard error.
};

class Program {
 public:
  /// Starts `name` in `directory`, on one thread. `arguments` are separated by spaces, and '' is an empty one.
  /// With `columns`, its output is a terminal of that width. With `ranks`, mpirun starts that many.
  Program(const std::string& name, const std::string& arguments, const std::filesystem::path& directory,
          int columns = 0, int ranks = 0);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  /// Reads until `text` has been printed or the program has ended.
  void wait_for(std::string_view text);
  pid_t get_pid() const { return pid_; }
  bool is_running() const;
  void send(int signal) const;
  /// Those that mpirun has started.
  std::vector<pid_t> children() const;
  /// Polls the high-water mark of resident memory until the program exits. Its output must fit in the pipe.
  int64_t watch_peak_resident_bytes() const;
  Outcome finish();

 private:
  bool read_more();

  pid_t pid_ = 0;
  int from_program_ = -1;
  std::string output_;
};

}  // namespace cairn::test
