#include "cairn/tensor/memory/detail/offload_queue.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <utility>

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/memory/detail/offload_tier.h"
#include "cairn/tensor/observer.h"

namespace cairn {
namespace {

/// How long `work` takes, which starts once `ready` is done.
double seconds_after(const Event& ready, const auto& work) {
  ready.synchronize();
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

TransferQueue::TransferQueue() : worker_([this] { work(); }) {}

TransferQueue::~TransferQueue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  queued_.notify_one();
  worker_.join();
}

Traffic TransferQueue::traffic(Direction direction) {
  const std::scoped_lock lock(mutex_);
  return lane(direction).traffic;
}

void TransferQueue::work() {
  // A write past the limit on file sizes must fail like any other, not end the process.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  std::unique_lock lock(mutex_);
  while (!closing_ || has_work()) {
    if (!has_work()) {
      queued_.wait(lock);
      continue;
    }
    Lane& next = lane(lane(Direction::read).waiting.empty() ? Direction::write : Direction::read);
    running_ = true;
    next.waiting.empty() ? time_first(lock) : run_first(next, lock);
    running_ = false;
    finished_.notify_all();
  }
}

void TransferQueue::run_first(Lane& lane, std::unique_lock<std::mutex>& lock) {
  Transfer& transfer = *lane.waiting.front();
  lane.waiting.pop_front();
  transfer.state_ = Transfer::State::running;
  lock.unlock();
  const double seconds = transfer.run();
  lock.lock();
  if (!transfer.failure_) {
    lane.traffic.count(transfer.bytes_);
    lane.traffic.time(transfer.bytes_, seconds);
  }
  transfer.state_ = Transfer::State::done;
}

void TransferQueue::time_first(std::unique_lock<std::mutex>& lock) {
  const Streamed transfer = std::move(streamed_.front());
  streamed_.pop_front();
  lock.unlock();
  const double seconds = seconds_after(*transfer.ready, [&] { transfer.done->synchronize(); });
  lock.lock();
  lane(transfer.direction).traffic.time(transfer.bytes, seconds);
}

void TransferQueue::synchronize() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return !running_ && !has_work(); });
}

Transfer::Transfer(TransferQueue& queue, Direction direction, Extent& extent, const Storage& storage)
    : queue_(queue),
      direction_(direction),
      extent_(extent),
      data_(storage.data()),
      bytes_(storage.bytes()),
      compute_(stream(storage.device())),
      ready_(compute_.record()) {
  std::shared_ptr<std::byte> memory = extent.pinned();
  if (memory) {
    Backend& device = backend(storage.device());
    Stream& copies = device.stream(StreamRole::copy);
    const bool writing = direction == Direction::write;
    copies.wait(*ready_);
    device.transfer(writing ? memory.get() : data_, writing ? data_ : memory.get(), bytes_, copies);
    streamed_ = copies.record();
  }
  {
    const std::scoped_lock lock(queue_.mutex_);
    if (streamed_) {
      state_ = State::done;
      queue_.lane(direction_).traffic.count(bytes_);
      queue_.streamed_.push_back({direction, bytes_, ready_, streamed_, std::move(memory)});
    } else {
      queue_.lane(direction_).waiting.push_back(this);
    }
  }
  queue_.queued_.notify_one();
}

Transfer::~Transfer() {
  try {
    if (streamed_) compute_.wait(*streamed_);
  } catch (const Error&) {
    // The device has failed, which the next use of it reports.
  }
  std::unique_lock lock(queue_.mutex_);
  if (state_ == State::waiting) std::erase(queue_.lane(direction_).waiting, this);
  queue_.finished_.wait(lock, [&] { return state_ != State::running; });
}

bool Transfer::done() const {
  if (streamed_) return streamed_->done();
  const std::scoped_lock lock(queue_.mutex_);
  return state_ == State::done;
}

std::exception_ptr Transfer::wait() {
  const Observed observed(Activity{Activity::Kind::wait, direction_ == Direction::read ? "read" : "write"});
  if (streamed_) compute_.wait(*std::exchange(streamed_, nullptr));
  std::unique_lock lock(queue_.mutex_);
  if (state_ == State::waiting && direction_ == Direction::read) {
    std::deque<Transfer*>& waiting = queue_.lane(direction_).waiting;
    const auto position = std::find(waiting.begin(), waiting.end(), this);
    std::rotate(waiting.begin(), position, position + 1);
  }
  queue_.finished_.wait(lock, [&] { return state_ == State::done; });
  return failure_;
}

double Transfer::run() {
  try {
    return seconds_after(*ready_,
                         [&] { direction_ == Direction::write ? extent_.write(data_) : extent_.read(data_); });
  } catch (...) {
    failure_ = std::current_exception();
    return 0;
  }
}

}  // namespace cairn
