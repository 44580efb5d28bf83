// Locks between processes and threads. The operating system releases them however their owner terminates.
#pragma once

#include <filesystem>

namespace cairn {

/// An exclusive lock on an empty lock file, which it creates and removes. Lock files are never data files,
/// because on SMB a lock also blocks writes through other descriptors.
class FileLock {
 public:
  enum class Mode { wait, try_once };

  /// Errors name `reported_path` if it is not empty.
  FileLock(std::filesystem::path path, Mode mode, const std::filesystem::path& reported_path = {});
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  /// False if `try_once` found another owner. Always true on a file system that does not implement flock(2).
  bool is_acquired() const { return descriptor_ >= 0; }
  /// Whether the lock file was left by an owner that is known to have terminated.
  bool was_abandoned() const { return was_abandoned_; }

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  bool was_abandoned_ = false;
};

/// flock(2), retried when a signal interrupts it. Returns 0 or the error number.
int lock_descriptor(int descriptor, int operation);
/// Whether `path` currently names the file that `descriptor` has open.
bool is_linked_at(int descriptor, const std::filesystem::path& path);

}  // namespace cairn
