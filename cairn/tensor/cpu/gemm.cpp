// Matrix products. Large ones in f32 and bf16 use oneDNN, and single rows gemv.h. The others use attention's
// tile kernel, which has no start-up cost, generates no code for a new shape, and supports f64. 16-bit operands
// without hardware support are converted to f32: at once if they are small, otherwise in parts.
#include "cairn/tensor/cpu/convert.h"
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/gemv.h"
#include "cairn/tensor/cpu/lanes.h"
#include "cairn/tensor/cpu/onednn.h"
#include "cairn/tensor/cpu/panel_gemm.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/cpu/tile.h"
#include "cairn/tensor/detail/map_into.h"

namespace cairn::cpu {
namespace {

constexpr int64_t kMinForOneDnn = int64_t{1} << 20;        // Multiplications per matrix.
constexpr int64_t kMaxInBatch = int64_t{1} << 26;          // And per call, if it has several.
constexpr int64_t kMaxWidenedElements = int64_t{3} << 19;  // Of a, b and the result together.
constexpr int64_t kRowBlock = 192;
constexpr int64_t kDepthBlock = 128;

/// Matrices in `dtype`, contiguous but for perhaps being transposed.
Array make_dense(const Array& x, DType dtype) {
  const bool transposed = x.strides()[-2] == 1 && x.strides()[-1] != 1;
  const Array row_major = transposed ? x.transposed(-2, -1) : x;
  if (x.dtype() == dtype && row_major.layout().is_contiguous()) return x;
  const Array copy = row_major.copy(dtype, MemoryCategory::workspace);
  return transposed ? copy.transposed(-2, -1) : copy;
}

int64_t matrix_offset(const Array& x, int64_t index) {
  return offset_at(x.layout(), index * x.size(-2) * x.size(-1));
}

/// One matrix, or several that follow each other on the last batch axis.
Array matrices_at(const Array& x, int64_t index, int64_t count) {
  const int first = x.dim() - (count == 1 ? 2 : 3);
  const Shape shape = x.shape().range(first, x.dim());
  return x.view(
      {count == 1 ? shape : shape.with(0, count), x.strides().range(first, x.dim()), matrix_offset(x, index)});
}

template <class T>
void gemm_by_tiles(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  const int64_t m = out.size(-2), n = out.size(-1), k = a.size(-1);
  const int64_t row_blocks = ceil_div(m, kRowBlock), panels = ceil_div(n, kTile);
  const int64_t tasks = out.numel() / (m * n) * row_blocks * panels;
  const int64_t b_row = b.strides()[-2], b_column = b.strides()[-1];
  const Converter load = converter(out.dtype(), dtype_of<T>()), store = converter(dtype_of<T>(), out.dtype());
  const Converter pack = converter(dtype_of<T>(), dtype_of<T>());
  const int64_t out_size = size_of(out.dtype());
  const Elements biases(bias);

  constexpr int64_t kMinCost = 256;  // Of setting up a task.
  const int workers =
      choose_worker_count(tasks, kMinCost + std::min(m, kRowBlock) * std::min(n, kTile) * k / 32);
  const Scratch<T> scratch(workers, (kDepthBlock + std::min(m, kRowBlock)) * kTile);
  parallel_for(workers, tasks, [&](int64_t begin, int64_t end, int worker) {
    T* const panel = scratch[worker];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t index = task / (row_blocks * panels);
      const int64_t row = task / panels % row_blocks * kRowBlock, column = task % panels * kTile;
      const int64_t rows = std::min(kRowBlock, m - row), columns = std::min(kTile, n - column);
      const bool has_full_vectors = columns % kLanes<T> == 0;

      // The sums start from the bias or the old values, in the output itself if it has their form.
      std::byte* const target = out.bytes() + ((index * m + row) * n + column) * out_size;
      const bool direct = has_full_vectors && out.dtype() == dtype_of<T>();
      T* const c = direct ? reinterpret_cast<T*>(target) : panel + kDepthBlock * kTile;
      const int64_t c_stride = direct ? n : kTile;
      const bool started = accumulate || biases;
      const T* const bias_row = biases ? biases.read(column, columns, panel) : nullptr;
      for (int64_t i = 0; started && i < rows; ++i) {
        T* sums = c + i * c_stride;
        if (biases) for_vectors<T>(columns, [=](int64_t j) { Vec<T>::load(bias_row + j).store(sums + j); });
        if (!accumulate || direct) continue;
        std::fill_n(sums, kTile, T{0});
        load(target + i * n * out_size, 1, sums, 1, columns);
      }

      const T* const left =
          reinterpret_cast<const T*>(a.storage()->data()) + matrix_offset(a, index) + row * a.strides()[-2];
      const T* const right =
          reinterpret_cast<const T*>(b.storage()->data()) + matrix_offset(b, index) + column * b_column;
      for (int64_t first = 0; first < k; first += kDepthBlock) {
        const int64_t depth = std::min(kDepthBlock, k - first);
        const T* block = right + first * b_row;
        const bool is_panel = has_full_vectors && b_column == 1 && b_row <= kTile;
        for (int64_t i = 0; !has_full_vectors && i < depth; ++i)
          Vec<T>(0).store(panel + i * kTile + padded<T>(columns) - kLanes<T>);
        if (b_row == 1 && !is_panel) {
          transpose(block, b_column, columns, depth, panel, kTile);
        } else if (!is_panel) {
          for (int64_t i = 0; i < depth; ++i) {
            b_column == 1 ? copy_bytes(block + i * b_row, panel + i * kTile, columns * sizeof(T))
                          : pack(block + i * b_row, b_column, panel + i * kTile, 1, columns);
          }
        }
        multiply<T>({rows, columns, depth, left + first * a.strides()[-1], a.strides()[-2], a.strides()[-1],
                     is_panel ? block : panel, is_panel ? b_row : kTile, c, c_stride, 1, started || first > 0});
      }
      for (int64_t i = 0; !direct && i < rows; ++i) {
        out_size == sizeof(T) ? copy_bytes(c + i * kTile, target + i * n * out_size, columns * out_size)
                              : store(c + i * kTile, 1, target + i * n * out_size, 1, columns);
      }
    }
  });
}

[[maybe_unused]] void gemm_by_onednn(const Array& a, const Array& b, const Array& bias, bool accumulate,
                                     const Array& out) {
  if constexpr (onednn::kAvailable) {
    const DType dtype = onednn::is_fast(a.dtype()) ? a.dtype() : DType::f32;
    const Array wide_bias = bias.defined() ? bias.to(DType::f32).contiguous() : Array();
    // Small matrices go several at a time, so that each thread takes whole ones.
    const int64_t max_batch = std::max<int64_t>(kMaxInBatch / (a.size(-2) * a.size(-1) * b.size(-1)), 1);
    const int64_t run = out.dim() > 2 ? out.size(-3) : 1;
    for (int64_t i = 0, count = 0; i < out.numel() / (out.size(-2) * out.size(-1)); i += count) {
      count = std::min(max_batch, run - i % run);
      const Array target = matrices_at(out, i, count);
      const bool direct = out.dtype() == dtype || out.dtype() == DType::f32;
      Array sums = target;
      if (!direct)
        sums = accumulate ? target.copy(dtype, MemoryCategory::workspace)
                          : Array::workspace(target.shape(), dtype);
      onednn::gemm(make_dense(matrices_at(a, i, count), dtype), make_dense(matrices_at(b, i, count), dtype),
                   wide_bias, accumulate, sums);
      if (!direct) backend(out.device()).copy(sums, target);
    }
  }
}

bool multiplies_in_hardware([[maybe_unused]] DType dtype) {
  if constexpr (onednn::kAvailable) return onednn::is_fast(dtype);
  return false;
}

/// Splits a product whose f32 copies would exceed `kMaxWidenedElements`: a batch along its first axis, and a
/// single matrix into panels.
void gemm_in_parts(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  if (out.dim() == 2) return gemm_by_panels(a, b, bias, accumulate, out);
  const int64_t size = out.size(0);
  const int64_t step =
      std::max<int64_t>(kMaxWidenedElements / ((a.numel() + b.numel() + out.numel()) / size), 1);
  for (int64_t first = 0; first < size; first += step) {
    const auto slice = [&](const Array& x) {
      const Array part = x.sliced(0, first, std::min(step, size - first));
      return step > 1 ? part
                      : part.view({part.shape().erased(0), part.strides().erased(0), part.layout().offset});
    };
    backend(Device{}).gemm(slice(a), slice(b), bias, accumulate, slice(out));
  }
}

}  // namespace

void CpuBackend::gemm(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  if (out.numel() == 0) return;
  if (a.size(-1) == 0) {
    if (bias.defined()) return copy(bias.expanded(out.shape()), out);
    if (!accumulate) fill(out, 0);
    return;
  }
  if (a.size(-1) == 1) {  // An outer product is elementwise.
    if (!accumulate && !bias.defined()) return map_into<formula::Mul>(out, {&a, &b});
    return map_into<formula::MulAdd>(out, {&a, &b, accumulate ? &out : &bias});
  }
  if (supports_gemv(a, b)) return gemv(a, b, bias, accumulate, out);
  if (out.dim() == 2 && out.size(1) == 1 && !bias.defined() &&
      supports_gemv(b.transposed(0, 1), a.transposed(0, 1)))
    return gemv(b.transposed(0, 1), a.transposed(0, 1), bias, accumulate, out);
  const bool uses_onednn =
      onednn::kAvailable && a.dtype() != DType::f64 && a.size(-2) * a.size(-1) * b.size(-1) >= kMinForOneDnn;
  const bool widens = is_half(a.dtype()) && !(uses_onednn && multiplies_in_hardware(a.dtype()));
  if (widens && a.numel() + b.numel() + out.numel() > kMaxWidenedElements)
    return gemm_in_parts(a, b, bias, accumulate, out);
  if (uses_onednn) return gemm_by_onednn(a, b, bias, accumulate, out);
  if (is_half(a.dtype()))
    return gemm_by_tiles<float>(make_dense(a, DType::f32), make_dense(b, DType::f32), bias, accumulate, out);
  with_float_type(a.dtype(), [&]<class T>(T) { gemm_by_tiles<T>(a, b, bias, accumulate, out); });
}

}  // namespace cairn::cpu
