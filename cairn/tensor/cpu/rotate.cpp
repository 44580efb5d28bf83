#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/detail/scalars.h"

namespace cairn::cpu {

void CpuBackend::rotate(const Array& x, const Array& cos, const Array& sin, bool inverse, const Array& out) {
  if (x.numel() == 0) return;
  const int64_t width = x.size(-1);
  const int64_t half = width / 2;
  // Rows go in the output's memory order, many at a time, since they are short.
  Dims order = out.layout().memory_order();
  std::stable_partition(order.begin(), order.end(), [&](int64_t axis) { return axis != x.dim() - 1; });
  const auto walk = [&](const Array& array, int64_t size) {
    return Elements(array, array.layout().expanded(x.shape().with(-1, size)).permuted(order));
  };
  const Elements in = walk(x, width), result = walk(out, width), cosines = walk(cos, half),
                 sines = walk(sin, half);
  const int64_t rows = x.numel() / width;
  const int64_t group = ceil_div(kBlock, width);

  with_float_type(x.dtype(), [&]<class T>(T) {
    const T sign = inverse ? -1 : 1;
    parallel_rows<T, 4>(ceil_div(rows, group), group * width, [&](int64_t index, auto buffers) {
      const int64_t row = index * group;
      const int64_t count = std::min(group, rows - row);
      const T* values = in.read(row * width, count * width, buffers[0]);
      const T* c = cosines.read(row * half, count * half, buffers[1]);
      const T* s = sines.read(row * half, count * half, buffers[2]);
      T* const start = result.target(row * width, count * width, buffers[3]);
      for (T* y = start; y != start + count * width; y += width, values += width, c += half, s += half) {
        int64_t i = 0;
        for (; i + kLanes<T> <= half; i += kLanes<T>) {
          using V = Vec<T>;
          const auto [first, second] = rotate_point(V::load(values + i), V::load(values + half + i),
                                                    V::load(c + i), V::load(s + i) * sign);
          first.store(y + i);
          second.store(y + half + i);
        }
        for (; i < half; ++i)
          std::tie(y[i], y[half + i]) = rotate_point(values[i], values[half + i], c[i], s[i] * sign);
      }
      result.write(row * width, count * width, start);
    });
  });
}

}  // namespace cairn::cpu
