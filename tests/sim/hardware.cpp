#include "tests/sim/hardware.h"

#include <sys/mman.h>

#include <cstring>
#include <thread>
#include <utility>

#include "cairn/tensor/arithmetic.h"

namespace cairn::sim {
namespace {

thread_local int64_t waits = 0;

}  // namespace

int64_t host_waits() { return waits; }

class ThreadStream::StreamEvent final : public Event {
 public:
  StreamEvent(ThreadStream& stream, int64_t count) : stream_(stream), count_(count) {}

  bool done() const override {
    const std::scoped_lock lock(stream_.mutex_);
    return stream_.finished_ >= count_;
  }
  void synchronize() const override {
    ++waits;
    std::unique_lock lock(stream_.mutex_);
    stream_.advanced_.wait(lock, [&] { return stream_.finished_ >= count_; });
  }

 private:
  ThreadStream& stream_;
  int64_t count_;
};

ThreadStream::ThreadStream(int delay_one_in) : delay_one_in_(delay_one_in) {
  std::thread([this] { serve(); }).detach();
}

void ThreadStream::launch(std::function<void()> work) {
  {
    const std::scoped_lock lock(mutex_);
    const uint64_t delay = random_() % delay_one_in_ == 0 ? random_() % (longest_delay_.count() + 1) : 0;
    queue_.push_back({std::move(work), std::chrono::microseconds(delay)});
    ++launched_;
  }
  queued_.notify_one();
}

void ThreadStream::set_delays(uint64_t seed, std::chrono::microseconds longest) {
  const std::scoped_lock lock(mutex_);
  random_.seed(seed);
  longest_delay_ = longest;
}

std::shared_ptr<const Event> ThreadStream::record() {
  const std::scoped_lock lock(mutex_);
  return std::make_shared<StreamEvent>(*this, launched_);
}

void ThreadStream::wait(const Event& event) {
  if (const auto* stream_event = dynamic_cast<const StreamEvent*>(&event)) {
    launch([copy = *stream_event] { copy.synchronize(); });
  } else {
    event.synchronize();
  }
}

void ThreadStream::synchronize() {
  record()->synchronize();
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadStream::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    queued_.wait(lock, [&] { return !queue_.empty(); });
    Work work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    std::this_thread::sleep_for(work.delay);
    std::exception_ptr failure;
    try {
      std::exchange(work.run, nullptr)();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (!failure_) failure_ = std::move(failure);
    ++finished_;
    advanced_.notify_all();
  }
}

void poison(std::byte* host, int64_t bytes) { std::memset(host, 0xff, bytes); }

DevicePages::DevicePages(Stream& compute) : compute_(compute) {
  void* range =
      mmap(nullptr, 2 * kAddresses + kSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  check(range != MAP_FAILED, "sim: cannot reserve {} of addresses", format_bytes(2 * kAddresses));
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(range));
  base_ = static_cast<std::byte*>(range) + (round_up(address, kSize) - address);
}

std::byte* DevicePages::reserve(int64_t bytes) {
  if (bytes > capacity_ && bytes > kAddresses / 16) return nullptr;  // Addresses are never given back.
  return bytes <= kAddresses - reserved_ ? base_ + std::exchange(reserved_, reserved_ + bytes) : nullptr;
}

bool DevicePages::commit(std::byte* page) {
  if (committed_ + size() > capacity_ || mprotect(resolve(page), size(), PROT_READ | PROT_WRITE) != 0)
    return false;
  poison(resolve(page), size());
  committed_ += size();
  return true;
}

void DevicePages::decommit(std::byte* page) {
  compute_.record()->synchronize();  // Queued kernels may still use what the host has freed.
  madvise(resolve(page), size(), MADV_DONTNEED);
  committed_ -= size();
}

std::byte* DevicePages::resolve(const void* address) const {
  const bool on_device = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base_) < kAddresses;
  return static_cast<std::byte*>(const_cast<void*>(address)) + (on_device ? kAddresses : 0);
}

}  // namespace cairn::sim
