// Softmax, and cross-entropy, which is built on it.
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/exponentials.h"
#include "cairn/tensor/cpu/parallel.h"

namespace cairn::cpu {
namespace {

/// For `parallel_rows`: a row takes three passes, and two folds of a vector.
int64_t row_cost(int64_t width) { return 3 * width + 64; }

/// The mean of `peak - x`.
template <class T>
T mean_deviation(const T* x, int64_t width, T peak) {
  Vec<T> sum = 0;
  for_vectors<T>(width, [&](int64_t i) { sum += only_first(width - i, peak - Vec<T>::load(x + i)); });
  return lane_sum(sum) / static_cast<T>(width);
}

}  // namespace

void CpuBackend::softmax(const Array& x, bool log, const Array& out) {
  if (x.numel() == 0) return;
  const int64_t width = x.size(-1);
  const Elements in = Elements::by_rows(x), result(out);
  with_float_type(x.dtype(), [&]<class T>(T) {
    using V = Vec<T>;
    const auto one_row = [&](int64_t row, auto buffers) {
      const T* values = in.read(row * width, width, buffers[0], -kInfinity<T>);
      T* y = result.target(row * width, width, buffers[1]);
      const Exponentials<T> e = exponentiate(values, width, y);
      const V term = log ? std::log(e.sum) : 1 / e.sum;
      for_vectors<T>(width, [&](int64_t i) {
        (log ? V::load(values + i) - e.peak - term : V::load(y + i) * term).store(y + i);
      });
      result.write(row * width, width, y);
    };
    parallel_rows<T, 2>(x.numel() / width, width, one_row, row_cost(width));
  });
}

void CpuBackend::cross_entropy(const CrossEntropySpec& spec, const Array& logits, const Array& targets,
                               const Array& scale, const Array& losses, const Array& grad) {
  const int64_t width = logits.size(1);
  const Elements in = Elements::by_rows(logits), labels(targets), scales(scale), loss_out(losses),
                 grad_out(grad);
  with_float_type(logits.dtype(), [&]<class T>(T) {
    const auto smoothing = static_cast<T>(spec.label_smoothing);
    const auto one_row = [&](int64_t row, auto buffers) {
      const auto target = labels.at<int64_t>(row);
      T* p = buffers[1];
      T loss = 0;
      if (target == spec.ignore_index) {
        if (grad_out) std::fill_n(p, width, T{0});
      } else {
        check(0 <= target && target < width, "cross_entropy: target {} is out of range for {} classes", target,
              width);
        const T* x = in.read(row * width, width, buffers[0], -kInfinity<T>);
        const Exponentials<T> e = exponentiate(x, width, p);
        loss = std::log(e.sum) + (1 - smoothing) * (e.peak - x[target]);
        if (smoothing > 0) loss += smoothing * mean_deviation(x, width, e.peak);
        if (grad_out) {
          const T factor = scales ? scales.at<T>(row) : 1;
          const Vec<T> gain = factor / e.sum;
          const Vec<T> shift = factor * smoothing / static_cast<T>(width);
          for_vectors<T>(width, [&](int64_t i) { (Vec<T>::load(p + i) * gain - shift).store(p + i); });
          p[target] -= factor * (1 - smoothing);
        }
      }
      if (loss_out) loss_out.write(row, 1, &loss);
      if (grad_out) grad_out.write(row * width, width, p);
    };
    parallel_rows<T, 2>(logits.size(0), width, one_row, row_cost(width));
  });
}

}  // namespace cairn::cpu
