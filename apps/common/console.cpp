#include "apps/common/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "apps/common/launcher.h"
#include "apps/common/stop_signals.h"
#include "cairn/dist/process_group.h"
#include "cairn/tensor/io/json.h"
#include "cairn/tensor/memory.h"

namespace cairn::apps {
namespace {

bool is_output_terminal() {
  if (dist::world().size() > 1)
    return false;  // mpirun gives each rank a terminal, wherever its own output goes.
  const char* kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

size_t get_terminal_width() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

/// The length of the control character that valid UTF-8 starts with, or 0.
size_t get_control_length(std::string_view text) {
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(text[i]); };
  if ((byte(0) < 0x20 && text[0] != '\n' && text[0] != '\t') || byte(0) == 0x7F) return 1;
  if (byte(0) == 0xC2 && byte(1) < 0xA0) return 2;
  if (byte(0) != 0xE2) return 0;
  const int code = 0x2000 | (byte(1) & 0x3F) << 6 | (byte(2) & 0x3F);
  const bool reorders = (0x202A <= code && code <= 0x202E) || (0x2066 <= code && code <= 0x2069);
  return reorders ? 3 : 0;
}

void write_unfiltered(std::string_view text) {
  if (dist::world().rank() > 0) return;
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

void print_text(std::string_view text) { write_unfiltered(make_printable(text)); }

std::string make_printable(std::string_view bytes) {
  const std::string valid = Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace));
  std::string result;
  for (std::string_view remainder = valid; !remainder.empty();) {
    if (remainder.starts_with("\r\n")) remainder.remove_prefix(1);
    const size_t control = get_control_length(remainder);
    result += control > 0 ? "\xEF\xBF\xBD" : remainder.substr(0, 1);
    remainder.remove_prefix(std::max<size_t>(control, 1));
  }
  return result;
}

std::string quote_for_shell(const std::string& text) {
  const auto is_shell_safe = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::strchr("/._-", c) != nullptr;
  };
  if (std::all_of(text.begin(), text.end(), is_shell_safe)) return text;
  if (make_printable(text) != text || text.find_first_of("\n\t") != std::string::npos) {
    std::string word = "$'";
    for (const unsigned char c : text)
      word += is_shell_safe(c) ? std::string(1, static_cast<char>(c)) : fmt::format("\\{:03o}", c);
    return word + '\'';
  }
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return word + '\'';
}

ProgressBar::ProgressBar(int64_t done, int64_t total, std::string unit)
    : total_(total), unit_(std::move(unit)), terminal_(is_output_terminal()), step_(done) {}

ProgressBar::~ProgressBar() { end_line(); }

void ProgressBar::end_line() {
  if (std::exchange(is_line_open_, false)) write_unfiltered("\n");
}

void ProgressBar::update(int64_t step, double loss, int64_t units, int64_t peak_bytes) {
  units_ += units;
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - time_).count();
  if (drawn_ && step < total_ && seconds < (terminal_ ? 0.25 : 5)) return;
  const std::string text = format_line(step, loss, peak_bytes, seconds);
  // A line that wrapped could not be redrawn.
  write_unfiltered(terminal_ ? '\r' + text.substr(0, get_terminal_width() - 1) + "\x1b[K" : text + '\n');
  drawn_ = true;
  is_line_open_ = terminal_;
  time_ = now;
  step_ = step;
  units_ = 0;
}

std::string ProgressBar::format_line(int64_t step, double loss, int64_t peak_bytes, double seconds) const {
  constexpr int64_t kWidth = 12;
  const auto remaining_seconds = static_cast<int64_t>(
      std::min(seconds * static_cast<double>(total_ - step) / static_cast<double>(step - step_), 1e12));
  return fmt::format("[{:<{}}] {:>{}}/{}  loss {:.4f}  {:.0f} {}/s  {}  {}:{:02} left",
                     std::string(kWidth * step / total_, '='), kWidth, step, std::to_string(total_).size(),
                     total_, loss, static_cast<double>(units_) / seconds, unit_, format_bytes(peak_bytes),
                     remaining_seconds / 60, remaining_seconds % 60);
}

int run_main(std::string_view program, const std::function<int()>& body) {
  // With these ignored, a closed pipe or a size limit is an error from `write`, and does not kill the program.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  int rank = 0;
  try {
    start_signal_thread();
    rank = dist::world().rank();
    prepare_for_launcher_exit();
    return body();
  } catch (const std::exception& error) {
    const std::string rank_suffix = rank > 0 ? fmt::format(" (rank {})", rank) : "";
    std::fputs(fmt::format("{}{}: {}\n", program, rank_suffix, make_printable(error.what())).c_str(), stderr);
    return 1;
  }
}

}  // namespace cairn::apps
