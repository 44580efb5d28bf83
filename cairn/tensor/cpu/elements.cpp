#include "cairn/tensor/cpu/elements.h"

#include "cairn/tensor/cpu/convert.h"
#include "cairn/tensor/cpu/lanes.h"

namespace cairn::cpu {

bool is_transposed_in_memory(const Layout& layout) {
  constexpr int64_t kMinSide = 16, kMinCount = 512;
  if (layout.shape.size() < 2 || layout.shape.product() < kMinCount) return false;
  const Layout runs = layout.collapsed();
  if (runs.strides[-1] <= 1 || runs.shape[-1] < kMinSide) return false;
  for (int axis = 0; axis < runs.shape.size(); ++axis) {
    if (runs.strides[axis] == 1 && runs.shape[axis] >= kMinSide) return true;
  }
  return false;
}

Elements Elements::by_rows(const Array& array) {
  if (!array.defined() || !is_transposed_in_memory(array.layout())) return Elements(array);
  Array distinct = array;
  for (int axis = 0; axis < array.dim(); ++axis) {
    if (array.strides()[axis] == 0) distinct = distinct.sliced(axis, 0, 1);
  }
  const Array rows = distinct.copy(array.dtype(), MemoryCategory::workspace);
  Elements result(rows.expanded(array.shape()));
  result.copy_ = rows.storage();
  return result;
}

/// Calls `body(address, done, length)` for each run along the last axis.
[[gnu::always_inline]] inline void Elements::for_runs(int64_t first, int64_t count, const auto& body) const {
  if (count == 0) return;
  const Location start = locate(first);
  if (count <= start.remaining) return body(start.address, 0, count);
  body(start.address, 0, start.remaining);

  const int64_t width = layout_.shape[-1], height = layout_.shape[-2], step = layout_.strides[-2] * size_;
  for (int64_t done = start.remaining; done < count;) {
    std::byte* row = locate(first + done).address;
    // Until an axis other than the last two moves.
    const int64_t stop = std::min(count, done + (height - (first + done) / width % height) * width);
    for (; done < stop; done += width, row += step) body(row, done, std::min(width, stop - done));
  }
}

void Elements::copy_out(int64_t first, int64_t count, void* to, DType dtype) const {
  const int64_t size = size_of(dtype), stride = layout_.strides[-1];
  auto* const bytes = static_cast<std::byte*>(to);
  if (dtype == dtype_ && stride == 1) {
    return for_runs(first, count, [=](const std::byte* run, int64_t done, int64_t length) {
      copy_bytes(run, bytes + done * size, length * size);
    });
  }
  for_runs(first, count,
           [=, convert = converter(dtype_, dtype)](const std::byte* run, int64_t done, int64_t length) {
             convert(run, stride, bytes + done * size, 1, length);
           });
}

void Elements::copy_in(int64_t first, int64_t count, const void* from, DType dtype) const {
  const int64_t size = size_of(dtype), stride = layout_.strides[-1];
  const auto* const bytes = static_cast<const std::byte*>(from);
  if (dtype == dtype_ && stride == 1) {
    return for_runs(first, count, [=](std::byte* run, int64_t done, int64_t length) {
      copy_bytes(bytes + done * size, run, length * size);
    });
  }
  for_runs(first, count, [=, convert = converter(dtype, dtype_)](std::byte* run, int64_t done, int64_t length) {
    convert(bytes + done * size, 1, run, stride, length);
  });
}

}  // namespace cairn::cpu
