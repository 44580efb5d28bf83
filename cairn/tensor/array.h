#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cairn/tensor/dtype.h"
#include "cairn/tensor/memory/allocator.h"
#include "cairn/tensor/shape.h"

namespace cairn {

class Backend;

/// One block of a device's memory, holding elements of one type.
class Storage {
 public:
  Storage(int64_t count, DType dtype, Device device, MemoryCategory category);
  /// For back ends: borrows the memory that `block` describes. Both must outlive the storage.
  Storage(Allocator::Block& block, DType dtype, Device device)
      : block_(&block), dtype_(dtype), device_(device) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  std::byte* data() const { return block_->data; }
  int64_t bytes() const { return block_->requested; }
  int64_t count() const { return bytes() / size_of(dtype_); }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  MemoryCategory category() const { return block_->category; }
  void set_category(MemoryCategory category);

  /// Names the contents, not the address: no two values ever have the same id.
  uint64_t id() const { return id_; }
  /// Takes a new id, because the only owner is about to overwrite the contents.
  void renew();

 private:
  Backend* owner_ = nullptr;  // Null if the memory is borrowed.
  Allocator::Block* block_;
  uint64_t id_ = 0;
  DType dtype_;
  Device device_;
};

/// A strided view of a storage, with no gradient: what kernels and an op's `forward` work on.
///
/// Arrays are values. Write only into one that you have just made, or that `writable` gave you.
class [[nodiscard]] Array {
 public:
  Array() = default;
  Array(std::shared_ptr<Storage> storage, const Layout& layout)
      : storage_(std::move(storage)), layout_(layout) {}
  Array(const Array&) = default;
  Array(Array&&) noexcept = default;
  /// Only to an lvalue: assigning to a view would rebind a temporary and write no element.
  Array& operator=(const Array&) & = default;
  Array& operator=(Array&&) & noexcept = default;

  /// A contiguous array whose elements are not initialised.
  static Array empty(const Shape& shape, DType dtype, Device device = {},
                     MemoryCategory category = MemoryCategory::activations);
  /// The same, for a kernel's scratch space.
  static Array workspace(const Shape& shape, DType dtype, Device device = {}) {
    return empty(shape, dtype, device, MemoryCategory::workspace);
  }
  /// Copies `shape.product()` contiguous elements from host memory.
  static Array from_host(const void* data, const Shape& shape, DType dtype, Device device = {});
  /// Copies the elements, in row-major order, to host memory.
  void to_host(void* data) const;

  bool defined() const { return storage_ != nullptr; }
  const std::shared_ptr<Storage>& storage() const { return storage_; }
  const Layout& layout() const { return layout_; }
  const Shape& shape() const { return layout_.shape; }
  const Dims& strides() const { return layout_.strides; }
  int dim() const { return shape().size(); }
  int64_t size(Axis axis) const { return shape()[axis]; }
  int64_t numel() const { return shape().product(); }
  int64_t nbytes() const { return numel() * size_of(dtype()); }
  DType dtype() const { return storage_->dtype(); }
  Device device() const { return storage_->device(); }

  /// The address of the first element, on the array's device.
  std::byte* bytes() const { return storage_->data() + layout_.offset * size_of(dtype()); }
  template <Element T>
  T* data() const {
    check(dtype() == dtype_of<T>(), "data: the array holds {}, not {}", dtype(), dtype_of<T>());
    return reinterpret_cast<T*>(bytes());
  }

  Array view(const Layout& layout) const { return {storage_, layout}; }
  Array expanded(const Shape& to) const { return view(layout_.expanded(to)); }
  Array permuted(const Dims& order) const { return view(layout_.permuted(order)); }
  Array transposed(Axis a, Axis b) const { return view(layout_.transposed(a, b)); }
  Array sliced(Axis axis, int64_t start, int64_t count, int64_t step = 1) const {
    return view(layout_.sliced(axis, start, count, step));
  }
  /// All elements of the storage, in one axis.
  Array view_storage() const { return view(Layout::contiguous({storage_->count()})); }
  /// A view if strides allow it, otherwise a copy.
  Array reshaped(const Shape& to) const;

  /// True if every element of the storage appears in this array exactly once.
  bool covers_storage() const { return numel() == storage_->count() && layout_.is_dense(); }
  /// True if nothing else can see the storage, so that overwriting it is unobservable.
  bool is_sole_owner() const { return storage_.use_count() == 1 && covers_storage(); }

  /// A new contiguous array with these values, converted to `dtype`.
  Array copy(DType dtype, MemoryCategory category = MemoryCategory::activations) const;
  /// These three return the array itself if it already is as asked.
  Array to(DType dtype) const { return dtype == this->dtype() ? *this : copy(dtype); }
  Array to(Device device) const;
  Array contiguous() const { return layout_.is_contiguous() ? *this : copy(dtype()); }

  /// A contiguous array with these values that the caller may overwrite: this very memory if the array is its
  /// sole owner, otherwise a copy. The result counts under `category`.
  Array writable(MemoryCategory category = MemoryCategory::activations) &&;

 private:
  std::shared_ptr<Storage> storage_;
  Layout layout_;
};

using Arrays = std::vector<Array>;

/// The values as nested lists. A large array shows only the ends of each axis.
std::string to_string(const Array& array);

}  // namespace cairn
