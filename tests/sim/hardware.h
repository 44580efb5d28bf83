// The simulated accelerator's streams and memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <random>

#include "cairn/tensor/detail/host_queue.h"
#include "cairn/tensor/memory/allocator.h"
#include "tests/sim/sim.h"

namespace cairn::sim {

/// A thread that runs queued work in order. It is never destroyed.
class ThreadStream final : public Stream, public HostQueue {
 public:
  /// One work item in `delay_one_in` is delayed.
  explicit ThreadStream(int delay_one_in);

  void launch(std::function<void()> work) override;
  void set_delays(uint64_t seed, std::chrono::microseconds longest);

  std::shared_ptr<const Event> record() override;
  void wait(const Event& event) override;
  void synchronize() override;

 private:
  class StreamEvent;
  struct Work {
    std::function<void()> run;
    std::chrono::microseconds delay;
  };

  [[noreturn]] void serve();

  const int delay_one_in_;
  std::mutex mutex_;
  std::condition_variable queued_, advanced_;
  std::deque<Work> queue_;
  int64_t launched_ = 0, finished_ = 0;
  std::exception_ptr failure_;
  std::mt19937_64 random_;
  std::chrono::microseconds longest_delay_{};
};

/// All ones: NaN in every floating type, and an index that is out of range.
void poison(std::byte* host, int64_t bytes);

/// Hands out addresses that the host cannot touch. The memory behind them is at a fixed distance.
class DevicePages final : public Pages {
 public:
  explicit DevicePages(Stream& compute);

  /// Fine enough for the small budgets of tests.
  int64_t size() const override { return int64_t{16} << 10; }
  std::byte* reserve(int64_t bytes) override;
  bool commit(std::byte* page) override;
  void decommit(std::byte* page) override;
  bool is_slow() const override { return true; }

  /// The memory behind a device address. A host address stays as it is.
  std::byte* resolve(const void* address) const;
  void set_capacity(int64_t bytes) { capacity_ = bytes; }

 private:
  static constexpr int64_t kAddresses = int64_t{64} << 30;

  Stream& compute_;
  std::byte* base_;
  int64_t reserved_ = 0, committed_ = 0;
  std::atomic<int64_t> capacity_ = 0;
};

}  // namespace cairn::sim
