#include "cairn/tensor/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>

#include "cairn/tensor/io/file_lock.h"
#include "cairn/tensor/memory.h"

namespace cairn {
namespace {

namespace fs = std::filesystem;

struct stat get_status(const File& file) {
  struct stat status {};
  if (fstat(file.descriptor(), &status) != 0) fail_io(file.path(), "inspect");
  return status;
}

fs::path get_parent(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

void sync_parent(const fs::path& path) { File(get_parent(path), O_RDONLY | O_DIRECTORY).sync(); }

/// Locks the lowest index that no live writer has, so that a killed writer is detected without listing the
/// directory.
int create_partial(const fs::path& path, std::unique_ptr<FileLock>& lock, fs::path& partial) {
  check_replaceable(path);
  for (int index = 0;; ++index) {
    lock = std::make_unique<FileLock>(fmt::format("{}{}{:016x}", path.string(), AtomicFile::kPartial, index),
                                      FileLock::Mode::try_once, path);
    if (!lock->is_acquired()) continue;
    const std::string prefix = fmt::format("{}{}-", AtomicFile::kPartial, index);
    if (lock->was_abandoned()) {
      for (const std::string& name : list_directory(get_parent(path))) {
        if (name.starts_with(path.filename().string() + prefix)) unlink((get_parent(path) / name).c_str());
      }
    }
    partial = path.string() + prefix + unique_suffix();
    const int descriptor = open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) fail_io(path, "write");
    return descriptor;
  }
}

}  // namespace

void fail_io(const fs::path& path, std::string_view action) {
  const int code = errno;
  fail("{}: cannot {}: {}", path.string(), action, std::generic_category().message(code));
}

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_io(path_, (flags & O_ACCMODE) == O_RDONLY ? "read" : "write");
}

File::~File() { close(descriptor_); }

bool File::is_regular() const { return S_ISREG(get_status(*this).st_mode); }
int64_t File::size() const { return get_status(*this).st_size; }
int64_t File::get_modification_time() const {
  const timespec time = get_status(*this).st_mtim;
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

void File::read_at(int64_t offset, void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail_io(path_, "read");
    if (count == 0) fail("{}: the file is truncated at byte {}", path_.string(), offset + done);
    done += std::max<ssize_t>(count, 0);
  }
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_io(path_, "write");
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

void File::write_at(int64_t offset, const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail_io(path_, "write");
    done += std::max<ssize_t>(count, 0);
  }
}

void File::sync() {
  // EINVAL means that there is nothing to flush, as for a pipe.
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_io(path_, "write");
}

AtomicFile::AtomicFile(const fs::path& path)
    : file_(create_partial(path, lock_, partial_), path) {  // Errors give the name that the caller knows.
  struct stat old {};
  if (stat(path.c_str(), &old) == 0) fchmod(file_.descriptor(), old.st_mode & 0777);  // Private stays private.
}

AtomicFile::~AtomicFile() {
  if (!partial_.empty()) unlink(partial_.c_str());
}

void AtomicFile::commit() {
  file_.sync();
  // Some network file systems keep their locks to one host.
  check(is_linked_at(file_.descriptor(), partial_), "{}: cannot write: another program has removed {}",
        file_.path().string(), partial_.string());
  rename_file(partial_, file_.path());
  partial_.clear();
  lock_.reset();
  sync_parent(file_.path());
}

std::string read_file(const fs::path& path, int64_t limit) {
  constexpr int64_t kPipeLimit = int64_t{1} << 30;
  const File file(path, O_RDONLY);
  if (!file.is_regular()) limit = std::min(limit, kPipeLimit);
  const auto check_size = [&](int64_t size) {
    if (size > limit) fail("{}: it is larger than the limit of {}", path.string(), format_bytes(limit));
  };
  check_size(file.size());

  std::string bytes;
  bytes.reserve(file.size());
  std::string block(size_t{1} << 16, '\0');
  while (const ssize_t count = read(file.descriptor(), block.data(), block.size())) {
    if (count < 0 && errno != EINTR) fail_io(path, "read");
    check_size(std::ssize(bytes) + count);
    bytes.append(block, 0, std::max<ssize_t>(count, 0));
  }
  return bytes;
}

std::string read_text(const fs::path& path, int64_t limit) { return clean_text(read_file(path, limit)); }

std::string clean_text(std::string text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  size_t length = std::min(text.find('\r'), text.size());
  for (size_t at = length; at < text.size(); ++at) {  // In place, since a text may take much of the memory.
    if (text[at] != '\r' || text[at + 1] != '\n') text[length++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(length);
  return text;
}

bool path_exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

void write_file(const fs::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

void remove_file(const fs::path& path) {
  if (unlink(path.c_str()) != 0 && errno != ENOENT) fail_io(path, "remove");
}

void rename_file(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_io(to, "write");
}

void check_replaceable(const fs::path& path) {
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  check(!fs::exists(status) || fs::is_regular_file(status), "{}: cannot write: it is not a regular file",
        path.string());
}

std::set<std::string> list_directory(const fs::path& directory) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; !error && it != end; it.increment(error))
    names.insert(it->path().filename());
  check(!error, "{}: cannot read: {}", directory.string(), error.message());
  return names;
}

void ensure_directory(const fs::path& path) {
  check(!path.empty(), "the name of the directory is empty");
  fs::path partial;
  for (const fs::path& name : path) {
    partial /= name;
    std::error_code ignored;
    if (fs::is_directory(partial, ignored)) continue;
    if (mkdir(partial.c_str(), 0777) != 0) {
      if (errno != EEXIST) fail_io(path, "create the directory");
      check(fs::is_directory(partial, ignored), "{}: cannot create the directory: {} is a file", path.string(),
            partial.string());
    }
    sync_parent(partial);
  }
}

std::string unique_suffix() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

}  // namespace cairn
