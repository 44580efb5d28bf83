// Launches the kernels of index_kernels.h.
#include <atomic>

#include "cairn/tensor/gpu/launcher.h"

namespace cairn::gpu {
namespace {

/// The first `requested_count` entries of each row of `x`, in order, as i64 [rows * requested_count, 2].
Array sorted_entries(const Launcher& launcher, const Array& x, bool descending, int64_t requested_count) {
  const Rows<1> rows = launcher.rows(x.shape(), Row::last_axis, x);
  const auto allocate = [&](Spans& spans) {
    Array memory =
        Array::workspace({rows.count * spans.per_row * spans.retained_count, 2}, DType::i64, x.device());
    spans.entries = launcher.pointer<Entry>(memory);
    return memory;
  };
  const int threads = choose_thread_count(min_i64(rows.width, SortSpans::kMaxLength));
  Spans spans = Spans::create(rows.width, threads, requested_count);
  Array entries = allocate(spans);
  launcher(SortSpans{rows.count * spans.per_row, threads, descending, spans, rows});
  while (spans.per_row > 1) {
    const Spans in = std::exchange(spans, Spans::create(rows.width, 2 * spans.length, requested_count));
    const Array earlier = std::exchange(entries, allocate(spans));
    launcher(MergeSpans{earlier.size(0), in, spans, Divisor(in.retained_count), Divisor(in.per_row)});
  }
  return entries;
}

/// A view of sorted entries in which `layout` counts whole entries.
Array entry_view(const Array& entries, Layout layout, int64_t member) {
  for (int64_t& stride : layout.strides) stride *= 2;
  layout.offset = member;
  return entries.view(layout);
}

int64_t byte_stride(const Array& array, int axis) { return array.strides()[axis] * size_of(array.dtype()); }

}  // namespace

void throw_if_set(Fault& fault) {
  // Of several threads that synchronise at once, one takes the fault. Kernels leave a claimed record alone.
  const std::atomic_ref<int> state(fault.state);
  int expected = Fault::written;
  if (state.load() != expected || !state.compare_exchange_strong(expected, Fault::claimed)) return;
  const int64_t index = fault.index;
  const FaultSite site = fault.site;
  state.store(Fault::clear);
  const std::string_view op = site.op;
  if (site.axis == FaultSite::kTarget)
    fail("{}: target {} is out of range for {} classes", op, index, site.shape[0]);
  fail("{}: index {} is out of range for axis {} of shape {}", op, index, site.axis,
       Shape(site.shape, site.shape + site.rank));
}

void GpuBackend::argsort(const Array& x, bool descending, const Array& out) {
  if (out.numel() == 0) return;
  const Launcher launcher(this);
  const int64_t count = out.size(-1);
  if (count > Select::kMaxCount)
    return copy(entry_view(sorted_entries(launcher, x, descending, count), Layout::contiguous(out.shape()), 1),
                out);
  const Rows<2> rows = launcher.rows(x.shape(), Row::last_axis, x, out);
  launcher(Select{rows.count, choose_thread_count(rows.width), count, descending, rows});
}

void GpuBackend::search_sorted(const Array& sorted, const Array& values, const Array& out) {
  if (out.numel() == 0) return;
  const Launcher launcher(this);
  launcher(SearchSorted{out.numel(), sorted.size(-1), Divisor(out.size(-1)),
                        launcher.rows(out.shape(), Row::last_axis, sorted, values, out)});
}

void GpuBackend::gather(std::string_view op, const Array& x, int axis, const Array& index, const Array& out) {
  if (out.numel() == 0) return;
  const Launcher launcher(this);
  const Array at_zero = x.view({index.shape(), x.strides().with(axis, 0), x.layout().offset});
  with_compute_type(x.dtype(), [&]<class T>(T) {
    launcher.per_pack(
        Gather<T>{.axis_stride = byte_stride(x, axis),
                  .bounds = launcher.bounds(op, axis, x.shape()),
                  .packs = Packs<T, 3>(launcher.rows(out.shape(), Row::longest, at_zero, index, out))});
  });
}

void GpuBackend::scatter_add(std::string_view op, const Array& values, int axis, const Array& index,
                             const Array& out) {
  if (index.numel() == 0 || scatter_add_widened(op, values, axis, index, out)) return;
  const Launcher launcher(this);
  // Indices that are broadcast, as an embedding's are along its rows, are sorted once.
  Array distinct = index;
  for (int i = 0; i < index.dim(); ++i) {
    if (i != axis && index.strides()[i] == 0) distinct = distinct.sliced(i, 0, 1);
  }
  const int last = index.dim() - 1;
  const int64_t length = index.size(axis);
  const Shape others = index.shape().with(axis, 1);
  distinct = distinct.transposed(axis, last);
  const Array entries = sorted_entries(launcher, distinct, false, length);
  const Array lines = entry_view(
      entries, Layout::contiguous(distinct.shape()).sliced(last, 0, 1).transposed(axis, last).expanded(others),
      0);

  Rows<3> rows = launcher.rows(others, Row::longest, values, out, lines);
  if (rows.first[2].step != 0) rows = launcher.rows(others, Row::element, values, out, lines);
  with_compute_type(out.dtype(), [&]<class T>(T) {
    const Packs<T, 3> packs(rows);
    launcher(ScatterAdd<T>{length * packs.size(), length, byte_stride(values, axis), byte_stride(out, axis),
                           launcher.bounds(op, axis, out.shape()), Divisor(packs.size()), packs});
  });
}

}  // namespace cairn::gpu
