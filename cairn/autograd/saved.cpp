#include "cairn/autograd/saved.h"

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/observer.h"

namespace cairn {
namespace {

class ResidentSource final : public Source {
 public:
  explicit ResidentSource(std::shared_ptr<Storage> storage) : storage_(std::move(storage)) {}
  std::shared_ptr<Storage> fetch() override { return storage_; }

 private:
  std::shared_ptr<Storage> storage_;
};

class HookedSource final : public SharingSource {
 public:
  HookedSource(std::any packed, std::shared_ptr<const SavedTensorHooks::Unpack> unpack, const Array& original)
      : packed_(std::move(packed)),
        unpack_(std::move(unpack)),
        layout_(original.layout()),
        dtype_(original.dtype()),
        device_(original.device()) {
    layout_.offset %= Allocator::kAlignment / size_of(dtype_);
  }

  const Layout& layout() const { return layout_; }

 private:
  std::shared_ptr<Storage> make() override {
    const Unrecorded unrecorded;
    const Tensor value = (*unpack_)(packed_);
    check(value.defined(), "SavedTensorHooks: unpack returned an undefined tensor");
    check(value.shape() == layout_.shape && value.dtype() == dtype_ && value.device() == device_,
          "SavedTensorHooks: unpack returned {} {} on {} for a saved {} {} on {}", value.dtype(), value.shape(),
          value.device(), dtype_, layout_.shape, device_);
    if (value.array().layout() == layout_) return value.array().storage();

    // Strides can select a kernel, so the values go back where they were. A broadcast axis is written once.
    Array from = value.array();
    Array to = Array::empty({layout_.offset + layout_.extent()}, dtype_, device_).view(layout_);
    for (int axis = 0; axis < to.dim(); ++axis) {
      if (to.strides()[axis] != 0 || to.size(axis) == 0) continue;
      from = from.sliced(axis, 0, 1);
      to = to.sliced(axis, 0, 1);
    }
    backend(device_).copy(from, to);
    return to.storage();
  }

  std::any packed_;
  std::shared_ptr<const SavedTensorHooks::Unpack> unpack_;
  Layout layout_;
  DType dtype_;
  Device device_;
};

Saved pack_with(SavedTensorPolicy* policy, const Array& array) {
  return policy != nullptr ? policy->pack(array) : Saved{keep(array.storage()), array.layout()};
}

}  // namespace

std::shared_ptr<Source> keep(std::shared_ptr<Storage> storage) {
  return std::make_shared<ResidentSource>(std::move(storage));
}

Saved SavedTensorPolicy::pack_outside(const Array& array) const { return pack_with(installed_.outer(), array); }

std::shared_ptr<Source> SavedTensorPolicy::pack_boundary(const Array& array) {
  // Other views of the storage share the source, so it must bring back all of it.
  return pack(array.covers_storage() ? array : array.view_storage()).source;
}

std::shared_ptr<Source> SavedTensorPolicy::pack_boundary_outside(const Array& array) const {
  SavedTensorPolicy* outer = installed_.outer();
  std::shared_ptr<Source> source = outer != nullptr ? outer->pack_boundary(array) : keep(array.storage());
  Observer::notify(&Observer::saved_boundary, array, source);
  return source;
}

Saved save(const Tensor& tensor) {
  if (tensor.source()) return {tensor.source(), tensor.array().layout()};
  return pack_with(modes().policy, tensor.array());
}

SavedTensorHooks::SavedTensorHooks(Pack pack, Unpack unpack)
    : pack_(std::move(pack)), unpack_(std::make_shared<const Unpack>(std::move(unpack))) {
  check(pack_ && *unpack_, "SavedTensorHooks: both pack and unpack are needed");
}

Saved SavedTensorHooks::pack(const Array& array) {
  const Unrecorded unrecorded;
  const auto source = std::make_shared<HookedSource>(pack_(Tensor(array)), unpack_, array);
  return {source, source->layout()};
}

}  // namespace cairn
