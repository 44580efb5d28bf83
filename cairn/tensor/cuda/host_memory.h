// Pinned host memory, and uploads through it. It needs no CUDA header.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "cairn/tensor/detail/backend.h"

namespace cairn::cuda {

/// Caches pinned buffers, since pinning is slow and unpinning waits for the device. Any thread may use it. It
/// must outlive its buffers.
class PinnedPool {
 public:
  /// `pin` gives new memory, or throws `OutOfMemory`.
  explicit PinnedPool(std::function<std::shared_ptr<std::byte>(int64_t)> pin) : pin_(std::move(pin)) {}

  /// The caller holds the buffer until every transfer that uses it is done.
  std::shared_ptr<std::byte> acquire(int64_t bytes);

 private:
  std::function<std::shared_ptr<std::byte>(int64_t)> pin_;
  std::mutex mutex_;
  std::multimap<int64_t, std::shared_ptr<std::byte>> idle_;
  int64_t idle_bytes_ = 0, live_bytes_ = 0, peak_bytes_ = 0;
};

/// `Backend::upload` for a device that runs behind the host. It waits only if the device is `kMaxInFlight`
/// behind.
class Uploader {
 public:
  static constexpr int64_t kChunkBytes = int64_t{16} << 20;
  static constexpr int64_t kMaxInFlight = int64_t{512} << 20;

  Uploader(Backend& device, PinnedPool& pool) : device_(device), pool_(pool) {}
  void upload(void* to, const void* from, int64_t bytes);

 private:
  struct Staged {
    std::shared_ptr<std::byte> buffer;
    int64_t bytes;
    std::shared_ptr<const Event> copied;
  };

  Backend& device_;
  PinnedPool& pool_;
  std::mutex mutex_;
  std::deque<Staged> staged_;
  int64_t staged_bytes_ = 0;
};

}  // namespace cairn::cuda
