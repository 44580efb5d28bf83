#include "cairn/extras/text/spill_buffer.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "cairn/tensor/io/json.h"
#include "cairn/tensor/memory.h"

namespace cairn::nn {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kChunkBytes = 64 << 10;
constexpr uint64_t kFnvOffsetBasis = 0xCBF29CE484222325, kFnvPrime = 0x100000001B3;

fs::path find_default_directory() {
  const char* fallback = nullptr;
  for (const char* directory : {static_cast<const char*>(std::getenv("TMPDIR")), "/var/tmp", "/tmp", "."}) {
    struct statfs status {};
    if (directory == nullptr || access(directory, W_OK) != 0 || statfs(directory, &status) != 0) continue;
    if (status.f_type != TMPFS_MAGIC && status.f_type != RAMFS_MAGIC) return directory;
    if (fallback == nullptr) fallback = directory;
  }
  check(fallback != nullptr, "no temporary directory is writable; set TMPDIR");
  return fallback;
}

std::unique_ptr<File> create_unnamed_file(fs::path directory) {
  directory = directory.empty() ? find_default_directory() : fs::absolute(directory);
  while (!path_exists(directory) && directory.has_relative_path()) directory = directory.parent_path();
  try {
    return std::make_unique<File>(directory, O_RDWR | O_TMPFILE | O_EXCL);
  } catch (const Error&) {  // Network file systems do not implement O_TMPFILE.
    auto file =
        std::make_unique<File>(directory / (".cairn-data-" + unique_suffix()), O_RDWR | O_CREAT | O_EXCL);
    remove_file(file->path());
    return file;
  }
}

uint64_t update_fnv1a(uint64_t hash, std::string_view bytes) {
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * kFnvPrime;
  return hash;
}

}  // namespace

void SpillBuffer::append(std::string_view bytes) {
  if (std::ssize(tail_) + std::ssize(bytes) <= (file_ ? kChunkBytes : kMaxResidentBytes)) {
    // One allocation, since doubling would overshoot the limit. Pages that are not written are not resident.
    if (std::ssize(tail_) + std::ssize(bytes) > kChunkBytes) tail_.reserve(kMaxResidentBytes);
    tail_ += bytes;
    return;
  }
  in_context("the data set's temporary file", [&] {
    if (!file_) file_ = create_unnamed_file(directory_);
    file_->write_at(file_bytes_, tail_.data(), std::ssize(tail_));
    file_->write_at(size(), bytes.data(), std::ssize(bytes));
  });
  file_bytes_ = size() + std::ssize(bytes);
  std::string().swap(tail_);
}

void SpillBuffer::read_at(int64_t offset, void* data, int64_t byte_count) const {
  check(offset >= 0 && byte_count >= 0 && byte_count <= size() - offset,
        "SpillBuffer: {} bytes at offset {} exceed its size of {}", byte_count, offset, size());
  const int64_t spilled_count = std::clamp<int64_t>(file_bytes_ - offset, 0, byte_count);
  if (spilled_count > 0) file_->read_at(offset, data, spilled_count);
  if (spilled_count == byte_count) return;
  std::memcpy(static_cast<char*>(data) + spilled_count, &tail_[offset + spilled_count - file_bytes_],
              byte_count - spilled_count);
}

std::string SpillBuffer::read_string(int64_t offset, int64_t max_bytes) const {
  std::string bytes(std::max<int64_t>(std::min(max_bytes, size() - offset), 0), '\0');
  read_at(offset, bytes.data(), std::ssize(bytes));
  return bytes;
}

void SpillBuffer::for_each_chunk(const std::function<void(std::string_view)>& visit,
                                 int64_t record_bytes) const {
  const int64_t chunk_bytes = std::max<int64_t>(kChunkBytes / record_bytes, 1) * record_bytes;
  for (int64_t offset = 0; offset < size(); offset += chunk_bytes) visit(read_string(offset, chunk_bytes));
}

SpillBuffer spill_text(const fs::path& path, const fs::path& spill_directory) {
  const File file(path, O_RDONLY);
  const int64_t max_bytes = int64_t{1} << (file.is_regular() ? 40 : 30);
  const auto check_size = [&](int64_t size) {
    if (size > max_bytes) fail("{}: it is larger than the limit of {}", path.string(), format_bytes(max_bytes));
  };
  check_size(file.size());

  SpillBuffer text(spill_directory);
  std::string block(kChunkBytes, '\0'), pending;
  // `clean_text` drops a byte-order mark at the start, so later chunks get a prefix that is removed afterwards.
  size_t prefix_size = 0;
  for (int64_t total_bytes = 0, count = -1; count != 0;) {
    count = read(file.descriptor(), block.data(), block.size());
    if (count < 0 && errno != EINTR) fail_io(path, "read");
    if (count < 0) continue;
    check_size(total_bytes += count);
    pending.append(block, 0, count);
    if (count > 0 && std::ssize(pending) < kChunkBytes) continue;
    const bool may_split_crlf = count > 0 && pending.back() == '\r';
    if (may_split_crlf) pending.pop_back();
    text.append(std::string_view(clean_text(std::move(pending))).substr(prefix_size));
    pending = may_split_crlf ? " \r" : " ";
    prefix_size = 1;
  }
  return text;
}

std::string fingerprint(std::string_view bytes) {
  return fmt::format("{:016x}", update_fnv1a(kFnvOffsetBasis, bytes));
}

std::string fingerprint(const SpillBuffer& bytes) {
  uint64_t hash = kFnvOffsetBasis;
  bytes.for_each_chunk([&](std::string_view chunk) { hash = update_fnv1a(hash, chunk); });
  return fmt::format("{:016x}", hash);
}

}  // namespace cairn::nn
