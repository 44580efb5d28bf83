#include "cairn/tensor/memory/detail/pinned.h"

#include "cairn/tensor/detail/backend.h"

namespace cairn {

Array pinned_array(const Shape& shape, DType dtype, Device device) {
  struct Owner {
    Owner(int64_t bytes, DType type, Device reader)
        : memory(backend(reader).pinned(bytes)),
          block{.data = memory.get(), .requested = bytes},
          storage(block, type, {}) {
      storage.renew();
    }
    std::shared_ptr<std::byte> memory;
    Allocator::Block block;
    Storage storage;
  };
  const auto owner = std::make_shared<Owner>(shape.product() * size_of(dtype), dtype, device);
  return {{owner, &owner->storage}, Layout::contiguous(shape)};
}

std::shared_ptr<const Event> start_copy(const Array& from, const Array& to) {
  Backend& device = backend(from.device() == Device{} ? to.device() : from.device());
  Stream& queue = device.stream(StreamRole::copy);
  queue.wait(*device.stream(StreamRole::compute).record());
  device.transfer(to.bytes(), from.bytes(), from.nbytes(), queue);
  return queue.record();
}

}  // namespace cairn
