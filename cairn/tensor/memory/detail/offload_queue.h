// The worker thread of an `OffloadStore`, and the transfers that wait for it.
#pragma once

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "cairn/tensor/offload_store.h"

namespace cairn {

enum class Direction : uint8_t { read, write };

/// Runs transfers one at a time: reads first, since backward is waiting for them, and writes in order. Those
/// that a device's copy stream runs by itself, it only times.
class TransferQueue {
 public:
  TransferQueue();
  /// Every transfer must be gone.
  ~TransferQueue();

  Traffic traffic(Direction direction);
  /// Waits until no transfer is left to run or to time.
  void synchronize();

 private:
  friend class Transfer;

  struct Lane {
    std::deque<Transfer*> waiting;
    Traffic traffic;
  };

  /// A transfer on a copy stream, whose host memory must last until it is done.
  struct Streamed {
    Direction direction;
    int64_t bytes;
    std::shared_ptr<const Event> ready, done;
    std::shared_ptr<std::byte> memory;
  };

  Lane& lane(Direction direction) { return lanes_[static_cast<size_t>(direction)]; }
  void work();
  void run_first(Lane& lane, std::unique_lock<std::mutex>& lock);
  void time_first(std::unique_lock<std::mutex>& lock);
  bool has_work() const {
    return !lanes_[0].waiting.empty() || !lanes_[1].waiting.empty() || !streamed_.empty();
  }

  std::mutex mutex_;
  std::condition_variable queued_, finished_;
  std::array<Lane, 2> lanes_;
  std::deque<Streamed> streamed_;
  bool closing_ = false, running_ = false;
  std::thread worker_;
};

/// One copy between an extent and a storage, which must both outlive it.
///
/// It starts after the work now queued on the compute stream: that work may be producing the data to write,
/// or still using the memory to read into under its previous owner. If the extent is pinned memory, it is the
/// compute stream that waits for the transfer, and the host goes on.
class Transfer {
 public:
  Transfer(TransferQueue& queue, Direction direction, Extent& extent, const Storage& storage);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  /// Cancels the transfer, or waits for it if it has begun.
  ~Transfer();

  bool done() const;
  /// Returns the transfer's failure, if any. A read that is waited for goes to the head of the queue.
  std::exception_ptr wait();

 private:
  friend class TransferQueue;

  enum class State : uint8_t { waiting, running, done };

  /// Returns the seconds that the copy itself took.
  double run();

  TransferQueue& queue_;
  Direction direction_;
  Extent& extent_;
  std::byte* data_;
  int64_t bytes_;
  Stream& compute_;
  std::shared_ptr<const Event> ready_;
  std::shared_ptr<const Event>
      streamed_;  // Its end on the copy stream, until the compute stream waits for that.
  State state_ = State::waiting;
  std::exception_ptr failure_;
};

}  // namespace cairn
