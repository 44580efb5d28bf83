#include "cairn/tensor/cuda/host_memory.h"

#include <bit>
#include <cstring>

#include "cairn/tensor/arithmetic.h"

namespace cairn::cuda {

std::shared_ptr<std::byte> PinnedPool::acquire(int64_t bytes) {
  // Eight sizes per doubling, so that similar requests share buffers.
  const int64_t step = std::max(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes))) / 8,
                                Backend::kPinnedAlignment);
  const int64_t size = round_up(std::max<int64_t>(bytes, 1), step);
  const std::scoped_lock lock(mutex_);
  const auto release_idle = [&] {
    idle_.clear();
    idle_bytes_ = 0;
  };
  std::shared_ptr<std::byte> memory;
  if (const auto found = idle_.find(size); found != idle_.end()) {
    memory = std::move(idle_.extract(found).mapped());
    idle_bytes_ -= size;
  } else {
    if (idle_bytes_ > 2 * peak_bytes_) release_idle();  // Sizes that keep changing must not pile up.
    try {
      memory = pin_(size);
    } catch (const OutOfMemory&) {
      release_idle();
      memory = pin_(size);
    }
  }
  live_bytes_ += size;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  return {memory.get(), [this, memory, size](std::byte* /*data*/) mutable {
            const std::scoped_lock returning(mutex_);
            idle_.emplace(size, std::move(memory));
            live_bytes_ -= size;
            idle_bytes_ += size;
          }};
}

void Uploader::upload(void* to, const void* from, int64_t bytes) {
  Stream& compute = device_.stream(StreamRole::compute);
  const std::scoped_lock lock(mutex_);
  for (int64_t at = 0; at < bytes; at += kChunkBytes) {
    const int64_t length = std::min(kChunkBytes, bytes - at);
    for (; !staged_.empty(); staged_.pop_front()) {
      if (staged_bytes_ + length > kMaxInFlight) staged_.front().copied->synchronize();
      if (!staged_.front().copied->done()) break;
      staged_bytes_ -= staged_.front().bytes;
    }
    const std::shared_ptr<std::byte> buffer = pool_.acquire(length);
    std::memcpy(buffer.get(), static_cast<const std::byte*>(from) + at, length);
    device_.transfer(static_cast<std::byte*>(to) + at, buffer.get(), length, compute);
    staged_.push_back({buffer, length, compute.record()});
    staged_bytes_ += length;
  }
}

}  // namespace cairn::cuda
