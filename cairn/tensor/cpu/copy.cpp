#include "cairn/tensor/cpu/convert.h"
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/cpu/tile.h"

namespace cairn::cpu {
namespace {

/// For a source that is contiguous along the second last axis and a target along the last: going tile by tile
/// uses each cache line of both while it is there. Elements cross as `T`, which holds them exactly.
template <class T>
void copy_transposed(const Array& from, const Array& to) {
  using Bits = std::conditional_t<sizeof(T) == sizeof(float), float, double>;  // They are only moved.
  const int64_t rows = from.size(-2);
  const int64_t columns = from.size(-1);
  const int64_t row_tiles = ceil_div(rows, kTile);
  const int64_t column_tiles = ceil_div(columns, kTile);
  const int64_t tiles = from.numel() / (rows * columns) * row_tiles * column_tiles;
  const Converter widen = converter(from.dtype(), dtype_of<T>()), narrow = converter(dtype_of<T>(), to.dtype());
  const int64_t from_size = size_of(from.dtype()), to_size = size_of(to.dtype());
  const int64_t from_stride = from.strides()[-1], to_stride = to.strides()[-2];

  parallel_for(
      choose_worker_count(tiles, kTile * kTile), tiles, [&](int64_t begin, int64_t end, int /*worker*/) {
        alignas(kVectorBytes) Bits before[kTile * kTile], after[kTile * kTile];
        for (int64_t tile = begin; tile < end; ++tile) {
          const int64_t column = tile % column_tiles * kTile;
          const int64_t row = tile / column_tiles % row_tiles * kTile;
          const int64_t first = (tile / column_tiles / row_tiles * rows + row) * columns + column;
          const int64_t height = std::min(kTile, rows - row);
          const int64_t width = std::min(kTile, columns - column);
          const std::byte* source = from.storage()->data() + offset_at(from.layout(), first) * from_size;
          std::byte* target = to.storage()->data() + offset_at(to.layout(), first) * to_size;
          const bool reads_directly = from.dtype() == dtype_of<T>(),
                     writes_directly = to.dtype() == dtype_of<T>();
          for (int64_t i = 0; !reads_directly && i < width; ++i)
            widen(source + i * from_stride * from_size, 1, before + i * kTile, 1, height);
          transpose(reads_directly ? reinterpret_cast<const Bits*>(source) : before,
                    reads_directly ? from_stride : kTile, width, height,
                    writes_directly ? reinterpret_cast<Bits*>(target) : after,
                    writes_directly ? to_stride : kTile);
          for (int64_t i = 0; !writes_directly && i < height; ++i)
            narrow(after + i * kTile, 1, target + i * to_stride * to_size, 1, width);
        }
      });
}

/// Two layouts of one shape in as few axes as suit both.
void collapse_together(Layout& a, Layout& b) {
  for (int axis = a.shape.size() - 1; axis > 0; --axis) {
    const auto joins = [&](const Layout& x) { return x.strides[axis - 1] == x.strides[axis] * x.shape[axis]; };
    const bool is_single = a.shape[axis] == 1;
    if (!is_single && a.shape[axis - 1] != 1 && !(joins(a) && joins(b))) continue;
    for (Layout* x : {&a, &b}) {
      x->shape = x->shape.with(axis - 1, x->shape[axis - 1] * x->shape[axis]).erased(axis);
      x->strides = x->strides.erased(is_single ? axis : axis - 1);
    }
  }
}

}  // namespace

void CpuBackend::copy(const Array& from, const Array& to) {
  const int64_t count = to.numel();
  if (count == 0) return;
  const Dims order = to.layout().memory_order();
  Layout source = from.layout().permuted(order);
  Layout target = to.layout().permuted(order);
  collapse_together(source, target);

  // A row costs as much as several elements, so a few long columns, such as those of RGB, go one by one.
  constexpr int64_t kFewColumns = 4;
  if (source.shape.size() > 1 && source.shape[-1] <= kFewColumns && source.shape[-2] >= kTile) {
    const int last = source.shape.size() - 1;
    for (int64_t i = 0; i < source.shape[last]; ++i)
      copy(from.view(source.sliced(last, i, 1)), to.view(target.sliced(last, i, 1)));
    return;
  }
  if (is_transposed_in_memory(source)) {
    const auto axis = static_cast<int>(std::ranges::find(source.strides, 1) - source.strides.begin());
    if (target.strides[-1] == 1 && axis < source.shape.size() - 1) {
      const Array columns = from.view(source.transposed(axis, -2)), rows = to.view(target.transposed(axis, -2));
      if (from.dtype() == DType::f64) return copy_transposed<double>(columns, rows);
      if (size_of(from.dtype()) == 1 || is_floating(from.dtype())) return copy_transposed<float>(columns, rows);
      return copy_transposed<int64_t>(columns, rows);
    }
  }

  const Elements in(from, source);
  const Elements out(to, target);
  // Runs that need no conversion cost by the byte.
  const bool moves_runs = from.dtype() == to.dtype() && in.has_long_runs() && out.has_long_runs();
  const int workers = moves_runs ? choose_worker_count(to.nbytes() / 8, 1)
                                 : choose_worker_count(count, std::max(in.cost(), out.cost()));
  parallel_for(workers, count, [&](int64_t begin, int64_t end, int /*worker*/) {
    if (std::byte* direct = out.address(begin, end - begin))
      return in.copy_out(begin, end - begin, direct, to.dtype());
    if (const std::byte* direct = in.address(begin, end - begin))
      return out.copy_in(begin, end - begin, direct, from.dtype());
    alignas(kVectorBytes) std::array<std::byte, kBlock * sizeof(double)> buffer;
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t length = std::min(kBlock, end - first);
      in.copy_out(first, length, buffer.data(), to.dtype());
      out.copy_in(first, length, buffer.data(), to.dtype());
    }
  });
}

}  // namespace cairn::cpu
