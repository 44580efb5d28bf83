#pragma once

#include <optional>
#include <vector>

#include "cairn/tensor/file.h"

namespace cairn::apps {

/// What a save records in order to recognize the log of its run.
struct LogPosition {
  int64_t step = 0;
  std::optional<double> loss{};  ///< Of that step.
  bool is_same_path = false;     ///< As the log of the saved run.
  bool repeats_steps = true;     ///< If not, the lines of later steps are retained.
};

/// A file with one JSON line per step. Each line is one write, at the end of its step.
class StepLog {
 public:
  /// Locks the file. A new run empties it. A resumed run retains the lines up to `resumed`, and drops those of
  /// the steps that it is about to repeat; any other run's log is an error, or is emptied with `overwrite`.
  StepLog(const std::filesystem::path& path, const std::optional<LogPosition>& resumed, bool overwrite);

  void write(int64_t step, double loss, const std::vector<std::pair<std::string, double>>& extra_values,
             double seconds, int64_t peak_bytes, int64_t activation_bytes);
  /// Call before saving, so that the log on the disk is never behind the save.
  void sync() { file_.sync(); }

 private:
  File file_;
};

}  // namespace cairn::apps
