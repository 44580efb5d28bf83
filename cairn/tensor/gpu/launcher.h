// From arrays to the parameters of kernels.
#pragma once

#include "cairn/tensor/gpu/gpu_backend.h"
#include "cairn/tensor/gpu/kernels.h"

namespace cairn::gpu {

/// Where a kernel finds an array. The default stands for an absent one.
struct Strided {
  std::byte* data = nullptr;
  DType type = DType::f32;
  Dims strides = Dims::filled(kMaxRank, 0);  ///< In bytes.
};

/// What makes a row.
enum class Row : uint8_t {
  element,
  last_axis,
  longest,  ///< As many of the last axes as every array steps through evenly.
};

/// The arrays' elements in row-major order, in as few axes as their strides allow.
template <int N>
Rows<N> make_rows(const Shape& shape, Row row, const std::array<Strided, N>& arrays) {
  struct Axis {
    int64_t size = 1;
    std::array<int64_t, N> strides{};
  };
  std::array<Axis, kMaxRank + 1> axes{};
  int count = row == Row::element ? 1 : 0;
  for (int at = shape.size() - 1; at >= 0; --at) {
    Axis axis{shape[at]};
    for (int i = 0; i < N; ++i) axis.strides[i] = arrays[i].strides[at];
    if (axis.size == 1 && (count > 0 || row == Row::longest)) continue;
    bool joins = count > (row == Row::longest ? 0 : 1);
    for (int i = 0; i < N && joins; ++i)
      joins = axis.strides[i] == axes[count - 1].strides[i] * axes[count - 1].size;
    if (joins) {
      axes[count - 1].size *= axis.size;
    } else {
      axes[count++] = axis;
    }
  }
  Rows<N> rows{.width = axes[0].size};
  for (int i = 0; i < N; ++i) rows.first[i] = {arrays[i].data, axes[0].strides[i], arrays[i].type};
  for (; rows.axes + 1 < count; ++rows.axes) {
    const Axis& axis = axes[rows.axes + 1];
    rows.count *= axis.size;
    rows.sizes[rows.axes] = Divisor(max_i64(axis.size, 1));
    rows.strides[rows.axes] = axis.strides;
  }
  return rows;
}

/// Calls `visitor(T{})` with the type in which kernels compute on a floating dtype.
void with_float_type(DType dtype, const auto& visitor) {
  dtype == DType::f64 ? visitor(double{}) : visitor(float{});
}
/// The same for any dtype.
void with_compute_type(DType dtype, const auto& visitor) {
  is_floating(dtype) ? with_float_type(dtype, visitor) : visitor(int64_t{});
}

inline Array contiguous_workspace(const Array& array) {
  return array.layout().is_contiguous() ? array : array.copy(array.dtype(), MemoryCategory::workspace);
}

/// Describes arrays to a back end's kernels, and launches them. An undefined array becomes an absent one.
class Launcher {
 public:
  explicit Launcher(GpuBackend* backend) : backend_(*backend) {}

  template <class K>
  void operator()(const K& kernel) const {
    if (kernel.tasks > 0) backend_.launch(make_launch(kernel));
  }
  /// For a kernel in which a block takes each of its `rows`.
  template <template <class> class K, class T>
  void per_row(K<T> kernel) const {
    kernel.tasks = kernel.rows.count;
    // With several packs each, the threads spend less of their time on merging their sums.
    kernel.threads = choose_thread_count(ceil_div(count_packs<T>(kernel.rows.width), 4));
    (*this)(kernel);
  }
  /// For a kernel in which a thread takes each of its `packs`.
  template <class K>
  void per_pack(K kernel) const {
    kernel.tasks = kernel.packs.size();
    (*this)(kernel);
  }

  Strided strided(const Array& array) const {
    if (!array.defined()) return {};
    Strided result{backend_.address(array), array.dtype(), array.strides()};
    for (int64_t& stride : result.strides) stride *= size_of(array.dtype());
    return result;
  }
  template <class... A>
  Rows<sizeof...(A)> rows(const Shape& shape, Row row, const A&... arrays) const {
    return make_rows<sizeof...(A)>(shape, row, {strided(arrays)...});
  }
  /// The elements of an array that is contiguous or has one axis.
  Run run(const Array& array) const {
    if (!array.defined()) return {};
    const int64_t stride = array.dim() == 1 ? array.strides()[0] : 1;
    return {backend_.address(array), stride * size_of(array.dtype()), array.dtype()};
  }
  template <class T>
  T* pointer(const Array& array) const {
    return array.defined() ? reinterpret_cast<T*>(backend_.address(array)) : nullptr;
  }

  /// For an index into an axis of `shape`, or for a target if the axis is `FaultSite::kTarget`.
  Bounds bounds(std::string_view op, int axis, const Shape& shape) const {
    Bounds result{shape[axis], backend_.fault_record(), {{}, axis, shape.size(), {}}};
    op.copy(result.site.op, sizeof result.site.op - 1);
    std::copy(shape.begin(), shape.end(), result.site.shape);
    return result;
  }

 private:
  GpuBackend& backend_;
};

}  // namespace cairn::gpu
