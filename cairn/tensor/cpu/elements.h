// Kernels see arrays through `Elements`, which hands them short runs in their compute type, contiguous and
// padded to whole vectors. So a kernel is written once for all dtypes and strides, and has no loop for a tail.
// A run that already has that form is not copied.
#pragma once

#include <algorithm>

#include "cairn/tensor/cpu/vec.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn::cpu {

/// The length of run that elementwise kernels use: a few such buffers stay in the first-level cache.
inline constexpr int64_t kBlock = 1024;

/// The offset of the element at a row-major position among the first `axes` axes.
inline int64_t offset_at(const Layout& layout, int64_t position, int axes) {
  int64_t offset = layout.offset;
  for (int axis = axes - 1; axis > 0; --axis) {
    offset += position % layout.shape[axis] * layout.strides[axis];
    position /= layout.shape[axis];
  }
  return axes > 0 ? offset + position * layout.strides[0] : offset;
}
inline int64_t offset_at(const Layout& layout, int64_t position) {
  return offset_at(layout, position, layout.shape.size());
}

/// Whether a row takes one element from each cache line of an array that is large enough for that to matter,
/// while another axis runs along those lines.
bool is_transposed_in_memory(const Layout& layout);

/// Calls `fill(target)`, where the target is `out` or, if that lies crosswise, rows that are then copied to it.
void fill_by_rows(const Array& out, const auto& fill) {
  if (!is_transposed_in_memory(out.layout())) return fill(out);
  const Array rows = Array::empty(out.shape(), out.dtype(), {}, MemoryCategory::workspace);
  fill(rows);
  backend(out.device()).copy(rows, out);
}

/// An array's elements, by row-major position. The array must outlive this object.
class Elements {
 public:
  Elements() = default;
  /// An undefined array gives an object that tests false.
  explicit Elements(const Array& array) {
    if (array.defined()) *this = Elements(array, array.layout());
  }
  Elements(const Array& array, const Layout& layout)
      : base_(array.storage()->data()),
        dtype_(array.dtype()),
        size_(size_of(dtype_)),
        layout_(layout.collapsed()) {}
  /// For reading everything once. An array that lies crosswise is first copied, tile by tile, into workspace.
  static Elements by_rows(const Array& array);

  explicit operator bool() const { return base_ != nullptr; }

  DType dtype() const { return dtype_; }
  /// For `choose_worker_count`: an element that has its cache line to itself costs as much as several.
  int64_t cost() const {
    return layout_.shape.size() == 1 && layout_.strides[0] <= 1 ? 1 : (layout_.strides[-1] > 1 ? 8 : 2);
  }
  bool has_long_runs() const {
    return std::abs(layout_.strides[-1]) <= 1 && layout_.shape[-1] >= kLanes<float>;
  }
  /// In as few axes as possible. Strides count elements.
  const Layout& layout() const { return layout_; }

  /// Returns elements [first, first + count), followed by `padding` up to a whole vector.
  template <class T>
  const T* read(int64_t first, int64_t count, T* buffer, std::type_identity_t<T> padding = 0) const {
    if (const T* direct = in_place<T>(first, count)) return direct;
    if (count > 0) Vec<T>(padding).store(buffer + padded<T>(count) - kLanes<T>);
    copy_out(first, count, buffer, dtype_of<T>());
    return buffer;
  }
  template <class T>
  T at(int64_t position) const {
    if (dtype_ == dtype_of<T>()) return *reinterpret_cast<const T*>(locate(position).address);
    T value{};
    copy_out(position, 1, &value, dtype_of<T>());
    return value;
  }

  /// Where to compute a run that will then be passed to `write`: the array itself if possible, else `buffer`.
  template <class T>
  T* target(int64_t first, int64_t count, T* buffer) const {
    T* direct = in_place<T>(first, count);
    return direct != nullptr ? direct : buffer;
  }
  template <class T>
  void write(int64_t first, int64_t count, const T* values) const {
    if (values != in_place<T>(first, count)) copy_in(first, count, values, dtype_of<T>());
  }

  /// Plain conversions to and from contiguous memory, with no padding.
  void copy_out(int64_t first, int64_t count, void* to, DType dtype) const;
  void copy_in(int64_t first, int64_t count, const void* from, DType dtype) const;

  /// Where an element is, and how many from it on are evenly spaced, `layout().strides[-1]` apart.
  struct Location {
    std::byte* address;
    int64_t remaining;
  };
  Location locate(int64_t position) const {
    const int last = std::max(layout_.shape.size() - 1, 0);
    const int64_t width = layout_.shape[last], row = last > 0 ? position / width : 0;
    const int64_t column = position - row * width;
    return {base_ + (offset_at(layout_, row, last) + column * layout_.strides[last]) * size_, width - column};
  }
  /// The address of a run if it is contiguous, otherwise null.
  std::byte* address(int64_t first, int64_t count) const {
    if (layout_.strides[-1] != 1) return nullptr;
    const Location location = locate(first);
    return count <= location.remaining ? location.address : nullptr;
  }

 private:
  template <class T>
  T* in_place(int64_t first, int64_t count) const {
    return dtype_ == dtype_of<T>() && count % kLanes<T> == 0 ? reinterpret_cast<T*>(address(first, count))
                                                             : nullptr;
  }
  void for_runs(int64_t first, int64_t count, const auto& body) const;

  std::byte* base_ = nullptr;
  DType dtype_ = DType::f32;
  int64_t size_ = 0;
  Layout layout_;
  std::shared_ptr<Storage> copy_;
};

}  // namespace cairn::cpu
