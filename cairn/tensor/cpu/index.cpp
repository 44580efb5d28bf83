// Gather and scatter.
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/lanes.h"
#include "cairn/tensor/cpu/parallel.h"

namespace cairn::cpu {
namespace {

[[noreturn]] void reject(std::string_view op, int64_t index, int axis, const Array& table) {
  fail("{}: index {} is out of range for axis {} of shape {}", op, index, axis, table.shape());
}

/// One axis of the index, with the steps that it takes through the three arrays.
struct Walk {
  int64_t size = 1, table = 0, index = 0, item = 0;
};

/// Calls `visit(element of table, element of items)` for every entry of `index`, whose shape `items` has.
///
/// If the table is written, threads split an axis other than the indexed one, so no two touch the same element,
/// and repeated indices are visited in order.
template <class T, bool WritesTable>
void for_each_indexed(std::string_view op, const Array& table, int axis, const Array& index, const Array& items,
                      const auto& visit) {
  if (index.numel() == 0) return;
  // Axes of one element are left out, and there are at least two.
  std::array<Walk, kMaxRank + 2> axes;
  int rank = 2, split = 0;
  for (int i = 0; i < index.dim(); ++i) {
    if (index.size(i) == 1) continue;
    if ((!WritesTable || i != axis) && axes[split].size < std::min<int64_t>(index.size(i), 4 * num_threads()))
      split = rank;
    axes[rank++] = {index.size(i), i == axis ? 0 : table.strides()[i], index.strides()[i], items.strides()[i]};
  }
  const auto limit = static_cast<uint64_t>(table.size(axis));
  const int64_t axis_stride = table.strides()[axis];

  const auto visit_row = [=, &table](const Walk along, T* entry, const int64_t* indices, T* item) {
    const auto checked = [&](int64_t value) {
      if (static_cast<uint64_t>(value) >= limit) [[unlikely]]
        reject(op, value, axis, table);
      return value;
    };
    if (along.index == 0 && along.table == 1 &&
        (along.item == 1 || (WritesTable && along.item == 0))) {  // A whole row, as in an embedding.
      entry += checked(*indices) * axis_stride;
      T repeated = *item;
      for (int64_t i = 0; along.item == 1 && i < along.size; ++i) visit(entry[i], item[i]);
      for (int64_t i = 0; along.item == 0 && i < along.size; ++i) visit(entry[i], repeated);
      return;
    }
    if (along.table == 0 && along.index == 1 && along.item == 1 && axis_stride == 1) {  // Along the last axis.
#pragma GCC unroll 4
      for (int64_t i = 0; i < along.size; ++i) visit(entry[checked(indices[i])], item[i]);
      return;
    }
    for (int64_t i = 0; i < along.size; ++i, entry += along.table, indices += along.index, item += along.item)
      visit(entry[checked(*indices) * axis_stride], *item);
  };

  const int64_t parts = axes[split].size;
  parallel_for(choose_worker_count(parts, 2 * index.numel() / parts), parts,
               [&](int64_t begin, int64_t end, int /*worker*/) {
                 auto local_axes = axes;
                 local_axes[split].size = end - begin;
                 const auto descend = [&](const auto& self, int level, T* entry, const int64_t* indices,
                                          T* item) -> void {
                   const Walk along = local_axes[level], row = local_axes[rank - 1];
                   for (int64_t i = 0; i < along.size;
                        ++i, entry += along.table, indices += along.index, item += along.item)
                     level == rank - 2 ? visit_row(row, entry, indices, item)
                                       : self(self, level + 1, entry, indices, item);
                 };
                 descend(descend, 0, reinterpret_cast<T*>(table.bytes()) + begin * local_axes[split].table,
                         index.data<int64_t>() + begin * local_axes[split].index,
                         reinterpret_cast<T*>(items.bytes()) + begin * local_axes[split].item);
               });
}

/// Adds row i of `values` to row `rows[i]` of `table`. Sorting brings together what goes to one row, so one
/// thread has that row to itself, and a 16-bit table is widened only there.
template <class T>
void add_to_rows(std::string_view op, const Array& values, const Array& rows, const Array& table) {
  const int64_t count = rows.numel(), width = table.numel() / table.size(0);
  const Array order = Array::workspace({count}, DType::i64);
  backend({}).argsort(rows, false, order);
  const int64_t *const sorted = order.data<int64_t>(), *const targets = rows.data<int64_t>();
  for (const int64_t row : {targets[sorted[0]], targets[sorted[count - 1]]}) {
    if (row < 0 || row >= table.size(0)) reject(op, row, 0, table);
  }
  const Elements in = Elements::by_rows(values), out(table);
  parallel_rows<T, 2>(count, width, [&](int64_t first, auto buffers) {
    const int64_t row = targets[sorted[first]];
    if (first > 0 && targets[sorted[first - 1]] == row) return;
    T* const sums = out.target(row * width, width, buffers[0]);
    out.read(row * width, width, sums);
    for (int64_t i = first; i < count && targets[sorted[i]] == row; ++i) {
      const T* const terms = in.read(sorted[i] * width, width, buffers[1]);
      for_vectors<T>(width, [=](int64_t j) { store(load(sums + j) + load(terms + j), sums + j); });
    }
    out.write(row * width, width, sums);
  });
}

/// Whether each entry of `index` along the first axis names a whole row of `table`, and a long one.
bool names_long_rows(const Array& index, int axis, const Array& table) {
  constexpr int64_t kMinWidth = 64;
  const Layout row_layout = index.sliced(0, 0, 1).layout();
  return axis == 0 && row_layout.extent() == 1 && row_layout.shape.product() >= kMinWidth &&
         row_layout.shape.product() * table.size(0) == table.numel() && table.numel() > 0;
}

}  // namespace

void CpuBackend::gather(std::string_view op, const Array& x, int axis, const Array& index, const Array& out) {
  const auto as = [&]<class T>(T) {  // Only the size of an element matters.
    for_each_indexed<T, false>(op, x, axis, index, out, [](const T& entry, T& item) { item = entry; });
  };
  const int64_t size = size_of(x.dtype());
  size == 1 ? as(uint8_t{}) : size == 2 ? as(uint16_t{}) : size == 4 ? as(uint32_t{}) : as(uint64_t{});
}

void CpuBackend::scatter_add(std::string_view op, const Array& values, int axis, const Array& index,
                             const Array& out) {
  if (index.numel() == 0) return;
  const bool sorting_pays =
      is_half(out.dtype()) || (is_floating(out.dtype()) && choose_worker_count(index.numel(), 1) > 1);
  if (sorting_pays && names_long_rows(index, axis, out)) {
    const Array rows = index.view({{index.size(0)}, {index.strides()[0]}, index.layout().offset});
    return with_float_type(out.dtype(),
                           [&]<class T>(T) { add_to_rows<T>(op, values, rows.contiguous(), out); });
  }
  if (scatter_add_widened(op, values, axis, index, out)) return;
  with_compute_type(out.dtype(), [&]<class T>(T) {
    for_each_indexed<T, true>(op, out, axis, index, values, [](T& entry, const T& item) { entry += item; });
  });
}

}  // namespace cairn::cpu
