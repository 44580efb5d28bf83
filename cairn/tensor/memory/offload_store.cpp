#include "cairn/tensor/offload_store.h"

#include <algorithm>
#include <utility>

#include "cairn/tensor/memory/detail/offload_queue.h"
#include "cairn/tensor/memory/detail/offload_tier.h"
#include "cairn/tensor/observer.h"

namespace cairn {

DeferredWriteErrors::DeferredWriteErrors()
    : outer_(std::exchange(get_thread_state<DeferredWriteErrors*>(), this)) {}
DeferredWriteErrors::~DeferredWriteErrors() { get_thread_state<DeferredWriteErrors*>() = outer_; }

void DeferredWriteErrors::rethrow_error() const {
  if (error_) std::rethrow_exception(error_);
}

std::shared_ptr<OffloadStore> OffloadStore::open(const OffloadOptions& options) {
  return std::shared_ptr<OffloadStore>(new OffloadStore(options));
}

OffloadStore::OffloadStore(const OffloadOptions& options)
    : options_(options), tier_(open_tier(options)), queue_(std::make_unique<TransferQueue>()) {}

OffloadStore::~OffloadStore() = default;

std::shared_ptr<OffloadedCopy> OffloadStore::write(std::shared_ptr<Storage> storage) {
  check(storage != nullptr, "offload: there is no storage to write");
  std::shared_ptr<OffloadedCopy> copy(new OffloadedCopy(
      shared_from_this(), {{storage->count()}, storage->dtype(), storage->device(), storage->category()}));
  copy->id_ = storage->id();
  copy->original_ = copy->unwritten_ = std::move(storage);
  if (!saves_memory(copy->device_)) return copy;
  copy->extent_ = tier_->reserve(copy->bytes(), copy->device_);
  copy->is_stored_ = true;
  stats_.stored.add(copy->bytes());
  copy->write_ = std::make_unique<Transfer>(*queue_, Direction::write, *copy->extent_, *copy->unwritten_);
  Observer::notify(&Observer::offloaded, *copy->unwritten_);
  writing_.push_back(copy.get());
  stats_.in_flight.add(copy->bytes());
  return copy;
}

std::shared_ptr<OffloadedCopy> OffloadStore::read_in_place(ElementReader reader, const ArrayType& type) {
  std::shared_ptr<OffloadedCopy> copy(new OffloadedCopy(shared_from_this(), type));
  copy->extent_ = make_reader_extent(std::move(reader), type);
  return copy;
}

bool OffloadStore::has_host_capacity(int64_t bytes, Device device) const {
  return tier_->has_host_capacity(bytes, device);
}

void OffloadStore::retire_writes() {
  while (!writing_.empty() && writing_.front()->write_->done()) {
    OffloadedCopy& copy = *writing_.front();
    writing_.pop_front();
    stats_.in_flight.add(-copy.bytes());
    copy.failure_ = std::exchange(copy.write_, nullptr)->wait();
    if (!copy.failure_) {
      copy.unwritten_.reset();
    } else if (!failure_) {
      failure_ = copy.failure_;
    }
  }
}

void OffloadStore::collect() {
  retire_writes();
  const std::exception_ptr failure = std::exchange(failure_, nullptr);
  if (!failure) return;
  DeferredWriteErrors* deferred_errors = get_thread_state<DeferredWriteErrors*>();
  if (deferred_errors == nullptr) std::rethrow_exception(failure);
  if (!deferred_errors->error_) deferred_errors->error_ = failure;
}

void OffloadStore::drain(int64_t bytes) {
  for (retire_writes(); !writing_.empty() && bytes_in_flight() > bytes; retire_writes()) {
    writing_.front()->write_->wait();
  }
  collect();
}

void OffloadStore::synchronize() { queue_->synchronize(); }

OffloadStats OffloadStore::stats() const {
  OffloadStats stats = stats_;
  stats.written = queue_->traffic(Direction::write);
  stats.read = queue_->traffic(Direction::read);
  return stats;
}

OffloadedCopy::OffloadedCopy(std::shared_ptr<OffloadStore> store, const ArrayType& type)
    : store_(std::move(store)),
      count_(type.shape.product()),
      dtype_(type.dtype),
      device_(type.device),
      category_(type.category) {}

OffloadedCopy::~OffloadedCopy() {
  if (write_ && std::erase(store_->writing_, this) > 0) store_->stats_.in_flight.add(-bytes());
  if (is_stored_) store_->stats_.stored.add(-bytes());
}

bool OffloadedCopy::written() {
  store_->retire_writes();
  return unwritten_ == nullptr;
}

void OffloadedCopy::wait_written() {
  if (write_) write_->wait();
  store_->retire_writes();
  if (!failure_) return;
  if (store_->failure_ == failure_) store_->failure_ = nullptr;
  std::rethrow_exception(failure_);
}

bool OffloadedCopy::start_read() {
  if (target_) return false;
  // An original that has been overwritten has another id.
  if (std::shared_ptr<Storage> original = original_.lock(); original && original->id() == id_) {
    target_ = std::move(original);
    return false;
  }
  auto target = std::make_shared<Storage>(count_, dtype_, device_, category_);
  read_ = std::make_unique<Transfer>(*store_->queue_, Direction::read, *extent_, *target);
  target_ = std::move(target);
  return true;
}

void OffloadedCopy::prefetch() {
  if (start_read()) ++store_->stats_.prefetches;
}

void OffloadedCopy::cancel_prefetch() noexcept {
  read_.reset();
  target_.reset();
}

std::shared_ptr<Storage> OffloadedCopy::fetch() {
  if (start_read()) ++store_->stats_.misses;
  std::shared_ptr<Storage> result = std::move(target_);
  if (const std::unique_ptr<Transfer> read = std::move(read_)) {
    if (const std::exception_ptr failure = read->wait()) std::rethrow_exception(failure);
    Observer::notify(&Observer::read_back, id_, *result);
    original_ = result;
    id_ = result->id();
  }
  store_->retire_writes();
  return result;
}

}  // namespace cairn
