// BatchNorm and GroupNorm. Memory bounds them, so each kernel is a single pass: sums, or a formula per element.
#include "cairn/tensor/cpu/channel_walks.h"
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/detail/spatial.h"

namespace cairn::cpu {
namespace {

/// Calls `body` with the walk that suits `x`.
void with_walk(const Array& x, const auto& body) {
  with_float_type(x.dtype(), [&]<class T>(T) { x.dim() == 4 ? body(Planes<T>(x)) : body(Lines<T>(x)); });
}

/// A norm before its residual, as tables of coefficients.
template <class T, template <class> class Walk>
struct Affine {
  struct Formula {
    Vec<T> centered(Vec<T> x, int64_t i) const { return x - mean[i]; }
    Vec<T> operator()(Vec<T> x, int64_t i) const { return centered(x, i) * scale[i] + shift[i]; }
    typename Walk<T>::Coefficient mean, scale, shift;
  };

  static Scratch<T> optional(const Array& values, int64_t channels, T default_value) {
    Scratch<T> row(1, channels);
    std::fill_n(row[0], channels, default_value);
    if (values.defined()) Elements(values).copy_out(0, channels, row[0], dtype_of<T>());
    return row;
  }

  Affine(const ChannelNorm& norm, const Walk<T>& walk)
      : weight(optional(norm.weight, walk.channels, 1)),
        bias(optional(norm.bias, walk.channels, 0)),
        mean(walk.table([&, means = norm.moments.data<T>()](int64_t s, int64_t c) {
          return means[s * walk.channels + c];
        })),
        inverse(walk.table([&, moments = norm.moments.data<T>()](int64_t s, int64_t c) {
          return 1 / std::sqrt(moments[(walk.samples + s) * walk.channels + c] + static_cast<T>(norm.eps));
        })),
        scale(walk.table([&](int64_t s, int64_t c) { return inverse[s][c] * weight[0][c]; })),
        shift(walk.table([&](int64_t /*s*/, int64_t c) { return bias[0][c]; })) {}

  Formula operator[](const ChannelParams& params) const {
    return {Walk<T>::at(mean, params), Walk<T>::at(scale, params), Walk<T>::at(shift, params)};
  }

  Scratch<T> weight, bias, mean, inverse, scale, shift;
};

template <class T, template <class> class Walk>
void find_moments(const Walk<T>& walk, const Array& x, int64_t group, const Array& moments) {
  const int64_t channels = walk.channels;
  const Scratch<T> origins(walk.samples, channels);
  const Elements corners(Walk<T>::corners(x));
  for (int64_t s = 0; s < walk.samples; ++s)
    corners.copy_out(s * channels, channels, origins[s], dtype_of<T>());
  const Scratch<double> totals = walk.deviation_sums(x, origins);

  const auto pixels = static_cast<double>(walk.pixels), members = static_cast<double>(group);
  T *const means = moments.data<T>(), *const variances = means + walk.samples * channels;
  for (int64_t s = 0; s < walk.samples; ++s) {
    const double* const sums = totals[s];
    const auto get_mean = [&](int64_t c) { return origins[s][c] + sums[c] / pixels; };
    for (int64_t first = 0; first < channels; first += group) {
      double mean = 0, variance = 0;
      for (int64_t c = first; c < first + group; ++c) mean += get_mean(c) / members;
      for (int64_t c = first; c < first + group; ++c) {
        const double channel_variance = (sums[channels + c] - sums[c] * sums[c] / pixels) / pixels;
        variance += (std::max(channel_variance, 0.0) + (get_mean(c) - mean) * (get_mean(c) - mean)) / members;
      }
      std::fill_n(means + s * channels + first, group, static_cast<T>(mean));
      std::fill_n(variances + s * channels + first, group, static_cast<T>(variance));
    }
  }
}

template <class T, template <class> class Walk>
void normalize(const Walk<T>& walk, const ChannelNorm& norm, const Array& residual, const Array& result) {
  const Affine<T, Walk> affine(norm, walk);
  walk.transform(Streams<T, 2, 1>({&norm.x, &residual}, {&result}), [&](const ChannelParams& params) {
    return [formula = affine[params], relu = norm.relu](auto in, auto out, int64_t i) {
      Vec<T> y = formula(load(in[0] + i), i);
      if (in[1] != nullptr) y += load(in[1] + i);
      store(relu ? where(y <= 0, 0, y) : y, out[0] + i);
    };
  });
}

template <class T, template <class> class Walk>
void find_gradients(const Walk<T>& walk, const ChannelNorm& norm, const ChannelNormGradients& gradients) {
  const Affine<T, Walk> affine(norm, walk);
  const int64_t channels = walk.channels, group = gradients.group;
  const std::array inputs{&norm.x, &gradients.grad, &gradients.out};
  const auto before_relu = [relu = norm.relu](const auto& formula, auto in, int64_t i) {
    const Vec<T> g = load(in[1] + i);
    if (!relu) return g;
    return where((in[2] != nullptr ? load(in[2] + i) : formula(load(in[0] + i), i)) <= 0, 0, g);
  };
  const Scratch<double> totals = walk.sums(Streams<T, 3, 0>(inputs, {}), [&](const ChannelParams& params) {
    return [before_relu, formula = affine[params]](auto in, int64_t i) {
      const Vec<T> g = before_relu(formula, in, i);
      return std::pair(g, g * formula.centered(load(in[0] + i), i));
    };
  });

  // From here the totals hold what the moments add to the gradient of x: a constant, and a multiple of x.
  T *const bias_terms = gradients.bias.data<T>(), *const weight_terms = gradients.weight.data<T>();
  for (int64_t s = 0; s < walk.samples; ++s) {
    double* const sums = totals[s];
    for (int64_t c = 0; c < channels; ++c) {
      bias_terms[s * channels + c] = static_cast<T>(sums[c]);
      weight_terms[s * channels + c] = static_cast<T>(sums[channels + c] * affine.inverse[s][c]);
    }
    if (group == 0) std::fill_n(sums, 2 * channels, 0.0);
    for (int64_t first = 0; group > 0 && first < channels; first += group) {
      const double inverse = affine.inverse[s][first];
      const double mean_factor = -inverse / static_cast<double>(group * walk.pixels);
      const auto weighted = [&](const double* terms) {
        return std::inner_product(terms + first, terms + first + group, affine.weight[0] + first, 0.0);
      };
      std::fill_n(sums + first, group, weighted(sums) * mean_factor);
      std::fill_n(sums + channels + first, group, weighted(sums + channels) * mean_factor * inverse * inverse);
    }
  }
  if (!gradients.x.defined() && !gradients.residual.defined()) return;
  const Scratch<T> offsets = walk.table([&](int64_t s, int64_t c) { return totals[s][c]; });
  const Scratch<T> slopes = walk.table([&](int64_t s, int64_t c) { return totals[s][channels + c]; });

  walk.transform(
      Streams<T, 3, 2>(inputs, {&gradients.x, &gradients.residual}), [&](const ChannelParams& params) {
        return [before_relu, formula = affine[params], offset = Walk<T>::at(offsets, params),
                slope = Walk<T>::at(slopes, params)](auto in, auto out, int64_t i) {
          const Vec<T> g = before_relu(formula, in, i), centered = formula.centered(load(in[0] + i), i);
          if (out[1] != nullptr) store(g, out[1] + i);
          if (out[0] != nullptr) store(g * formula.scale[i] + (centered * slope[i] + offset[i]), out[0] + i);
        };
      });
}

}  // namespace

void CpuBackend::channel_moments(const Array& x, int64_t group, const Array& moments) {
  with_walk(x, [&](const auto& walk) { find_moments(walk, x, group, moments); });
}

void CpuBackend::channel_norm(const ChannelNorm& norm, const Array& residual, const Array& out) {
  with_walk(norm.x, [&](const auto& walk) { normalize(walk, norm, residual, out); });
}

void CpuBackend::channel_norm_backward(const ChannelNorm& norm, const ChannelNormGradients& gradients) {
  with_walk(norm.x, [&](const auto& walk) { find_gradients(walk, norm, gradients); });
}

}  // namespace cairn::cpu
