#include "cairn/autograd/detail/grad_slot.h"

#include "cairn/autograd/detail/tiled.h"
#include "cairn/autograd/ops/elementwise.h"

namespace cairn {

void GradSlot::check_complete() const {
  check(!partial_,
        "grad: a backward pass failed after adding to this gradient; call zero_grad and repeat the step");
}

Tensor GradSlot::get() const {
  const std::lock_guard lock(mutex_);
  check_complete();
  return evictable_.defined() ? Tensor(evictable_.pin()) : tensor_;
}

bool GradSlot::has_value() const {
  const std::lock_guard lock(mutex_);
  check_complete();
  return tensor_.defined() || evictable_.defined();
}

EvictableArray& GradSlot::get_evictable() {
  const std::lock_guard lock(mutex_);
  check_complete();
  if (tensor_.defined()) store(Tensor(tensor_.array()));
  return evictable_;
}

void GradSlot::set(Tensor gradient) {
  const std::lock_guard lock(mutex_);
  store(std::move(gradient));
  partial_ = false;
}

void GradSlot::add(Tensor gradient) {
  const std::lock_guard lock(mutex_);
  if (find_proxied(gradient.array()) != nullptr) {
    const bool is_compatible = gradient.dtype() == dtype_ && gradient.device() == device_ && !tensor_.defined();
    if (is_compatible && evictable_.defined()) return add_tiles(evictable_, gradient.array());
    EvictableArray table = take_proxied(std::move(gradient).take_array());
    if (is_compatible) return (evictable_ = std::move(table)).follow(parameter_key_, kGradientRole);
    gradient = Tensor(table.pin());
  }
  gradient = gradient.to(device_);
  if (evictable_.defined() && evictable_.is_tiled() && !gradient.requires_grad())
    return add_tiles(evictable_, gradient.array());
  if (Tensor previous = take(); previous.defined()) gradient = std::move(previous) + std::move(gradient);
  store(std::move(gradient));
}

bool GradSlot::empty() const {
  const std::lock_guard lock(mutex_);
  return !tensor_.defined() && !evictable_.defined() && !partial_;
}

std::vector<std::shared_ptr<Storage>> GradSlot::get_resident_storages() const {
  const std::lock_guard lock(mutex_);
  return tensor_.defined() ? std::vector{tensor_.array().storage()} : evictable_.get_resident_storages();
}

void GradSlot::mark_partial() {
  const std::lock_guard lock(mutex_);
  partial_ = true;
}

void GradSlot::convert(Device device, DType dtype) {
  const std::lock_guard lock(mutex_);
  device_ = device;
  dtype_ = dtype;
  store(evictable_.defined() ? Tensor(evictable_.pin()) : tensor_);
}

Tensor GradSlot::take() {
  Tensor gradient = evictable_.defined() ? Tensor(evictable_.pin()) : std::move(tensor_);
  store({});
  return gradient;
}

void GradSlot::store(Tensor gradient) {
  EvictableArray evictable;
  if (gradient.defined()) gradient = gradient.to(device_).to(dtype_);
  if (gradient.defined() && !gradient.requires_grad()) {
    Array array = std::move(gradient).take_array();
    gradient = {};
    if (belongs_to_parameter()) {
      evictable = EvictableArray(std::move(array), MemoryCategory::gradients);
      evictable.follow(parameter_key_, kGradientRole);
    } else {
      if (!array.covers_storage()) array = std::move(array).writable(MemoryCategory::gradients);
      if (array.is_sole_owner()) array.storage()->set_category(MemoryCategory::gradients);
      gradient = Tensor(std::move(array));
    }
  }
  tensor_ = std::move(gradient);
  evictable_ = std::move(evictable);
}

}  // namespace cairn
