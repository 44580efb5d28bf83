#include <utility>

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/memory/detail/residency.h"
#include "cairn/tensor/observer.h"

namespace cairn {
namespace {

/// Reads on the calling thread. An accelerator's elements pass through a small buffer.
std::shared_ptr<Storage> read_storage(const ArrayType& type, const ElementReader& reader) {
  constexpr int64_t kChunkElements = int64_t{1} << 20;
  const int64_t count = type.shape.product(), element_size = size_of(type.dtype);
  auto storage = std::make_shared<Storage>(count, type.dtype, type.device, type.category);
  if (type.device == Device{}) {
    reader(0, count, storage->data());
    return storage;
  }
  std::vector<std::byte> buffer(std::min(count, kChunkElements) * element_size);
  for (int64_t first = 0; first < count; first += kChunkElements) {
    const int64_t length = std::min(kChunkElements, count - first);
    reader(first, length, buffer.data());
    backend(type.device).upload(storage->data() + first * element_size, buffer.data(), length * element_size);
  }
  return storage;
}

}  // namespace

ResidencyHandle::ResidencyHandle(ResidencyManager& manager, const ArrayType& type, uint64_t key, Origin origin)
    : manager_(manager), type_(type), origin_(std::move(origin)), entry_(manager.handles_.emplace(key, this)) {
  update_counters();
}

ResidencyHandle::~ResidencyHandle() {
  const auto lock = manager_.lock();
  manager_.handles_.erase(entry_);
  copy_.reset();
  origin_.storage.reset();
  update_counters();
}

void ResidencyHandle::set_key(uint64_t key) {
  auto node = manager_.handles_.extract(entry_);
  node.key() = key;
  entry_ = manager_.handles_.insert(std::move(node));
}

void ResidencyHandle::update_counters() {
  const int64_t bytes = is_resident() || is_prefetched() ? get_bytes() : 0;
  const int64_t dirty_bytes = is_dirty() ? bytes : 0, clean_bytes = bytes - dirty_bytes;
  manager_.dirty_bytes_ += dirty_bytes - std::exchange(counted_dirty_bytes_, dirty_bytes);
  manager_.clean_bytes_ += clean_bytes - std::exchange(counted_clean_bytes_, clean_bytes);
}

bool ResidencyHandle::is_pinned() const {
  // A write in flight shares the storage too. `written` may release it, so it must run first.
  const int own_references = copy_ && !copy_->written() ? 2 : 1;
  return origin_.storage.use_count() > own_references;
}

std::shared_ptr<Storage> ResidencyHandle::load() {
  check(!copy_ || thread_ != manager_.thread_ || thread_ == std::this_thread::get_id(),
        "another thread's MemoryBudget has evicted this tensor; use the model on that thread only");
  if (!copy_ && origin_.make) {
    std::shared_ptr<Storage> storage = origin_.make().storage();
    if (!origin_.is_repeatable) origin_.make = nullptr;
    return storage;
  }
  if (!is_prefetched()) manager_.traffic_.read_bytes[type_.category] += get_bytes();
  if (!copy_) {
    std::shared_ptr<Storage> storage = read_storage(type_, origin_.reader);
    Observer::notify(&Observer::read_back, uint64_t{0}, *storage);
    return storage;
  }
  return (std::exchange(copy_is_file_read_, false) ? std::exchange(copy_, nullptr) : copy_)->fetch();
}

void ResidencyHandle::restore() {
  Array array(load(), Layout::contiguous(type_.shape));
  if (!deferred_.empty()) array = std::move(array).writable(type_.category);
  for (const std::function<void(const Array&)>& function : deferred_) function(array);
  origin_.storage = array.storage();
}

bool ResidencyHandle::defer(const std::function<void(const Array&)>& function) {
  if (is_resident() || (!copy_ && !origin_.is_repeatable) || origin_.reader) return false;
  deferred_.push_back(function);
  return true;
}

Array ResidencyHandle::pin(OffloadStore* fixed_store) {
  if (!is_resident()) restore();
  update_counters();
  Array array(origin_.storage, Layout::contiguous(type_.shape));
  if (fixed_store == nullptr) {
    has_fixed_store_ = false;
    manager_.record_access(*this, /*is_write=*/false);
  } else {
    move_to(*fixed_store);
  }
  return array;
}

Array ResidencyHandle::pin_writable(bool has_fixed_store) {
  has_fixed_store_ = has_fixed_store;
  if (!is_resident()) restore();
  copy_.reset();
  deferred_.clear();
  origin_ = {.storage = std::move(origin_.storage)};
  update_counters();
  const Layout layout = Layout::contiguous(type_.shape);
  if (origin_.storage.use_count() > 1) {
    origin_.storage = Array(origin_.storage, layout).copy(type_.dtype, type_.category).storage();
  } else {
    origin_.storage->renew();
  }
  Array array(origin_.storage, layout);
  if (!has_fixed_store) manager_.record_access(*this, /*is_write=*/true);
  return array;
}

void ResidencyHandle::prefetch() {
  if (is_resident() || is_prefetched() || (!copy_ && !origin_.reader)) return;
  if (!manager_.reserve_for_prefetch(get_bytes())) return;
  const std::shared_ptr<OffloadedCopy> copy =
      copy_ ? copy_ : manager_.get_read_store().read_in_place(origin_.reader, type_);
  try {
    copy->prefetch();
  } catch (const OutOfMemory&) {
    return;  // The pin tries again, when less may be pinned.
  }
  copy_is_file_read_ = copy_ == nullptr;
  copy_ = copy;
  manager_.traffic_.read_bytes[type_.category] += get_bytes();
  update_counters();
}

void ResidencyHandle::cancel_prefetch() noexcept {
  if (copy_) copy_->cancel_prefetch();
  if (std::exchange(copy_is_file_read_, false)) copy_.reset();
  update_counters();
}

void ResidencyHandle::start_write(OffloadStore& store) {
  if (!is_dirty() && (copy_ || !origin_.reader || !store.has_host_capacity(get_bytes(), type_.device))) return;
  copy_ = store.write(origin_.storage);
  manager_.traffic_.written_bytes[type_.category] += get_bytes();
  update_counters();
}

void ResidencyHandle::move_to(OffloadStore& store) {
  has_fixed_store_ = true;
  if (!is_resident()) return;
  start_write(store);
  origin_.storage.reset();
  update_counters();
}

}  // namespace cairn
