// Reading and writing files, with errors that give the path and the system's reason.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <string_view>

namespace cairn {

class FileLock;

/// Throws "`path`: cannot `action`: reason", with the reason taken from `errno`.
[[noreturn]] void fail_io(const std::filesystem::path& path, std::string_view action);

/// An open file or directory.
class File {
 public:
  /// `flags` are those of open(2).
  File(std::filesystem::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  /// False for a directory, a pipe or a device.
  bool is_regular() const;
  int64_t size() const;
  /// In nanoseconds since the epoch. Renaming or deleting the file does not change it.
  int64_t get_modification_time() const;

  /// Reads exactly `bytes` bytes, or throws.
  void read_at(int64_t offset, void* data, int64_t bytes) const;
  void write(std::string_view bytes);
  void write_at(int64_t offset, const void* data, int64_t bytes);
  /// Returns once a regular file's contents, or a directory's entries, are durable.
  void sync();

 private:
  friend class AtomicFile;

  File(int descriptor, std::filesystem::path path) : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
};

/// A file that is written under another name and replaces `path` on `commit`. Until then, and if
/// anything fails, `path` stays as it was.
class AtomicFile {
 public:
  /// The names of the temporary file and of its lock file are `path`, then this, then a suffix. The next writer
  /// of `path` removes those that a killed writer left.
  static constexpr std::string_view kPartial = ".cairn-partial-";

  explicit AtomicFile(const std::filesystem::path& path);
  ~AtomicFile();

  void write(std::string_view bytes) { file_.write(bytes); }
  File& file() { return file_; }
  /// The name under which other processes can write to it. It is never reused, so a network file system cannot
  /// resolve it to an earlier file from its cache, and the file is not locked.
  const std::filesystem::path& partial() const { return partial_; }
  void commit();

 private:
  std::unique_ptr<FileLock> lock_;
  std::filesystem::path partial_;
  File file_;
};

/// The bytes of a file or pipe, as they are. A file of more than `limit` bytes is rejected unread; a pipe may
/// also have at most 1 GiB.
std::string read_file(const std::filesystem::path& path, int64_t limit);
/// The same, through `clean_text`.
std::string read_text(const std::filesystem::path& path, int64_t limit);
/// Drops a UTF-8 byte-order mark from the start, and turns CRLF and CR into LF. No other byte changes.
std::string clean_text(std::string text);
/// Whether there is such a file or directory. It never throws.
bool path_exists(const std::filesystem::path& path);

/// Replaces the file atomically and durably.
void write_file(const std::filesystem::path& path, std::string_view bytes);
/// A file that is not there is no error.
void remove_file(const std::filesystem::path& path);

/// rename(2): replaces `to` atomically.
void rename_file(const std::filesystem::path& from, const std::filesystem::path& to);
/// Throws if `path` exists and is not a regular file or a link to one.
void check_replaceable(const std::filesystem::path& path);

/// The names of a directory's entries.
std::set<std::string> list_directory(const std::filesystem::path& directory);
/// Creates a directory and its missing parents, durably.
void ensure_directory(const std::filesystem::path& path);

/// Sixteen random hexadecimal digits. They do not come from any `Generator`.
std::string unique_suffix();

}  // namespace cairn
