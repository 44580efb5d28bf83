// Launches the kernels of map_kernels.h and reduce_kernels.h.
#include "cairn/tensor/gpu/launcher.h"

namespace cairn::gpu {
namespace {

template <class T, int N>
void launch_map(const Launcher& launcher, MapKernel what, std::span<const MapOperand> operands,
                const Array& out) {
  using Kernel = Map<T, N>;
  Kernel kernel;
  kernel.code = Kernel::make_code(what.formula, what.part);
  // Walk the output in memory order, unless an operand depends on the row-major position.
  bool positional = false;
  for (int i = 0; i < N; ++i) {
    const auto* generated = std::get_if<Generated>(&operands[i]);
    if (generated == nullptr) continue;
    if (const auto* number = std::get_if<Scalar>(generated)) {
      kernel.operands[i] = {Kernel::Kind::constant, number->as<T>(), {}};
    } else {
      const auto* key = std::get_if<RandomKey>(generated);
      kernel.operands[i] = {key ? Kernel::Kind::random : Kernel::Kind::position, 0, key ? *key : RandomKey{}};
      positional = true;
    }
  }
  const bool reorder = !positional && !out.layout().is_contiguous();
  const auto walk = [&](const Array& array) {
    const Array broadcast = array.shape() == out.shape() ? array : array.expanded(out.shape());
    return reorder ? broadcast.permuted(out.layout().memory_order()) : broadcast;
  };
  std::array<Strided, N + 1> arrays;
  for (int i = 0; i < N; ++i) {
    if (const auto* array = std::get_if<const Array*>(&operands[i]))
      arrays[i] = launcher.strided(walk(**array));
  }
  const Array result = walk(out);
  arrays[N] = launcher.strided(result);
  const Rows<N + 1> rows = make_rows<N + 1>(result.shape(), Row::longest, arrays);
  if constexpr (std::is_same_v<T, float>) {
    if (!positional && AlignedPacks<N + 1>::can_index(rows))
      return launcher.per_pack(AlignedMap<N>{0, kernel.code, kernel.operands, AlignedPacks<N + 1>(rows)});
  }
  kernel.packs = Packs<T, N + 1>(rows);
  launcher.per_pack(kernel);
}

/// Reduces each chunk of the elements of each result. Returns the chunks' results, as [chunks, results], or
/// nothing if there was one chunk and `out` is complete.
template <class T>
Array reduce_chunks(const Launcher& launcher, Reduction reduction, const Array& array, const Array& out) {
  const Reducer<T> reducer{reduction};
  const Dims order = array.layout().memory_order();
  const Array x = array.permuted(order);
  const Shape retained = out.layout().permuted(order).shape;
  Shape reduced = x.shape();
  for (int axis = 0; axis < x.dim(); ++axis)
    reduced[axis] = reduced[axis] == retained[axis] ? 1 : reduced[axis];

  Array partials;
  const auto results = [&](int64_t chunks, Row row) {
    if (chunks > 1) partials = Array::workspace({chunks, out.numel()}, dtype_of<T>(), out.device());
    const Array first = chunks > 1 ? partials.view(Layout::contiguous(out.shape())) : out;
    return launcher.rows(retained, row, x, first.permuted(order));
  };
  const int64_t chunk_bytes = out.numel() * int64_t{sizeof(T)};
  const Rows<1> along = launcher.rows(reduced, Row::longest, x),
                across = launcher.rows(retained, Row::longest, x);
  if (reduced.product() >= kWarp && (across.width < kLanes<T> || along.first[0].step <= across.first[0].step)) {
    const Packs<T, 1> packs(along);
    const int64_t chunks = ceil_div(packs.size(), kChunkPacks);
    launcher(ReduceAlong<T>{chunks * out.numel(), choose_thread_count(min_i64(packs.size(), kBlockThreads)),
                            reducer, Divisor(chunks), chunk_bytes, results(chunks, Row::element), packs});
  } else if (reduced.product() > ReduceAcross<T>::kChunk && reduced.product() <= ReduceCached<T>::kMaxRows &&
             x.numel() <= ReduceCached<T>::kMaxElements) {
    const Packs<T, 2> packs(results(1, Row::longest));
    launcher(ReduceCached<T>{packs.size(), choose_thread_count(min_i64(reduced.product(), kBlockThreads)),
                             reducer, packs, launcher.rows(reduced, Row::element, x)});
  } else {
    const int64_t chunks = max_i64(ceil_div(reduced.product(), ReduceAcross<T>::kChunk), 1);
    const Packs<T, 2> packs(results(chunks, Row::longest));
    const Rows<1> terms = launcher.rows(reduced, Row::element, x);
    launcher(ReduceAcross<T>{chunks * packs.size(), reducer,
                             has_aligned_packs<T>(packs.rows) && steps_by_words(terms), Divisor(packs.size()),
                             chunk_bytes, packs, terms});
  }
  return partials;
}

/// Whether kernels in the float type `T` have anything to do for an array.
template <class T>
bool has_elements_computed_in(const Array& array) {
  return array.numel() > 0 && compute_dtype(array.dtype()) == dtype_of<T>();
}

}  // namespace

void GpuBackend::copy(const Array& from, const Array& to) {
  const std::array<MapOperand, 1> operands{&from};
  map({formula::id<formula::Copy>(), formula::kValue, compute_dtype(from.dtype())}, operands, to);
}

void GpuBackend::map(MapKernel kernel, std::span<const MapOperand> operands, const Array& out) {
  if (out.numel() == 0) return;
  const Launcher launcher(this);
  with_compute_type(kernel.compute, [&]<class T>(T) {
    if (operands.size() == 1) return launch_map<T, 1>(launcher, kernel, operands, out);
    if (operands.size() == 2) return launch_map<T, 2>(launcher, kernel, operands, out);
    if (operands.size() == 3) return launch_map<T, 3>(launcher, kernel, operands, out);
    if constexpr (std::is_floating_point_v<T>) {
      if (operands.size() == 4) return launch_map<T, 4>(launcher, kernel, operands, out);
    }
    fail("{}: no kernel takes {} operands in {}", formula::kInfo.at(kernel.formula).name, operands.size(),
         kernel.compute);
  });
}

void GpuBackend::rotate(const Array& x, const Array& cos, const Array& sin, bool inverse, const Array& out) {
  if (x.numel() == 0) return;
  const Launcher launcher(this);
  Dims order = out.layout().memory_order();
  std::stable_partition(order.begin(), order.end(), [&](int64_t axis) { return axis != x.dim() - 1; });
  const Shape half = x.shape().with(-1, x.size(-1) / 2);
  const Array cosines = cos.expanded(half).permuted(order), sines = sin.expanded(half).permuted(order);
  const Rows<4> rows =
      launcher.rows(cosines.shape(), Row::last_axis, x.permuted(order), cosines, sines, out.permuted(order));
  with_float_type(x.dtype(), [&]<class T>(T) {
    launcher.per_pack(Rotate<T>{.sign = static_cast<T>(inverse ? -1 : 1), .packs = Packs<T, 4>(rows)});
  });
}

void GpuBackend::update(const UpdateRule& rule, std::span<const UpdateSlot> slots) {
  const Launcher launcher(this);
  const auto update_all = [&]<class T, class Step>(T, const Step&, const auto& spec) {
    Update<T, Step> kernel;
    const auto flush = [&] {
      kernel.tasks = kernel.slots.tasks();
      launcher(std::exchange(kernel, {}));
    };
    for (const UpdateSlot& slot : slots) {
      if (!has_elements_computed_in<T>(slot.value)) continue;
      const std::array operands{slot.grad, slot.value, slot.state[0], slot.state[1]};
      std::array<Array, Update<T, Step>::kArrays> flat;
      typename Update<T, Step>::Slot entry{{}, slot.value.numel(), Step::create(spec, slot.step)};
      for (size_t i = 0; i < flat.size(); ++i) {
        flat[i] = contiguous_workspace(operands[i]);
        entry.runs[i] = launcher.run(flat[i]);
      }
      kernel.slots.add(entry, count_packs<T>(slot.value.numel()));
      if (kernel.slots.full()) flush();
      for (size_t i = 0; i < flat.size(); ++i) {
        if (flat[i].storage() == operands[i].storage()) continue;
        flush();  // While the copies live.
        if (i > 0) copy(flat[i], operands[i]);
      }
    }
    flush();
  };
  std::visit(
      [&](const auto& spec) {
        dispatch_step_type<Number<float>>(spec, [&](const auto& step) { update_all(float{}, step, spec); });
        dispatch_step_type<Number<double>>(spec, [&](const auto& step) { update_all(double{}, step, spec); });
      },
      rule);
}

void GpuBackend::reduce(Reduction reduction, const Array& x, const Array& out) {
  if (out.numel() == 0) return;
  Array partials;
  with_compute_type(promote(x.dtype(), out.dtype()),
                    [&]<class T>(T) { partials = reduce_chunks<T>(Launcher(this), reduction, x, out); });
  if (!partials.defined()) return;
  reduce(reduction == Reduction::sum_of_squares ? Reduction::sum : reduction, partials,
         out.reshaped({1, out.numel()}));
}

void GpuBackend::sum_of_squares(std::span<const Array> arrays, const Array& out) {
  const Launcher launcher(this);
  const auto count_chunks = [](const Array& x) {
    return ceil_div(x.numel(),
                    x.dtype() == DType::f64 ? SumSquares<double>::kChunk : SumSquares<float>::kChunk);
  };
  int64_t chunks = 0;
  for (const Array& x : arrays) chunks += count_chunks(x);
  const Array chunk_sums = Array::workspace({chunks}, DType::f64, out.device());
  std::vector<SumSegments::Segment> segments(arrays.size());
  int64_t launched_chunks = 0;
  const auto sum_chunks = [&]<class T>(T) {
    SumSquares<T> kernel;
    const auto flush = [&] {
      kernel.tasks = kernel.slots.tasks();
      kernel.sums = launcher.pointer<double>(chunk_sums) + launched_chunks;
      launched_chunks += kernel.tasks;
      launcher(std::exchange(kernel, {}));
    };
    for (size_t i = 0; i < arrays.size(); ++i) {
      const Array& x = arrays[i];
      if (!has_elements_computed_in<T>(x)) continue;
      const Array flat = contiguous_workspace(x.permuted(x.layout().memory_order()));
      segments[i] = {launched_chunks + kernel.slots.tasks(), count_chunks(x)};
      kernel.slots.add({launcher.run(flat), x.numel()}, segments[i].count);
      if (kernel.slots.full() || flat.storage() != x.storage()) flush();
    }
    flush();
  };
  sum_chunks(float{});
  sum_chunks(double{});
  for (int64_t first = 0; first < std::ssize(segments); first += SumSegments::kCapacity) {
    SumSegments kernel{.tasks = min_i64(SumSegments::kCapacity, std::ssize(segments) - first),
                       .terms = launcher.pointer<double>(chunk_sums),
                       .sums = launcher.pointer<double>(out) + first};
    std::copy_n(segments.begin() + first, kernel.tasks, kernel.segments.begin());
    launcher(kernel);
  }
}

void GpuBackend::cumsum(const Array& x, const Array& out) {
  if (x.numel() == 0) return;
  const Launcher launcher(this);
  with_compute_type(x.dtype(), [&]<class T>(T) {
    launcher.per_row(Cumsum<T>{.rows = launcher.rows(x.shape(), Row::last_axis, x, out)});
  });
}

}  // namespace cairn::gpu
