#include "cairn/tensor/cpu/gemv.h"

#include <numeric>

#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/matrix_rows.h"
#include "cairn/tensor/cpu/parallel.h"

namespace cairn::cpu {
namespace {

using V = Vec<float>;
constexpr int64_t kParts =
    16;  // Of a sum over rows. Not the thread count, on which the result would then depend.

/// The dot product of x and one contiguous row, in parts of its length.
template <class Stored>
float dot(const float* x, const Stored* row, int64_t length) {
  const int64_t part_length = padded<float>(ceil_div(length, kParts)), parts = ceil_div(length, part_length);
  std::array<float, kParts> sums{};
  parallel_for(
      choose_worker_count(parts, part_length / 2), parts, [&](int64_t begin, int64_t end, int /*worker*/) {
        for (int64_t part = begin, first = begin * part_length; part < end; ++part, first += part_length)
          MatrixRows<Stored>{row + first, 1, std::min(part_length, length - first), 0}.add_dots(0, 1, x + first,
                                                                                                &sums[part]);
      });
  return std::accumulate(sums.begin(), sums.end(), 0.F);
}

/// y += x b. Each thread reads a contiguous range of the matrix, in either layout.
template <class Stored>
void add_product(const float* x, const Array& b, float* y) {
  const bool by_dots = b.strides()[0] == 1;
  const int outer = by_dots ? 1 : 0;
  const MatrixRows<Stored> rows{reinterpret_cast<const Stored*>(b.bytes()), b.size(outer), b.size(1 - outer),
                                b.strides()[outer]};
  if (by_dots && rows.count == 1) return void(*y += dot(x, rows.data, rows.length));
  const int64_t height = round_up(ceil_div(rows.count, kParts), rows.kGroup),
                parts = ceil_div(rows.count, height);
  const Scratch<float> sums(by_dots ? 0 : parts, rows.length);
  parallel_for(choose_worker_count(parts, height * rows.length), parts,
               [&](int64_t begin, int64_t end, int /*worker*/) {
                 for (int64_t part = begin; part < end; ++part) {
                   if (!by_dots) std::fill_n(sums[part], padded<float>(rows.length), 0.F);
                   const int64_t row = part * height, stop = std::min(row + height, rows.count);
                   by_dots ? rows.add_dots(row, stop, x, y) : rows.add_scaled(row, stop, x, sums[part]);
                 }
               });
  for (int64_t part = 0; !by_dots && part < parts; ++part)
    for_vectors<float>(rows.length,
                       [&](int64_t i) { (V::load(y + i) + V::load(sums[part] + i)).store(y + i); });
}

}  // namespace

bool supports_gemv(const Array& a, const Array& b) {
  return a.dim() == 2 && a.size(0) == 1 && (a.dtype() == DType::f32 || a.dtype() == DType::bf16) &&
         (b.strides()[0] == 1 || b.strides()[1] == 1);
}

void gemv(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  const int64_t depth = b.size(0), width = b.size(1);
  const Scratch<float> buffers(2, std::max(depth, width));
  const float* const x = Elements(a).read(0, depth, buffers[0]);
  float* const y = buffers[1];
  std::fill_n(y, padded<float>(width), 0.F);
  if (accumulate || bias.defined()) Elements(accumulate ? out : bias).copy_out(0, width, y, DType::f32);
  b.dtype() == DType::f32 ? add_product<float>(x, b, y) : add_product<BFloat16>(x, b, y);
  Elements(out).copy_in(0, width, y, DType::f32);
}

}  // namespace cairn::cpu
