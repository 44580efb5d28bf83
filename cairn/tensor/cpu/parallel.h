#pragma once

#include <cstdint>

#include "cairn/tensor/array.h"
#include "cairn/tensor/cpu/vec.h"

namespace cairn::cpu {

/// How many threads it pays to use for `count` items that each cost about `cost` element operations.
int choose_worker_count(int64_t count, int64_t cost);

/// Calls `body(context, worker)` for each worker, on a thread each, and rethrows the first exception.
void run_workers(int workers, void (*body)(const void* context, int worker), const void* context);

/// Splits [0, count) evenly and calls `body(begin, end, worker)` for each part.
template <class Body>
void parallel_for(int workers, int64_t count, const Body& body) {
  if (workers <= 1) return body(0, count, 0);
  const auto part = [&](int worker) { body(count * worker / workers, count * (worker + 1) / workers, worker); };
  run_workers(
      workers, [](const void* context, int worker) { (*static_cast<decltype(&part)>(context))(worker); },
      &part);
}

/// Uninitialised, counted workspace: `count` aligned buffers of `size` elements. Kernels make it on the calling
/// thread, so that the memory counters do not depend on timing.
template <class T>
class Scratch {
 public:
  Scratch(int64_t count, int64_t size)
      : stride_(round_up(size, Allocator::kAlignment / sizeof(T))),
        memory_(Array::empty({count, stride_}, dtype_of<T>(), {}, MemoryCategory::workspace)),
        data_(memory_.data<T>()) {}

  T* operator[](int64_t i) const { return data_ + i * stride_; }

 private:
  int64_t stride_;
  Array memory_;
  T* data_;
};

/// Calls `body(row, buffers)` for each row, in parallel, with `N` buffers of at least `width` elements.
template <class T, int N>
void parallel_rows(int64_t rows, int64_t width, const auto& body, int64_t row_cost = 0) {
  const int workers = choose_worker_count(rows, std::max(width, row_cost));
  const Scratch<T> scratch(workers * N, width);
  parallel_for(workers, rows, [&](int64_t begin, int64_t end, int worker) {
    std::array<T*, N> buffers{};
    for (int i = 0; i < N; ++i) buffers[i] = scratch[worker * N + i];
    for (int64_t row = begin; row < end; ++row) body(row, buffers);
  });
}

/// Calls `body(T{})` with the type in which `dtype` is computed: float or double, or any of the three.
void with_float_type(DType dtype, const auto& body) { dtype == DType::f64 ? body(double{}) : body(float{}); }
void with_compute_type(DType dtype, const auto& body) {
  is_floating(dtype) ? with_float_type(dtype, body) : body(int64_t{});
}

}  // namespace cairn::cpu
