// LayerNorm and RMSNorm.
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/parallel.h"

namespace cairn::cpu {
namespace {

/// The mean of `term(i)` over the vectors of a row.
template <class T>
T row_mean(int64_t width, const auto& term) {
  double sum = 0;
  for (int64_t first = 0; first < width; first += kBlock) {
    Vec<T> part = 0;
    for_vectors<T>(std::min(kBlock, width - first), [&](int64_t i) { part += term(first + i); });
    sum += lane_sum(part);
  }
  return static_cast<T>(sum / static_cast<double>(width));
}

/// One row as `(x - mean) * scale`. `centered` is padded with zeros.
template <class T>
struct Normalized {
  Normalized(const NormSpec& spec, const Elements& in, int64_t row, int64_t width, T* buffer)
      : centered(in.read(row * width, width, buffer)) {
    using V = Vec<T>;
    if (spec.center) {
      const T* x = std::exchange(centered, buffer);
      const V mean = row_mean<T>(width, [&](int64_t i) { return V::load(x + i); });
      for_vectors<T>(width, [&](int64_t i) { (V::load(x + i) - mean).store(buffer + i); });
      std::fill(buffer + width, buffer + padded<T>(width), T{0});
    }
    const T variance =
        row_mean<T>(width, [&](int64_t i) { return V::load(centered + i) * V::load(centered + i); });
    scale = 1 / std::sqrt(variance + static_cast<T>(spec.eps));
  }
  Vec<T> operator()(int64_t i) const { return Vec<T>::load(centered + i) * scale; }

  const T* centered;
  T scale;
};

/// An optional weight or bias as a padded row, with `default_value` in its place if there is none.
template <class T>
const T* affine_row(const Array& array, int64_t width, T default_value, T* buffer) {
  if (array.defined()) return Elements(array).read(0, width, buffer);
  std::fill_n(buffer, padded<T>(width), default_value);
  return buffer;
}

}  // namespace

void CpuBackend::norm(const NormSpec& spec, const Array& x, const Array& weight, const Array& bias,
                      const Array& out) {
  if (x.numel() == 0) return;
  const int64_t width = x.size(-1);
  const Elements in = Elements::by_rows(x), result(out);
  with_float_type(x.dtype(), [&]<class T>(T) {
    using V = Vec<T>;
    const Scratch<T> affine(2, width);
    const T* w = affine_row<T>(weight, width, 1, affine[0]);
    const T* b = affine_row<T>(bias, width, 0, affine[1]);
    parallel_rows<T, 2>(x.numel() / width, width, [&](int64_t row, auto buffers) {
      const Normalized<T> unit(spec, in, row, width, buffers[0]);
      T* y = result.target(row * width, width, buffers[1]);
      for_vectors<T>(width, [=](int64_t i) { (unit(i) * V::load(w + i) + V::load(b + i)).store(y + i); });
      result.write(row * width, width, y);
    });
  });
}

void CpuBackend::norm_backward(const NormSpec& spec, const Array& x, const Array& weight, const Array& grad,
                               const NormGradients& gradients) {
  const int64_t width = x.size(-1);
  if (width == 0) return;
  const int64_t rows = x.numel() / width;
  // Each chunk of rows has its own sums for the weight and the bias, whichever thread runs it.
  constexpr int64_t kChunk = 32;
  const int64_t chunks = ceil_div(rows, kChunk);
  const Elements in = Elements::by_rows(x), incoming = Elements::by_rows(grad);
  const Elements outgoing(gradients.x), addend(gradients.x_addend);

  with_float_type(x.dtype(), [&]<class T>(T) {
    using V = Vec<T>;
    const Array partials = Array::workspace({2, chunks, padded<T>(width)}, dtype_of<T>());
    const Scratch<T> affine(1, width);
    const T* w = affine_row<T>(weight, width, 1, affine[0]);
    parallel_rows<T, 3>(
        chunks, width,
        [&](int64_t chunk, auto buffers) {
          T* dw = partials.data<T>() + chunk * padded<T>(width);
          T* db = dw + chunks * padded<T>(width);
          std::fill_n(dw, padded<T>(width), T{0});
          std::fill_n(db, padded<T>(width), T{0});
          for (int64_t row = chunk * kChunk; row < std::min(rows, (chunk + 1) * kChunk); ++row) {
            const Normalized<T> unit(spec, in, row, width, buffers[0]);
            const T* g = incoming.read(row * width, width, buffers[1]);
            const V along = row_mean<T>(width, [=](int64_t i) {
              const V product = V::load(g + i) * unit(i);
              (V::load(dw + i) + product).store(dw + i);
              (V::load(db + i) + V::load(g + i)).store(db + i);
              return product * V::load(w + i);
            });
            if (!outgoing) continue;
            const auto weighted = [=](int64_t i) { return V::load(g + i) * V::load(w + i); };
            const V mean = spec.center ? row_mean<T>(width, weighted) : 0;
            T* dx = outgoing.target(row * width, width, buffers[2]);
            const T* sum = addend ? addend.read(row * width, width, buffers[2]) : nullptr;
            for_vectors<T>(width, [=](int64_t i) {
              const V term = (weighted(i) - mean - unit(i) * along) * unit.scale;
              (sum != nullptr ? V::load(sum + i) + term : term).store(dx + i);
            });
            outgoing.write(row * width, width, dx);
          }
        },
        kChunk * width);

    int which = 0;
    for (const Array& total : {gradients.weight, gradients.bias}) {
      const Array sums = partials.sliced(0, which++, 1).sliced(2, 0, width);
      if (total.defined()) reduce(Reduction::sum, sums, total.reshaped({1, 1, width}));
    }
  });
}

}  // namespace cairn::cpu
