#include "cairn/tensor/cpu/panel_gemm.h"

#include "cairn/tensor/cpu/convert.h"
#include "cairn/tensor/cpu/onednn.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn::cpu {
namespace {

// An element of `a` is converted once per block of columns, and one of `b` once per block of rows. With these
// sizes that costs about 2% of the arithmetic, and the panels stay in the last-level cache.
constexpr int64_t kMinRows = 512, kMaxRows = 2048, kMaxColumns = 2048, kMinDepth = 256;
constexpr int64_t kResultElements = kMinRows * kMaxColumns, kOperandElements = int64_t{1} << 19;
constexpr int64_t kCacheLineBytes = 64, kCacheLineFloats = kCacheLineBytes / sizeof(float);

/// The size of the fewest equal blocks of about `max_size` that cover `total`.
int64_t choose_block_size(int64_t total, int64_t max_size) {
  return std::min(total, round_up(ceil_div(total, ceil_div(total, max_size)), kCacheLineFloats));
}

/// An odd number of cache lines, so that consecutive rows map to all cache sets.
int64_t choose_pitch(int64_t length) { return round_up(length, kCacheLineFloats) | kCacheLineFloats; }

/// An f32 copy of one block of a matrix at a time, row- or column-major like the matrix.
class Panel {
 public:
  Panel(const Array& matrix, int64_t row_count, int64_t column_count)
      : matrix_(matrix),
        block_shape_{row_count, column_count},
        inner_axis_(matrix.strides()[0] == 1 && matrix.strides()[1] != 1 ? 0 : 1),
        pitch_(choose_pitch(block_shape_[inner_axis_])),
        buffer_(Array::workspace({block_shape_[1 - inner_axis_], pitch_}, DType::f32)) {}

  /// The block whose first element is at (`row`, `column`). Valid until the next call.
  Array load(int64_t row, int64_t column) {
    const Array block = matrix_.sliced(0, row, std::min(block_shape_[0], matrix_.size(0) - row))
                            .sliced(1, column, std::min(block_shape_[1], matrix_.size(1) - column));
    if (std::exchange(loaded_origin_, {row, column}) != std::pair(row, column)) convert(block);
    return buffer_.view({block.shape(), Dims{pitch_, pitch_}.with(inner_axis_, 1)});
  }

 private:
  void convert(const Array& block) const {
    constexpr int64_t kPrefetchDistance = 4;  // In lines. They are too short for the hardware prefetcher.
    const int64_t line_count = block.size(1 - inner_axis_), length = block.size(inner_axis_);
    const int64_t element_bytes = size_of(block.dtype()), stride = block.strides()[inner_axis_];
    const int64_t line_bytes = block.strides()[1 - inner_axis_] * element_bytes;
    const Converter widen = converter(block.dtype(), DType::f32);
    const std::byte* const source = block.bytes();
    float* const target = buffer_.data<float>();
    const int worker_count = choose_worker_count(line_count, length);
    parallel_for(worker_count, line_count, [&](int64_t begin, int64_t end, int /*worker*/) {
      for (int64_t line = begin; line < end; ++line) {
        if (stride == 1 && line + kPrefetchDistance < end) {
          for (int64_t offset = 0; offset < length * element_bytes; offset += kCacheLineBytes)
            __builtin_prefetch(source + (line + kPrefetchDistance) * line_bytes + offset);
        }
        widen(source + line * line_bytes, stride, target + line * pitch_, 1, length);
      }
    });
  }

  Array matrix_;
  Shape block_shape_;
  int inner_axis_;
  int64_t pitch_;
  Array buffer_;
  std::pair<int64_t, int64_t> loaded_origin_{-1, -1};
};

void multiply_panels(const Array& a, const Array& b, bool accumulate, const Array& sums) {
  if constexpr (onednn::kAvailable) {
    onednn::sgemm(a, b, accumulate, sums);
  } else {
    backend(Device{}).gemm(a, b, {}, accumulate, sums);
  }
}

}  // namespace

void gemm_by_panels(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  const int64_t m = a.size(0), k = a.size(1), n = b.size(1);
  const int64_t block_rows = choose_block_size(m, std::clamp(kResultElements / n, kMinRows, kMaxRows));
  const int64_t block_columns = choose_block_size(n, kMaxColumns);
  // The panels' padding counts too: a panel with few rows or columns is mostly padding.
  const int64_t elements_per_depth = block_rows + block_columns + 4 * kCacheLineFloats;
  const int64_t block_depth = choose_block_size(k, std::max(kOperandElements / elements_per_depth, kMinDepth));

  Panel left(a, block_rows, block_depth), right(b, block_depth, block_columns);
  // Only oneDNN accepts a result that is not contiguous.
  const bool in_place = out.dtype() == DType::f32 && (onednn::kAvailable || block_columns == n);
  const Array buffer =
      in_place ? Array() : Array::workspace({block_rows, choose_pitch(block_columns)}, DType::f32);
  Backend& kernels = backend(Device{});
  for (int64_t row = 0; row < m; row += block_rows) {
    for (int64_t column = 0; column < n; column += block_columns) {
      const Array target = out.sliced(0, row, std::min(block_rows, m - row))
                               .sliced(1, column, std::min(block_columns, n - column));
      const int64_t pitch = onednn::kAvailable ? choose_pitch(target.size(1)) : target.size(1);
      const Array sums = in_place ? target : buffer.view({target.shape(), {pitch, 1}});
      if (bias.defined()) kernels.copy(bias.sliced(0, column, target.size(1)).expanded(target.shape()), sums);
      if (accumulate && !in_place) kernels.copy(target, sums);
      for (int64_t depth = 0; depth < k; depth += block_depth) {
        multiply_panels(left.load(row, depth), right.load(depth, column),
                        accumulate || bias.defined() || depth > 0, sums);
      }
      if (!in_place) kernels.copy(sums, target);
    }
  }
}

}  // namespace cairn::cpu
