#include "apps/common/output_guard.h"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "apps/common/console.h"
#include "apps/common/stop_signals.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/json.h"

namespace cairn::apps {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockName = ".cairn-run-lock";
constexpr const char* kStopLockName = ".cairn-stop-lock";

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

/// The existing files that writing `output` would replace, sorted by name.
std::set<fs::path> find_replaced_files(const Output& output) {
  const fs::path path = resolve_path(output.path);
  std::set<fs::path> files;
  std::error_code ignored;
  if (!output.writes_file) {
    if (fs::is_regular_file(path, ignored)) files.insert(path);
    return files;
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(path, ignored)) {
    if (output.writes_file(entry.path().filename()) && path_exists(entry)) files.insert(entry);
  }
  return files;
}

void check_existing_files(const Output& output, bool overwrite) {
  const std::string path = output.path.string();
  for (const fs::path& file : find_replaced_files(output)) {
    const std::string name = file.filename();
    check(fs::is_regular_file(file), "{} {}: cannot write {}: it is not a regular file", output.flag, path,
          name);
    if (overwrite || output.is_replaceable) continue;
    check(!output.writes_file, "{} {} already contains {}; name another directory, or add --overwrite",
          output.flag, path, name);
    check(fs::is_empty(file) || is_standard_stream(file),
          "{} {} already exists; name another file, or add --overwrite", output.flag, path);
  }
}

}  // namespace

OutputGuard::~OutputGuard() {
  set_stop_callback({});
  locks_.clear();
  stop_locks_.clear();
  for (const fs::path& directory : created_directories_) rmdir(directory.c_str());
}

void OutputGuard::add_input_file(const fs::path& path) {
  if (!path.empty()) inputs_.push_back(path);
}

void OutputGuard::add_input_directory(const fs::path& directory) {
  inputs_.push_back(directory);
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    const fs::path extension = entry.path().extension();
    if (extension == ".json" || extension == ".safetensors" || is_tokenizer_file(entry.path().filename()))
      inputs_.push_back(entry);
  }
}

void OutputGuard::add_output(Output output) {
  if (!output.path.empty()) outputs_.push_back(std::move(output));
}

void OutputGuard::check_inputs(const Output& output) const {
  std::set<fs::path> targets = find_replaced_files(output);
  const fs::path path = resolve_path(output.path);
  if (path_exists(path)) targets.insert(path);
  for (const fs::path& target : targets) {
    const auto check_input = [&](const fs::path& input) {
      check(!is_same_file(target, input), "{} {} would overwrite {}, which is an input", output.flag,
            output.path.string(), input.string());
    };
    std::ranges::for_each(inputs_, check_input);
    for (const PathEnumerator& enumerator : input_enumerators_) enumerator(check_input);
  }
  check(output.incompatible_file.empty() || !path_exists(path / output.incompatible_file),
        "{} {} contains {}; a model and an adapter need separate directories", output.flag,
        output.path.string(), output.incompatible_file);
}

void OutputGuard::check_collisions(const Output& file) const {
  const fs::path path = resolve_path(file.path);
  for (const Output& other : outputs_) {
    if (&other == &file) continue;
    check(!is_same_path(path, other.path), "{} and {} both name {}", file.flag, other.flag,
          other.path.string());
    check(!other.writes_file || !is_same_path(path.parent_path(), other.path) ||
              !other.writes_file(path.filename()),
          "{} {} would overwrite a file of {} {}", file.flag, file.path.string(), other.flag,
          other.path.string());
  }
}

void OutputGuard::lock_directory(const fs::path& directory) {
  const auto is_this_directory = [&](const fs::path& locked) { return is_same_file(locked, directory); };
  if (std::any_of(locked_directories_.begin(), locked_directories_.end(), is_this_directory)) return;
  wait_for_stopping_run(directory);
  // Creating the lock file also proves that the directory is writable.
  const FileLock& lock = locks_.emplace_back(directory / kLockName, FileLock::Mode::try_once, directory);
  check(lock.is_acquired(), "{} is in use by another run", directory.string());
  locked_directories_.push_back(directory);
  set_stop_callback([this, directories = locked_directories_] {
    for (const fs::path& locked : directories) {
      try {
        stop_locks_.emplace_back(locked / kStopLockName, FileLock::Mode::try_once);
      } catch (const Error&) {
        continue;  // The next run then reports that the directory is in use.
      }
    }
  });
}

void OutputGuard::acquire(bool overwrite) {
  for (const Output& output : outputs_) {
    check_inputs(output);
    if (!output.writes_file) check_collisions(output);
  }
  for (const Output& output : outputs_) {
    if (!output.writes_file) continue;
    if (!path_exists(resolve_path(output.path))) created_directories_.push_back(output.path);
    in_context(output.flag, [&] {
      ensure_directory(output.path);
      lock_directory(output.path);
    });
  }
  for (const Output& output : outputs_) check_existing_files(output, overwrite);
}

fs::path OutputGuard::create_unique_directory(const fs::path& base) {
  for (int number = 1;; ++number) {
    fs::path directory = number == 1 ? base.string() : fmt::format("{}-{}", base.string(), number);
    std::error_code error;
    if (fs::create_directory(directory, error)) {
      created_directories_.push_back(directory);
      lock_directory(directory);
      return directory;
    }
    check(!error || error == std::errc::file_exists, "{}: cannot create the directory: {}", directory.string(),
          error.message());
  }
}

void wait_for_stopping_run(const fs::path& directory) {
  const fs::path path = directory / kStopLockName;
  if (!path_exists(path) || access(directory.c_str(), W_OK) != 0) return;
  if (FileLock(path, FileLock::Mode::try_once).is_acquired()) return;
  print_line("Waiting for the stopped run in {} to finish its save.", directory.string());
  const FileLock lock(path, FileLock::Mode::wait);
}

fs::path resolve_path(const fs::path& path) {
  // One component at a time, since `weakly_canonical` resolves no link after a missing component.
  fs::path resolved;
  for (const fs::path& component : fs::absolute(path)) {
    if (component.empty() || component == ".") continue;
    resolved = component == ".." ? resolved.parent_path() : resolved / component;
    std::error_code error;
    if (fs::path target = fs::canonical(resolved, error); !error) resolved = std::move(target);
  }
  return resolved;
}

bool is_same_path(const fs::path& a, const fs::path& b) {
  if (a.empty() || b.empty()) return false;
  const fs::path resolved_a = resolve_path(a), resolved_b = resolve_path(b);
  return resolved_a == resolved_b || is_same_file(resolved_a, resolved_b);
}

bool is_standard_stream(const fs::path& path) {
  return is_same_file(path, "/dev/stdout") || is_same_file(path, "/dev/stderr");
}

bool is_tokenizer_file(const std::string& name) {
  static const std::set<std::string> names{
      "tokenizer.json",    "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
      "added_tokens.json", "chat_template.jinja",   "vocab.json",      "chat_template.json",
      "merges.txt"};
  return names.contains(name);
}

bool is_model_file(const std::string& name) {
  const bool is_shard = name.starts_with("model-") && name.find("-of-") != std::string::npos;
  return name == "config.json" || name == "generation_config.json" || name == "model.safetensors" ||
         name == "model.safetensors.index.json" || is_shard || is_tokenizer_file(name);
}

bool is_adapter_file(const std::string& name) {
  return name == "adapter_config.json" || name == "adapter_model.safetensors" || name == "adapter_model.bin" ||
         is_tokenizer_file(name);
}

}  // namespace cairn::apps
