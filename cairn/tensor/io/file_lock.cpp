#include "cairn/tensor/io/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "cairn/tensor/file.h"

namespace cairn {

namespace fs = std::filesystem;

FileLock::FileLock(fs::path path, Mode mode, const fs::path& reported_path) : path_(std::move(path)) {
  constexpr int kFlags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
  while (true) {
    int descriptor = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | kFlags, 0666);
    const bool existed = descriptor < 0 && errno == EEXIST;
    if (existed) {
      descriptor = open(path_.c_str(), O_WRONLY | kFlags);
      if (descriptor < 0 && errno == EACCES)
        descriptor = open(path_.c_str(), O_RDONLY | kFlags);  // Another user's.
      if (descriptor < 0 && errno == ENOENT) continue;
    }
    if (descriptor < 0) fail_io(reported_path.empty() ? path_ : reported_path, "write");

    const int error = lock_descriptor(descriptor, mode == Mode::wait ? LOCK_EX : LOCK_EX | LOCK_NB);
    const bool is_busy =
        mode == Mode::try_once && (error == EWOULDBLOCK || (existed && error == EACCES));  // EACCES on SMB.
    // The previous owner may have removed the file between open() and flock().
    if (!is_busy && is_linked_at(descriptor, path_)) {
      descriptor_ = descriptor;
      was_abandoned_ = existed && error == 0;
      return;
    }
    close(descriptor);
    if (is_busy) return;
  }
}

FileLock::~FileLock() {
  if (descriptor_ < 0) return;
  if (is_linked_at(descriptor_, path_)) unlink(path_.c_str());
  close(descriptor_);
}

int lock_descriptor(int descriptor, int operation) {
  while (flock(descriptor, operation) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

bool is_linked_at(int descriptor, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && lstat(path.c_str(), &named) == 0 && opened.st_dev == named.st_dev &&
         opened.st_ino == named.st_ino;
}

}  // namespace cairn
