// Byte storage for data sets of any size, in bounded memory.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "cairn/tensor/file.h"

namespace cairn::nn {

/// An append-only byte sequence. When it outgrows `kMaxResidentBytes`, it moves to an unnamed file, which the
/// system deletes however the process ends. Threads may read it concurrently.
class SpillBuffer {
 public:
  static constexpr int64_t kMaxResidentBytes = int64_t{4} << 20;

  /// The file is created in `directory` or, if that does not exist, in its nearest ancestor that does. The
  /// default is the first of $TMPDIR, /var/tmp, /tmp and "." that is writable and not a tmpfs.
  explicit SpillBuffer(std::filesystem::path directory = {}) : directory_(std::move(directory)) {}

  int64_t size() const { return file_bytes_ + std::ssize(tail_); }
  void append(std::string_view bytes);
  void append(const void* data, int64_t byte_count) {
    append({static_cast<const char*>(data), static_cast<size_t>(byte_count)});
  }

  /// Throws if the range exceeds `size`.
  void read_at(int64_t offset, void* data, int64_t byte_count) const;
  /// Returns fewer than `max_bytes` only at the end.
  std::string read_string(int64_t offset, int64_t max_bytes) const;
  /// Passes all bytes to `visit`, in chunks that are multiples of `record_bytes`.
  void for_each_chunk(const std::function<void(std::string_view)>& visit, int64_t record_bytes = 1) const;

 private:
  std::filesystem::path directory_;
  std::unique_ptr<File> file_;
  int64_t file_bytes_ = 0;
  std::string tail_;  // The bytes after those in the file.
};

/// `read_text` in bounded memory, for a file of up to 1 TiB or a pipe of up to 1 GiB.
SpillBuffer spill_text(const std::filesystem::path& path, const std::filesystem::path& spill_directory = {});

/// The 64-bit FNV-1a hash in hexadecimal, by which a resumed run verifies its data.
std::string fingerprint(std::string_view bytes);
std::string fingerprint(const SpillBuffer& bytes);

}  // namespace cairn::nn
