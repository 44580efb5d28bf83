#include "cairn/tensor/memory/detail/offload_tier.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/file.h"

namespace cairn {
namespace {

namespace fs = std::filesystem;

/// Direct I/O needs addresses, offsets and lengths to be multiples of this.
constexpr int64_t kSector = Backend::kPinnedAlignment;

std::shared_ptr<const Event> start_copy(Backend& device, void* to, const void* from, int64_t bytes) {
  Stream& queue = device.stream(StreamRole::copy);
  device.transfer(to, from, bytes, queue);
  return queue.record();
}

class HostExtent final : public Extent {
 public:
  /// Adds its size to `used_bytes` while it exists.
  HostExtent(int64_t bytes, Backend& device, int64_t& used_bytes)
      : device_(device), bytes_(bytes), memory_(device.pinned(bytes)), used_bytes_(used_bytes) {
    used_bytes_ += bytes_;
  }
  ~HostExtent() override { used_bytes_ -= bytes_; }
  void write(const std::byte* from) override {
    start_copy(device_, memory_.get(), from, bytes_)->synchronize();
  }
  void read(std::byte* to) override { start_copy(device_, to, memory_.get(), bytes_)->synchronize(); }
  std::shared_ptr<std::byte> pinned() const override { return memory_; }

 private:
  Backend& device_;
  int64_t bytes_;
  std::shared_ptr<std::byte> memory_;
  int64_t& used_bytes_;
};

/// A file with no name, so that the system removes it however the process ends.
std::unique_ptr<File> open_unnamed(const fs::path& directory) {
  ensure_directory(directory);
  std::unique_ptr<File> file;
  try {
    file = std::make_unique<File>(directory, O_RDWR | O_TMPFILE | O_EXCL);
  } catch (const Error&) {  // Network file systems have no O_TMPFILE.
    file = std::make_unique<File>(directory / ("cairn-offload-" + unique_suffix()), O_RDWR | O_CREAT | O_EXCL);
    if (unlink(file->path().c_str()) != 0) fail_io(file->path(), "remove");
  }
  // The page cache would cost a copy, and the very memory that is to be saved. Some file systems insist on it.
  fcntl(file->descriptor(), F_SETFL, O_DIRECT);
  return file;
}

/// Hands out ranges of a file, lowest first, so that a step reuses those of the step before.
class FileSpace {
 public:
  int64_t take(int64_t bytes) {
    const auto hole =
        std::find_if(holes_.begin(), holes_.end(), [&](const auto& h) { return h.second >= bytes; });
    const auto [offset, length] = *hole;
    holes_.erase(hole);
    if (length > bytes) holes_.emplace(offset + bytes, length - bytes);
    return offset;
  }

  void release(int64_t offset, int64_t bytes) {
    if (const auto after = holes_.find(offset + bytes); after != holes_.end()) {
      bytes += after->second;
      holes_.erase(after);
    }
    const auto next = holes_.lower_bound(offset);
    if (next != holes_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
      std::prev(next)->second += bytes;
    } else {
      holes_.emplace(offset, bytes);
    }
  }

 private:
  std::map<int64_t, int64_t> holes_{{0, INT64_MAX}};  // Lengths by offset.
};

/// Pinned buffers that carry a transfer chunk by chunk. While the disk works on one, the device works on the
/// others.
class StagingPool {
 public:
  StagingPool(Backend& device, const OffloadOptions& options)
      : device_(device),
        slot_bytes_(options.slot_bytes),
        memory_(device.pinned(options.staging_slots * options.slot_bytes)),
        busy_(options.staging_slots) {}

  /// Calls `consume(offset, buffer, length)` for each chunk of the device's memory. Lengths are whole sectors.
  void copy_out(const std::byte* from, int64_t bytes, const auto& consume) {
    const SynchronizeOnExit synchronize{*this};
    int64_t started = 0;
    for (int64_t at = 0; at < bytes; at += slot_bytes_) {
      for (; started < std::min(bytes, at + std::ssize(busy_) * slot_bytes_); started += slot_bytes_) {
        busy_[slot(started)] =
            start_copy(device_, buffer(started), from + started, get_chunk_bytes(started, bytes));
      }
      busy_[slot(at)]->synchronize();
      const int64_t length = get_chunk_bytes(at, bytes), padded = round_up(length, kSector);
      std::memset(buffer(at) + length, 0, padded - length);
      consume(at, buffer(at), padded);
    }
  }

  /// The reverse: `produce` fills each chunk.
  void copy_in(std::byte* to, int64_t bytes, const auto& produce) {
    const SynchronizeOnExit synchronize{*this};
    for (int64_t at = 0; at < bytes; at += slot_bytes_) {
      if (busy_[slot(at)]) busy_[slot(at)]->synchronize();
      produce(at, buffer(at), round_up(get_chunk_bytes(at, bytes), kSector));
      busy_[slot(at)] = start_copy(device_, to + at, buffer(at), get_chunk_bytes(at, bytes));
    }
  }

 private:
  /// No copy outlives its transfer, even one that fails.
  struct SynchronizeOnExit {
    StagingPool& pool;
    ~SynchronizeOnExit() {
      for (const std::shared_ptr<const Event>& event : pool.busy_) {
        if (event) event->synchronize();
      }
    }
  };

  int64_t slot(int64_t at) const { return at / slot_bytes_ % std::ssize(busy_); }
  std::byte* buffer(int64_t at) const { return memory_.get() + slot(at) * slot_bytes_; }
  int64_t get_chunk_bytes(int64_t at, int64_t bytes) const { return std::min(slot_bytes_, bytes - at); }

  Backend& device_;
  int64_t slot_bytes_;
  std::shared_ptr<std::byte> memory_;
  std::vector<std::shared_ptr<const Event>> busy_;
};

class ReaderExtent final : public Extent {
 public:
  ReaderExtent(ElementReader reader, const ArrayType& type)
      : reader_(std::move(reader)), count_(type.shape.product()), element_size_(size_of(type.dtype)) {
    if (type.device != Device{}) staging_.emplace(backend(type.device), OffloadOptions{});
  }
  void write(const std::byte* /*from*/) override {
    fail("offload: a file that is read in place cannot be written");
  }
  void read(std::byte* to) override {
    if (!staging_) return reader_(0, count_, to);
    staging_->copy_in(to, count_ * element_size_, [&](int64_t offset, std::byte* buffer, int64_t length) {
      reader_(offset / element_size_, std::min(length / element_size_, count_ - offset / element_size_),
              buffer);
    });
  }

 private:
  ElementReader reader_;
  int64_t count_, element_size_;
  std::optional<StagingPool> staging_;
};

class DiskTier {
 public:
  explicit DiskTier(const OffloadOptions& options)
      : options_(options), file_(open_unnamed(options.directory)) {}

  std::unique_ptr<Extent> reserve(int64_t bytes, Device device) {
    StagingPool& staging = pools_.try_emplace(&backend(device), backend(device), options_).first->second;
    return std::make_unique<Range>(*this, staging, bytes, device == Device{});
  }

 private:
  class Range final : public Extent {
   public:
    Range(DiskTier& disk, StagingPool& staging, int64_t bytes, bool on_host)
        : disk_(disk),
          staging_(staging),
          bytes_(bytes),
          offset_(disk.space_.take(get_padded_bytes())),
          on_host_(on_host) {}
    ~Range() override { disk_.space_.release(offset_, get_padded_bytes()); }

    void write(const std::byte* from) override {
      const int64_t direct = unstaged(from);
      if (direct > 0) disk_.write_at(offset_, from, direct);
      staging_.copy_out(from + direct, bytes_ - direct,
                        [&](int64_t at, const std::byte* chunk, int64_t length) {
                          disk_.write_at(offset_ + direct + at, chunk, length);
                        });
    }

    void read(std::byte* to) override {
      const int64_t direct = unstaged(to);
      disk_.file_->read_at(offset_, to, direct);
      staging_.copy_in(to + direct, bytes_ - direct, [&](int64_t at, std::byte* chunk, int64_t length) {
        disk_.file_->read_at(offset_ + direct + at, chunk, length);
      });
    }

   private:
    int64_t get_padded_bytes() const { return round_up(std::max<int64_t>(bytes_, 1), kSector); }
    /// How much the disk can move straight from or to `data`.
    int64_t unstaged(const std::byte* data) const {
      return on_host_ && reinterpret_cast<uintptr_t>(data) % kSector == 0 ? bytes_ - bytes_ % kSector : 0;
    }

    DiskTier& disk_;
    StagingPool& staging_;
    int64_t bytes_, offset_;
    bool on_host_;
  };

  void write_at(int64_t offset, const std::byte* data, int64_t bytes) {
    // Writing beyond a truncation would fill the gap with zeros, and no read could tell.
    const int64_t size = file_->size();
    check(size >= written_size_, "{}: the file is truncated at byte {}", file_->path().string(), size);
    if (lseek(file_->descriptor(), offset, SEEK_SET) < 0) fail_io(file_->path(), "write");
    file_->write({reinterpret_cast<const char*>(data), static_cast<size_t>(bytes)});
    written_size_ = std::max(written_size_, offset + bytes);
  }

  OffloadOptions options_;
  std::unique_ptr<File> file_;
  FileSpace space_;
  std::map<Backend*, StagingPool> pools_;
  int64_t written_size_ = 0;  // The worker's.
};

/// Host memory up to its limit, then the disk if there is one.
class HostThenDiskTier final : public Tier {
 public:
  explicit HostThenDiskTier(const OffloadOptions& options)
      : max_host_bytes_(options.host_bytes.value_or(options.directory.empty() ? INT64_MAX : 0)) {
    if (!options.directory.empty()) disk_.emplace(options);
  }

  bool has_host_capacity(int64_t bytes, Device device) const override {
    return device != Device{} && max_host_bytes_ > 0 && bytes <= max_host_bytes_ - used_host_bytes_;
  }

  std::unique_ptr<Extent> reserve(int64_t bytes, Device device) override {
    if (has_host_capacity(bytes, device))
      return std::make_unique<HostExtent>(bytes, backend(device), used_host_bytes_);
    if (disk_) return disk_->reserve(bytes, device);
    throw OutOfMemory(
        fmt::format("offload: {} more would exceed the host limit of {}, and the store has no directory",
                    format_bytes(bytes), format_bytes(max_host_bytes_)));
  }

 private:
  int64_t max_host_bytes_, used_host_bytes_ = 0;
  std::optional<DiskTier> disk_;
};

}  // namespace

std::unique_ptr<Extent> make_reader_extent(ElementReader reader, const ArrayType& type) {
  return std::make_unique<ReaderExtent>(std::move(reader), type);
}

std::unique_ptr<Tier> open_tier(const OffloadOptions& options) {
  constexpr int64_t kMaxSlots = 1024, kMaxSlotBytes = int64_t{1} << 32;
  check(1 <= options.staging_slots && options.staging_slots <= kMaxSlots,
        "offload: staging_slots must be from 1 to {}, not {}", kMaxSlots, options.staging_slots);
  check(0 < options.slot_bytes && options.slot_bytes <= kMaxSlotBytes && options.slot_bytes % kSector == 0,
        "offload: slot_bytes must be a positive multiple of {}, up to {}, not {}", kSector,
        format_bytes(kMaxSlotBytes), options.slot_bytes);
  check(options.host_bytes.value_or(0) >= 0, "offload: host_bytes must not be negative: {}",
        options.host_bytes.value_or(0));
  return std::make_unique<HostThenDiskTier>(options);
}

}  // namespace cairn
