// Reductions. A long axis is cut into chunks of a fixed length, whose results are reduced in turn. That bounds
// the rounding error, and the result does not depend on the number of threads.
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/detail/formulas.h"

namespace cairn::cpu {
namespace {

template <class T, Reduction R>
struct Reducer {
  using Limits = std::numeric_limits<T>;
  static constexpr T kLargest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static constexpr T kSmallest = Limits::has_infinity ? -kLargest : Limits::min();
  static constexpr T kIdentity = R == Reduction::max ? kSmallest : (R == Reduction::min ? kLargest : 0);
  static constexpr Reduction kOfPartials = R == Reduction::sum_of_squares ? Reduction::sum : R;

  static Vec<T> merge(Vec<T> a, Vec<T> b) {
    if constexpr (R == Reduction::max) return formula::Maximum::value(a, b);
    if constexpr (R == Reduction::min) return formula::Minimum::value(a, b);
    return a + b;
  }
  static Vec<T> add(Vec<T> total, const T* values) {
    const Vec<T> x = Vec<T>::load(values);
    return merge(total, R == Reduction::sum_of_squares ? x * x : x);
  }
};

/// How much of a run to read at once: whole vectors are read where they lie, which pays if there are many.
template <class T>
int64_t direct_part(int64_t count) {
  return count < 8 * kLanes<T> ? count : count - count % kLanes<T>;
}

/// Reduces elements [first, first + count) to one vector.
template <class T, Reduction R>
Vec<T> reduce_run(const Elements& in, int64_t first, int64_t count, T* buffer) {
  using Op = Reducer<T, R>;
  constexpr int64_t kChains = 4;  // Side by side, since each step waits for the one before.
  constexpr int64_t kStep = kChains * kLanes<T>;
  Vec<T> total = Op::kIdentity;
  for (int64_t done = 0, run = 0; done < count; done += run) {
    run = direct_part<T>(std::min(kBlock, count - done));
    const T* values = in.read(first + done, run, buffer, Op::kIdentity);
    std::array<Vec<T>, kChains> parts;
    parts.fill(Op::kIdentity);
    int64_t i = 0;
    for (; i + kStep <= run; i += kStep) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < kChains; ++j) parts[j] = Op::add(parts[j], values + i + j * kLanes<T>);
    }
    for (; i < run; i += kLanes<T>) parts[0] = Op::add(parts[0], values + i);
    total = Op::merge(total, Op::merge(Op::merge(parts[0], parts[1]), Op::merge(parts[2], parts[3])));
  }
  return total;
}

/// Reduces `count` rows of `width` elements to one. They start at `first`, `pitch` elements apart.
template <class T, Reduction R>
void reduce_rows(const Elements& in, int64_t first, int64_t count, int64_t width, int64_t pitch, T* buffer,
                 T* totals) {
  using Op = Reducer<T, R>;
  std::fill_n(totals, padded<T>(width), Op::kIdentity);
  const int64_t group_size = width % kLanes<T> == 0 ? kBlock / pitch : 0;  // Short rows are read together.
  for (; group_size > 1 && count >= group_size; count -= group_size, first += group_size * pitch) {
    const T* values = in.read(first, group_size * pitch, buffer);
    for_vectors<T>(width, [&](int64_t i) {
      Vec<T> total = Vec<T>::load(totals + i);
      for (int64_t row = 0; row < group_size; ++row) total = Op::add(total, values + row * pitch + i);
      total.store(totals + i);
    });
  }
  for (; count > 0; --count, first += pitch) {
    for (int64_t done = 0, run = 0; done < width; done += run) {
      run = direct_part<T>(width - done);
      const T* values = in.read(first + done, run, buffer);
      for_vectors<T>(run, [=, sums = totals + done](int64_t i) {
        Op::add(Vec<T>::load(sums + i), values + i).store(sums + i);
      });
    }
  }
}

/// Reduces the middle axis of `in`, seen as [outer, length, inner], into `out`.
template <class T, Reduction R>
void reduce_middle(const Elements& in, int64_t outer, int64_t length, int64_t inner, const Elements& out) {
  using Op = Reducer<T, R>;
  const int64_t chunk = inner == 1 ? 4 * kBlock : 128;
  const int64_t chunks = std::max<int64_t>(ceil_div(length, chunk), 1);
  const bool counts = std::is_same_v<T, float> && !is_floating(out.dtype());
  const DType dtype = counts ? DType::i64 : dtype_of<T>();
  const Array partials = chunks == 1 ? Array() : Array::workspace({outer, chunks, inner}, dtype);
  const Elements results = chunks == 1 ? out : Elements(partials);
  const int64_t strips = ceil_div(inner, kBlock);
  const int64_t tasks = outer * chunks * strips;

  const int workers = choose_worker_count(tasks, std::min(chunk, length) * std::min(inner, kBlock));
  parallel_for(workers, tasks, [&](int64_t begin, int64_t end, int /*worker*/) {
    alignas(kVectorBytes) T buffer[kBlock];
    alignas(kVectorBytes) T totals[kBlock];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t result_row = task / strips;
      const int64_t start = result_row % chunks * chunk;
      const int64_t first = result_row / chunks * length + start;
      const int64_t count = std::min(chunk, length - start);
      if (inner == 1) {  // Along the vectors, one number per task.
        const int64_t slot = (task - begin) % kBlock;
        totals[slot] = fold(reduce_run<T, R>(in, first, count, buffer), Op::merge);
        if (slot == kBlock - 1 || task == end - 1) results.write(task - slot, slot + 1, totals);
      } else {  // Across the vectors, one strip of columns per task.
        const int64_t column = task % strips * kBlock;
        const int64_t width = std::min(kBlock, inner - column);
        reduce_rows<T, R>(in, first * inner + column, count, width, inner, buffer, totals);
        results.write(result_row * inner + column, width, totals);
      }
    }
  });
  if (chunks == 1) return;
  (counts ? reduce_middle<int64_t, Op::kOfPartials> : reduce_middle<T, Op::kOfPartials>)(results, outer, chunks,
                                                                                         inner, out);
}

}  // namespace

void CpuBackend::reduce(Reduction reduction, const Array& x, const Array& out) {
  if (out.numel() == 0) return;
  // Order the axes as: retained, reduced, then retained ones that are innermost in memory, if they fill a
  // vector. Very short sums would leave most lanes idle, so they too run across the retained axes.
  constexpr int64_t kFewLanes = 8;
  const int64_t length = x.numel() / out.numel();
  const auto is_retained = [&](int64_t axis) { return x.shape()[axis] == out.shape()[axis]; };
  Dims order = x.layout().memory_order();
  const auto move_first = [&](int64_t* end, const auto& predicate) {
    for (int64_t *next = order.begin(), *axis = next; axis != end; ++axis) {
      if (predicate(*axis)) std::rotate(next++, axis, axis + 1);
    }
  };
  move_first(order.end(), [&](int64_t axis) { return x.strides()[axis] == 0; });
  if (length < kFewLanes) move_first(order.end(), [&](int64_t axis) { return !is_retained(axis); });
  int64_t* inner_axes = order.end();
  int64_t inner = 1;
  while (inner_axes != order.begin() && is_retained(inner_axes[-1])) inner *= x.shape()[*--inner_axes];
  if (inner < kFewLanes) {
    inner_axes = order.end();
    inner = 1;
  }
  move_first(inner_axes, is_retained);

  const Elements in(x, x.layout().permuted(order));
  const Elements results(out, out.layout().permuted(order));
  const int64_t outer = out.numel() / inner;
  // A float counts a chunk of bools exactly, in twice as many lanes as an i64 has.
  const bool counts = x.dtype() == DType::boolean && reduction == Reduction::sum && !is_floating(out.dtype());
  with_compute_type(counts ? DType::f32 : promote(x.dtype(), out.dtype()), [&]<class T>(T) {
    constexpr std::array kKernels{reduce_middle<T, Reduction::sum>, reduce_middle<T, Reduction::sum_of_squares>,
                                  reduce_middle<T, Reduction::max>, reduce_middle<T, Reduction::min>};
    kKernels.at(static_cast<size_t>(reduction))(in, outer, length, inner, results);
  });
}

void CpuBackend::sum_of_squares(std::span<const Array> arrays, const Array& out) {
  for (int64_t i = 0; i < std::ssize(arrays); ++i) {
    const Array total = out.sliced(0, i, 1);
    const auto compute_total = [&](DType dtype) {
      const Array sum = Array::workspace(Shape::filled(arrays[i].dim(), 1), dtype);
      reduce(Reduction::sum_of_squares, arrays[i], sum);
      copy(sum.reshaped({1}), total);
    };
    if (arrays[i].dtype() != DType::f64) {  // f32 is faster, but may overflow or underflow.
      compute_total(DType::f32);
      if (is_accurate_f32_sum_of_squares(*total.data<double>())) continue;
    }
    compute_total(DType::f64);
  }
}

}  // namespace cairn::cpu
