// The checks that prevent a command from destroying files: no output is an input, no existing output is
// replaced without --overwrite, and no two processes write to one directory.
#pragma once

#include <filesystem>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "cairn/tensor/io/file_lock.h"

namespace cairn::apps {

inline constexpr const char* kOverwriteHelp = "Replace existing outputs. An input is never replaced";

struct Output {
  std::string flag;  ///< With its dashes, for errors.
  std::filesystem::path path;
  /// For a directory: whether the command may write or remove the file of this name. Null if `path` is a file.
  std::function<bool(const std::string& name)> writes_file{};
  /// The existing contents belong to the run that is being resumed, so --overwrite is not required.
  bool is_replaceable = false;
  /// A file that the directory must not contain, even with --overwrite.
  std::string incompatible_file{};
};

/// Use it on one rank.
class OutputGuard {
 public:
  OutputGuard() = default;
  OutputGuard(const OutputGuard&) = delete;
  OutputGuard& operator=(const OutputGuard&) = delete;
  /// Releases the locks, and removes the directories that it created if they are still empty.
  ~OutputGuard();

  void add_input_file(const std::filesystem::path& path);
  /// Calls its argument with each of some paths.
  using PathEnumerator = std::function<void(const std::function<void(const std::filesystem::path&)>&)>;
  /// For inputs that are too many to keep in memory.
  void add_input_files(PathEnumerator enumerator) { input_enumerators_.push_back(std::move(enumerator)); }
  /// Adds the directory of a model or an adapter, with its weights, configuration and tokenizer.
  void add_input_directory(const std::filesystem::path& directory);
  /// An empty path is ignored.
  void add_output(Output output);

  /// Checks all outputs, and creates and locks those that are directories. It modifies no existing file.
  void acquire(bool overwrite);
  /// Creates and locks the first of `base`, `base`-2, `base`-3... that does not exist, and returns its path.
  std::filesystem::path create_unique_directory(const std::filesystem::path& base);

 private:
  void check_inputs(const Output& output) const;
  void check_collisions(const Output& file) const;
  void lock_directory(const std::filesystem::path& directory);

  std::vector<std::filesystem::path> inputs_, locked_directories_, created_directories_;
  std::vector<PathEnumerator> input_enumerators_;
  std::vector<Output> outputs_;
  std::list<FileLock> locks_;
  std::list<FileLock> stop_locks_;  // Acquired by the signal thread, for `wait_for_stopping_run`.
};

/// If the run that has locked `directory` has received a stop signal, prints a notice and waits until that run
/// has saved and released its locks. Its launcher may have exited already.
void wait_for_stopping_run(const std::filesystem::path& directory);

/// The absolute path without symbolic links, "." or "..", as it is once missing directories have been created.
std::filesystem::path resolve_path(const std::filesystem::path& path);
/// Whether both name one file or directory, which need not exist. An empty path matches none.
bool is_same_path(const std::filesystem::path& a, const std::filesystem::path& b);
/// Whether `path` is where standard output or standard error has been redirected.
bool is_standard_stream(const std::filesystem::path& path);

// Values for `Output::writes_file`.
bool is_tokenizer_file(const std::string& name);
bool is_model_file(const std::string& name);
bool is_adapter_file(const std::string& name);

}  // namespace cairn::apps
