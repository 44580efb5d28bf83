// Console output of the programs.
#pragma once

#include <fmt/core.h>

#include <chrono>
#include <functional>
#include <string>

namespace cairn::apps {

using Clock = std::chrono::steady_clock;

/// Writes `make_printable(text)` to standard output unbuffered, on rank 0 only. Write errors are
/// ignored, so that a closed pipe does not terminate a run.
void print_text(std::string_view text);
template <class... Args>
void print_line(fmt::format_string<const Args&...> message, const Args&... args) {
  print_text(fmt::format(message, args...) + '\n');
}

/// `bytes` as UTF-8 without terminal escape sequences: invalid bytes and control characters other than newline
/// and tab become U+FFFD.
std::string make_printable(std::string_view bytes);

/// `text` as one word of a shell command. Bytes that are not printable are escaped, as in $'\377'.
std::string quote_for_shell(const std::string& text);

/// One line that is redrawn on a terminal. If the output is not a terminal, it prints a line every 5 seconds.
class ProgressBar {
 public:
  /// Counts from step `done` + 1 to `total`, in `unit`s per second.
  ProgressBar(int64_t done, int64_t total, std::string unit);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  /// Moves a terminal to the next line, so that other output can follow.
  void end_line();
  void update(int64_t step, double loss, int64_t units, int64_t peak_bytes);

 private:
  std::string format_line(int64_t step, double loss, int64_t peak_bytes, double seconds) const;

  int64_t total_;
  std::string unit_;
  bool terminal_;
  bool drawn_ = false, is_line_open_ = false;
  // Since the last line:
  Clock::time_point time_ = Clock::now();
  int64_t step_;
  int64_t units_ = 0;
};

/// Blocks the stop signals, joins the other ranks, if there are any, runs a program's body, and turns an
/// exception into a message and exit status 1.
int run_main(std::string_view program, const std::function<int()>& body);

}  // namespace cairn::apps
