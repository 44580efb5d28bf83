#include "cairn/tensor/array.h"

#include <atomic>
#include <utility>

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/observer.h"

namespace cairn {
namespace {

uint64_t new_id() {
  static std::atomic<uint64_t> last_id = 0;
  return last_id.fetch_add(1, std::memory_order_relaxed) + 1;
}

}  // namespace

Storage::Storage(int64_t count, DType dtype, Device device, MemoryCategory category)
    : owner_(&backend(device)),
      block_(owner_->allocator().allocate(count * size_of(dtype), category)),
      id_(new_id()),
      dtype_(dtype),
      device_(device) {
  Observer::notify(&Observer::allocated, *this);
}

Storage::~Storage() {
  if (owner_ == nullptr) return;
  const int64_t size = bytes();
  const MemoryCategory was = category();
  owner_->free(block_);
  Observer::notify(&Observer::freed, id_, device_, size, was);
}

void Storage::set_category(MemoryCategory category) {
  const MemoryCategory was = block_->category;
  if (owner_ == nullptr || category == was) return;
  owner_->allocator().recategorize(block_, category);
  Observer::notify(&Observer::changed, *this, id_, was);
}

void Storage::renew() {
  const uint64_t was = std::exchange(id_, new_id());
  if (owner_ != nullptr) Observer::notify(&Observer::changed, *this, was, category());
}

Array Array::empty(const Shape& shape, DType dtype, Device device, MemoryCategory category) {
  check_shape("tensor", shape);
  return {std::make_shared<Storage>(shape.product(), dtype, device, category), Layout::contiguous(shape)};
}

Array Array::from_host(const void* data, const Shape& shape, DType dtype, Device device) {
  Array result = empty(shape, dtype, device);
  backend(device).upload(result.bytes(), data, result.nbytes());
  return result;
}

void Array::to_host(void* data) const {
  const Array source = contiguous();
  Stream& queue = stream(device());
  backend(device()).transfer(data, source.bytes(), nbytes(), queue);
  queue.synchronize();
}

Array Array::reshaped(const Shape& to) const {
  if (const std::optional<Layout> layout = layout_.reshaped(to)) return view(*layout);
  return copy(dtype()).view(Layout::contiguous(to));
}

Array Array::copy(DType dtype, MemoryCategory category) const {
  Array result = empty(shape(), dtype, device(), category);
  backend(device()).copy(*this, result);
  return result;
}

Array Array::to(Device device) const {
  if (device == this->device()) return *this;
  Array host = this->device() == Device{} ? contiguous() : empty(shape(), dtype());
  if (this->device() != Device{}) to_host(host.bytes());
  return device == Device{} ? host : from_host(host.bytes(), shape(), dtype(), device);
}

Array Array::writable(MemoryCategory category) && {
  if (!is_sole_owner() || !layout_.is_contiguous()) return copy(dtype(), category);
  storage_->renew();
  storage_->set_category(category);
  layout_ = Layout::contiguous(shape());  // As a copy's: axes of size 1 may have had any stride.
  return std::move(*this);
}

}  // namespace cairn
