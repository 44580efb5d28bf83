// A row-major matrix is its own transpose in column-major order, so out = a b is computed as outᵀ = bᵀ aᵀ.
#include "cairn/tensor/cuda/gemm_calls.h"

#include <numeric>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn::cuda {
namespace {

/// Whether the matrices lie in separate runs of adjacent elements along `inner`, which is -1 or -2.
bool runs_along(const Array& x, int inner) {
  const int outer = -3 - inner;
  return (x.size(inner) == 1 || x.strides()[inner] == 1) &&
         (x.size(outer) == 1 || x.strides()[outer] >= x.size(inner));
}

/// The axis along which the matrices' elements are adjacent, or would be in a copy.
int inner_axis(const Array& x) { return !runs_along(x, -1) && runs_along(x, -2) ? -2 : -1; }

/// A matrix of `x` as the library sees it, which is transposed.
MatrixLayout describe(const Array& x) {
  const int inner = inner_axis(x), outer = -3 - inner;
  MatrixLayout layout{.rows = x.size(inner),
                      .columns = x.size(outer),
                      .leading = x.size(outer) == 1 ? x.size(inner) : x.strides()[outer],
                      .transposed = inner == -2};
  layout.alignment = std::gcd(address_alignment(x), layout.leading * size_of(x.dtype()));
  for (int axis = 0; axis < x.dim() - 2; ++axis) {
    if (x.size(axis) > 1) layout.alignment = std::gcd(layout.alignment, x.strides()[axis] * size_of(x.dtype()));
  }
  return layout;
}

bool is_readable(const Array& x) {
  return runs_along(x, inner_axis(x)) && *std::min_element(x.strides().begin(), x.strides().end()) >= 0;
}

Array corner(const Array& x, int64_t rows, int64_t columns) {
  return x.sliced(x.dim() - 2, 0, rows).sliced(x.dim() - 1, 0, columns);
}

/// A copy whose matrices have these sizes, padded with zeros. A repeated matrix is copied once.
Array packed(const Array& x, int64_t rows, int64_t columns) {
  Array source = x;
  for (int axis = 0; axis < x.dim() - 2; ++axis) {
    if (x.strides()[axis] == 0) source = source.sliced(axis, 0, 1);
  }
  const bool flip = inner_axis(x) == -2;
  const Shape shape = source.shape().with(-2, flip ? columns : rows).with(-1, flip ? rows : columns);
  Array copy = Array::workspace(shape, x.dtype(), x.device());
  if (copy.numel() > source.numel()) fill(copy, 0);
  if (flip) copy = copy.transposed(x.dim() - 2, x.dim() - 1);
  backend(x.device()).copy(source, corner(copy, x.size(-2), x.size(-1)));
  return copy.expanded(x.shape().with(-2, rows).with(-1, columns));
}

struct BatchAxis {
  int64_t size = 1, a = 0, b = 0, out = 0;
};

/// The batch axes, merged where all three arrays allow it, with the longest last.
std::vector<BatchAxis> batch_axes(const Array& a, const Array& b, const Array& out) {
  std::vector<BatchAxis> axes;
  for (int i = 0; i < out.dim() - 2; ++i) {
    BatchAxis axis{out.size(i), a.strides()[i], b.strides()[i], out.strides()[i]};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().a == axis.a * axis.size && axes.back().b == axis.b * axis.size) {
      axis.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  if (axes.empty()) axes.emplace_back();
  std::ranges::stable_sort(axes, {}, &BatchAxis::size);
  return axes;
}

std::vector<GemmCall> make_calls(const Array& a, const Array& b, const Array& bias, bool accumulate,
                                 const Array& out) {
  std::vector<BatchAxis> axes = batch_axes(a, b, out);
  const BatchAxis batch = axes.back();
  axes.pop_back();
  GemmProblem problem{a.dtype(), out.dtype(), describe(b), describe(a), describe(out), 1, bias.defined()};
  problem.a.batch_stride = batch.b;
  problem.b.batch_stride = batch.a;
  problem.c.batch_stride = batch.out;

  std::vector<GemmCall> calls;
  const int64_t count = out.numel() / (out.size(-2) * out.size(-1) * batch.size);
  for (int64_t index = 0; index < count; ++index) {
    BatchAxis at;
    int64_t remainder = index;
    for (const BatchAxis& axis : axes) {
      const int64_t i = remainder % axis.size;
      at = {1, at.a + i * axis.a, at.b + i * axis.b, at.out + i * axis.out};
      remainder /= axis.size;
    }
    for (int64_t first = 0; first < batch.size; first += GemmLibrary::kMaxBatch) {
      problem.batch = std::min(GemmLibrary::kMaxBatch, batch.size - first);
      calls.push_back({problem, b.bytes() + (at.b + first * batch.b) * size_of(b.dtype()),
                       a.bytes() + (at.a + first * batch.a) * size_of(a.dtype()),
                       bias.defined() ? bias.bytes() : nullptr,
                       out.bytes() + (at.out + first * batch.out) * size_of(out.dtype()), accumulate});
    }
  }
  return calls;
}

/// Does all of the product, or nothing if the library lacks an algorithm. The operands are readable.
bool multiply(GemmLibrary& library, const Array& a, const Array& b, const Array& bias, bool accumulate,
              const Array& out) {
  const auto supported = [&](const std::vector<GemmCall>& calls) {
    return std::ranges::all_of(calls, [&](const GemmCall& call) { return library.supports(call.problem); });
  };
  // cuBLASLt's epilogue takes a bias of the output's dtype. Not every pair of dtypes has one.
  Array addend;
  std::vector<GemmCall> calls;
  if (bias.defined() && a.dtype() == out.dtype() && out.dtype() != DType::f64) {
    const bool fits =
        bias.dtype() == out.dtype() && bias.layout().is_contiguous() && address_alignment(bias) == kVectorBytes;
    addend = fits ? bias : bias.copy(out.dtype(), MemoryCategory::workspace);
    calls = make_calls(a, b, addend, false, out);
  }
  if (calls.empty() || !supported(calls)) {
    calls = make_calls(a, b, {}, accumulate || bias.defined(), out);
    if (!supported(calls)) return false;
    if (bias.defined()) backend(out.device()).copy(bias.expanded(out.shape()), out);
  }
  for (const GemmCall& call : calls) library.run(call);
  return true;
}

/// The same, after making every run of adjacent elements a whole number of aligned vectors.
bool multiply_padded(GemmLibrary& library, const Array& a, const Array& b, const Array& bias, bool accumulate,
                     const Array& out) {
  const auto padded = [&](int64_t size, bool is_run) {
    return is_run ? round_up(size, kVectorBytes / size_of(a.dtype())) : size;
  };
  const int64_t m = padded(a.size(-2), inner_axis(a) == -2), n = padded(b.size(-1), true);
  const int64_t k = padded(a.size(-1), inner_axis(a) == -1 || inner_axis(b) == -2);
  const auto fits = [](const Array& x, int64_t rows, int64_t columns) {
    return x.size(-2) == rows && x.size(-1) == columns && is_readable(x) &&
           describe(x).alignment == kVectorBytes;
  };
  const Array left = fits(a, m, k) ? a : packed(a, m, k), right = fits(b, k, n) ? b : packed(b, k, n);
  if (fits(out, m, n)) return multiply(library, left, right, bias, accumulate, out);

  const Array sums = accumulate
                         ? packed(out, m, n)
                         : Array::workspace(out.shape().with(-2, m).with(-1, n), out.dtype(), out.device());
  const Array addend = bias.defined() ? packed(bias.reshaped({1, bias.size(0)}), 1, n).reshaped({n}) : Array();
  if (!multiply(library, left, right, addend, accumulate, sums)) return false;
  backend(out.device()).copy(corner(sums, out.size(-2), out.size(-1)), out);
  return true;
}

}  // namespace

int64_t address_alignment(const Array& x) {
  return static_cast<int64_t>(
      std::gcd<uintptr_t, uintptr_t>(reinterpret_cast<uintptr_t>(x.bytes()), kVectorBytes));
}

void gemm(GemmLibrary& library, const Array& a, const Array& b, const Array& bias, bool accumulate,
          const Array& out, int64_t min_padded) {
  if (out.numel() == 0) return;
  if (a.size(-1) == 0) {
    if (bias.defined()) return backend(out.device()).copy(bias.expanded(out.shape()), out);
    if (!accumulate) fill(out, 0);
    return;
  }
  // A thin product is bound by memory, so a copy would cost more than it saves.
  const int64_t m = a.size(-2), k = a.size(-1), n = b.size(-1);
  const bool pad = is_half(a.dtype()) && m * k * n >= min_padded && std::min({m, k, n}) >= 16;
  const auto readable = [](const Array& x) { return is_readable(x) ? x : packed(x, x.size(-2), x.size(-1)); };
  const bool done = (!pad && multiply(library, readable(a), readable(b), bias, accumulate, out)) ||
                    multiply_padded(library, a, b, bias, accumulate, out);
  check(done, "matmul: cuBLASLt has no algorithm for {} x {} in {} on {}", a.shape(), b.shape(), a.dtype(),
        out.device());
}

}  // namespace cairn::cuda
