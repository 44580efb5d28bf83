#include "apps/common/step_log.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "apps/common/output_guard.h"
#include "cairn/tensor/io/json.h"

namespace cairn::apps {
namespace {

constexpr int64_t kMaxLogBytes = int64_t{4} << 30;
constexpr std::string_view kLineStart = R"({"step":)";

/// The length of the lines that a run retains when it resumes at `position`. Throws for any other run's log.
size_t find_retained_length(const std::filesystem::path& path, std::string_view text,
                            const LogPosition& position) {
  size_t length = 0;
  for (int64_t number = 1; length < text.size(); ++number) {
    const size_t end = text.find('\n', length);
    const std::string_view line = text.substr(length, end - length);
    const bool is_truncated =
        end == std::string_view::npos && kLineStart.starts_with(line.substr(0, kLineStart.size()));
    if (is_truncated && !Json::accept(line)) break;
    if (line.find_first_not_of(" \t\r") != std::string_view::npos) {
      const Json entry = Json::parse(line, nullptr, false);
      check(entry.contains("step") && entry["step"].is_number_integer(),
            "line {} of {} is not from a training log; name another file, or add --overwrite", number,
            path.string());
      const auto step = entry["step"].get<int64_t>();
      const bool is_later = step > position.step;
      // A log that starts after the save has no loss to compare.
      const bool has_matching_start =
          !is_later || length > 0 || position.is_same_path || (position.step > 0 && step == position.step + 1);
      const bool has_matching_loss =
          step != position.step || !position.loss || entry.value("loss", Json()) == *position.loss;
      check(has_matching_start && has_matching_loss,
            "{} is the log of another run; name another file, or add --overwrite", path.string());
      if (is_later && position.repeats_steps) break;
    }
    length = std::min(length + line.size() + 1, text.size());
  }
  return length;
}

}  // namespace

StepLog::StepLog(const std::filesystem::path& path, const std::optional<LogPosition>& resumed, bool overwrite)
    : file_(path, O_WRONLY | O_CREAT | O_APPEND) {
  if (!file_.is_regular()) return;
  if (is_standard_stream(path)) {
    // With its own file offset, the stream would overwrite the log's lines.
    const int stream = is_same_path(path, "/dev/stdout") ? STDOUT_FILENO : STDERR_FILENO;
    if (dup3(stream, file_.descriptor(), O_CLOEXEC) < 0) fail_io(path, "write");
    return;
  }
  // Before the lock, which on SMB also blocks this process's other descriptors.
  const std::string text = resumed ? read_file(path, kMaxLogBytes) : "";
  check(lock_descriptor(file_.descriptor(), LOCK_EX | LOCK_NB) != EWOULDBLOCK, "{} is in use by another run",
        path.string());
  size_t length = 0;
  try {
    if (resumed) length = find_retained_length(path, text, *resumed);
  } catch (const Error&) {
    if (!overwrite) throw;
  }
  if (ftruncate(file_.descriptor(), static_cast<off_t>(length)) != 0) fail_io(path, "write");
  if (length > 0 && text[length - 1] != '\n') file_.write("\n");
}

void StepLog::write(int64_t step, double loss, const std::vector<std::pair<std::string, double>>& extra_values,
                    double seconds, int64_t peak_bytes, int64_t activation_bytes) {
  const auto mib = [](int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  std::string others;
  for (const auto& [key, value] : extra_values) others += fmt::format(R"(,"{}":{})", key, value);
  file_.write(fmt::format(R"({}{},"loss":{}{},"step_s":{},"peak_mib":{},"activation_mib":{}}})"
                          "\n",
                          kLineStart, step, loss, others, seconds, mib(peak_bytes), mib(activation_bytes)));
}

}  // namespace cairn::apps
