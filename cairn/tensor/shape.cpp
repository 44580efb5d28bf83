#include "cairn/tensor/shape.h"

#include <numeric>
#include <ostream>

namespace cairn {

Dims Dims::filled(int count, int64_t value) {
  Dims result;
  for (int i = 0; i < count; ++i) result.push_back(value);
  return result;
}

Dims Dims::with(int index, int64_t value) const {
  Dims result = *this;
  result[index] = value;
  return result;
}

Dims Dims::inserted(int index, int64_t value) const {
  if (index < 0) index += size_ + 1;  // The index of the new entry in the result.
  Dims result = range(0, index);
  result.push_back(value);
  for (int i = index; i < size_; ++i) result.push_back(values_[i]);
  return result;
}

Dims Dims::erased(int index) const {
  if (index < 0) index += size_;
  Dims result = range(0, index);
  for (int i = index + 1; i < size_; ++i) result.push_back(values_[i]);
  return result;
}

std::string to_string(const Dims& dims) {
  std::string text;
  for (const int64_t value : dims) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return '[' + text + ']';
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) { return out << to_string(dims); }

int resolve_axis(std::string_view op, int64_t axis, const Shape& shape) {
  check(-shape.size() <= axis && axis < shape.size(), "{}: axis {} is out of range for shape {}", op, axis,
        shape);
  return static_cast<int>(axis < 0 ? axis + shape.size() : axis);
}

Dims resolve_axes(std::string_view op, const Axes& axes, const Shape& shape) {
  Dims named;
  for (const int64_t axis : axes) {
    const int resolved = resolve_axis(op, axis, shape);
    check(!named.contains(resolved), "{}: axis {} appears twice in {}", op, resolved, Dims(axes));
    named.push_back(resolved);
  }
  Dims sorted;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (named.empty() || named.contains(axis)) sorted.push_back(axis);
  }
  return sorted;
}

void check_shape(std::string_view op, const Shape& shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  int64_t count = 1;
  for (const int64_t size : shape) {
    check(size >= 0, "{}: shape {} has a negative size", op, shape);
    const bool overflow = __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count);
    check(!overflow && count <= kMaxElements, "{}: shape {} has more than 2^56 elements", op, shape);
  }
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  for (int i = -shorter.size(); i < 0; ++i) {
    if (result[i] == 1) result[i] = shorter[i];
    check(shorter[i] == 1 || shorter[i] == result[i], "{}: shapes do not broadcast: {} and {}", op, a, b);
  }
  return result;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  if (from.size() > to.size()) return false;
  for (int i = -from.size(); i < 0; ++i) {
    if (from[i] != 1 && from[i] != to[i]) return false;
  }
  return true;
}

Dims inverse_permutation(const Dims& order) {
  Dims inverse = order;
  for (int i = 0; i < order.size(); ++i) inverse[order[i]] = i;
  return inverse;
}

Layout Layout::contiguous(const Shape& shape) {
  Layout result{shape, shape};
  int64_t stride = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    result.strides[i] = stride;
    stride *= std::max<int64_t>(shape[i], 1);
  }
  return result;
}

Layout Layout::dense(const Shape& shape, const Dims& order) {
  return contiguous(contiguous(shape).permuted(order).shape).permuted(inverse_permutation(order));
}

bool Layout::is_broadcast() const {
  for (int i = 0; i < shape.size(); ++i) {
    if (strides[i] == 0 && shape[i] > 1) return true;
  }
  return false;
}

Layout Layout::packed(const Shape& result) const {
  if (is_contiguous() || is_broadcast()) return contiguous(result);
  const Dims order = memory_order();
  // The stride of an axis of size 1 is arbitrary, so it does not determine the order.
  return dense(shape, order).is_contiguous() ? contiguous(result) : dense(result, order);
}

bool Layout::is_contiguous() const {
  int64_t stride = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    if (shape[i] != 1 && strides[i] != stride) return shape.product() == 0;
    stride *= shape[i];
  }
  return true;
}

Dims Layout::memory_order() const {
  Dims order = shape;
  std::iota(order.begin(), order.end(), 0);
  // An insertion sort is stable and, unlike std::stable_sort, allocates nothing.
  for (int i = 1; i < order.size(); ++i) {
    for (int j = i; j > 0 && strides[order[j]] > strides[order[j - 1]]; --j) std::swap(order[j], order[j - 1]);
  }
  return order;
}

int64_t Layout::extent() const {
  if (shape.product() == 0) return 0;
  int64_t last = 0;
  for (int i = 0; i < shape.size(); ++i) last += (shape[i] - 1) * strides[i];
  return last + 1;
}

Layout Layout::permuted(const Dims& order) const {
  Layout result = *this;
  for (int i = 0; i < order.size(); ++i) {
    result.shape[i] = shape[order[i]];
    result.strides[i] = strides[order[i]];
  }
  return result;
}

Layout Layout::transposed(int a, int b) const {
  Layout result = *this;
  std::swap(result.shape[a], result.shape[b]);
  std::swap(result.strides[a], result.strides[b]);
  return result;
}

Layout Layout::expanded(const Shape& to) const {
  Layout result{to, Dims::filled(to.size(), 0), offset};
  for (int i = -shape.size(); i < 0; ++i) {
    if (shape[i] == to[i]) result.strides[i] = strides[i];
  }
  return result;
}

Layout Layout::sliced(int axis, int64_t start, int64_t count, int64_t step) const {
  Layout result = *this;
  result.shape[axis] = count;
  if (count > 1) result.strides[axis] *= step;
  if (result.shape.product() > 0) result.offset += start * strides[axis];
  return result;
}

Layout Layout::collapsed() const {
  if (shape.product() <= 1) return {{shape.product()}, {1}, offset};
  Layout result{{}, {}, offset};
  for (int i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    if (!result.shape.empty() && result.strides[-1] == strides[i] * shape[i]) {
      result.shape[-1] *= shape[i];
      result.strides[-1] = strides[i];
    } else {
      result.shape.push_back(shape[i]);
      result.strides.push_back(strides[i]);
    }
  }
  return result;
}

std::optional<Layout> Layout::reshaped(const Shape& to) const {
  Layout result = contiguous(to);
  result.offset = offset;
  if (is_contiguous()) return result;
  // Each new axis must lie within one run of evenly spaced elements.
  const Layout runs = collapsed();
  int run = runs.shape.size() - 1;
  int64_t used = 1;
  for (int i = to.size() - 1; i >= 0; --i) {
    if (used == runs.shape[run] && run > 0) {
      --run;
      used = 1;
    }
    result.strides[i] = runs.strides[run] * used;
    used *= to[i];
    if (runs.shape[run] % used != 0) return std::nullopt;
  }
  return result;
}

}  // namespace cairn
