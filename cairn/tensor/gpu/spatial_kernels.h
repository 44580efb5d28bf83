// Kernels for images with their channels last: pooling, upsampling, BatchNorm and GroupNorm. A thread takes a
// pack of channels, so a warp's accesses coalesce.
#pragma once

#include "cairn/tensor/gpu/reduce_kernels.h"

namespace cairn::gpu {

/// A thread takes a pack of one pixel of the result.
template <class T>
struct Resample {
  struct Table {
    template <class F>
    CAIRN_PORTABLE void operator()(int64_t row, F visit) const {
      for (const double *tap = data + row * length, *end = tap + length; tap < end && tap[0] >= 0; tap += 2)
        visit(static_cast<int64_t>(tap[0]), static_cast<T>(tap[1]));
    }
    const double* data = nullptr;
    int64_t length = 0;
  };

  CAIRN_PORTABLE void operator()(int64_t task) const {
    const Divisor::Result pixel = packs.divide(task), column = out_width.divide(pixel.quotient);
    const Divisor::Result row = out_height.divide(column.quotient);
    const PackRange range = get_pack_range<T>(pixel.remainder, channels);
    const int64_t to = pixel.quotient * channels + range.first;
    Pack<T> total = filled<T>(mode == ResampleMode::max ? -kInfinity<T> : 0), codes{};
    if (mode == ResampleMode::gather) codes = load<T>(argmax_codes + to, range.count);
    bool first = true;
    rows(row.remainder, [&](int64_t i, T row_value) {
      columns(column.remainder, [&](int64_t j, T column_value) {
        const int64_t from = ((row.quotient * height + i) * width + j) * channels + range.first;
        const Pack<T> v = load<T>(x + from, range.count);
        const T weight = row_value * column_value, code = row_value + column_value;
        if (mode == ResampleMode::sum) return for_lanes<T>([&](int c) { total[c] += v[c] * weight; });
        if (mode == ResampleMode::scatter) codes = load<T>(argmax_codes + from, range.count);
        for_lanes<T>([&](int c) {
          if (mode != ResampleMode::max) {
            if (codes[c] == code) total[c] += v[c];
          } else if (first || v[c] > total[c] || isnan(Number<T>(v[c]))) {
            total[c] = v[c];
            codes[c] = code;
          }
        });
        first = false;
      });
    });
    store(out + to, range.count, total);
    if (mode == ResampleMode::max) store(argmax_codes + to, range.count, codes);
  }

  int64_t tasks = 0;
  ResampleMode mode = ResampleMode::sum;
  int64_t height = 0, width = 0, channels = 0;  ///< Of x.
  Divisor out_height, out_width, packs;
  Table rows, columns;
  Run x, argmax_codes, out;
};

/// Cuts [S, P, C] into a chunk of one sample's pixels and a pack of channels for each thread.
template <class T>
struct ChannelChunks {
  struct Item {
    int64_t first_pixel, end_pixel;  ///< Among all samples' pixels.
    PackRange range;
    int64_t in_sample;  ///< The pack's offset in [S, C].
    int64_t in_chunk;   ///< And in [S, chunks, C].
  };

  CAIRN_PORTABLE Item operator[](int64_t task) const {
    const Divisor::Result pack = packs.divide(task), division = chunks.divide(pack.quotient);
    const PackRange range = get_pack_range<T>(pack.remainder, channels);
    const int64_t start = division.quotient * pixels;
    return {start + division.remainder * length, start + min_i64((division.remainder + 1) * length, pixels),
            range, division.quotient * channels + range.first, pack.quotient * channels + range.first};
  }

  /// Calls `visit(offset, count, packs)` for each of an item's pixels, with its pack of each input.
  template <size_t N, class F>
  CAIRN_PORTABLE void for_each_pixel(const Item& item, const std::array<Run, N>& inputs, F visit) const {
    const auto each_pixel = [&](auto count) {
      for (int64_t pixel = item.first_pixel; pixel < item.end_pixel; ++pixel) {
        const int64_t offset = pixel * channels + item.range.first;
        std::array<Loading<T>, N> loads;
        CAIRN_UNROLL
        for (size_t i = 0; i < N; ++i) loads[i] = Loading<T>(inputs[i] + offset, count);
        std::array<Pack<T>, N> in;
        CAIRN_UNROLL
        for (size_t i = 0; i < N; ++i) in[i] = loads[i].finish();
        visit(offset, count, in);
      }
    };
    if constexpr (std::is_same_v<T, float>) {
      if (is_aligned) return each_pixel(AlignedPack{});
    }
    each_pixel(item.range.count);
  }

  int64_t pixels = 0, channels = 0, length = 0;  ///< The last is a chunk's number of pixels.
  Divisor packs, chunks;
  bool is_aligned = false;  ///< Whether every pack of every array is `AlignedPack`.
};

/// A norm before its residual.
template <class T>
struct ChannelAffine {
  struct Coefficients {
    CAIRN_PORTABLE T operator()(T x, int c) const { return (x - mean[c]) * scale[c] + shift[c]; }
    Pack<T> mean, scale, shift;
  };

  CAIRN_PORTABLE T inverse(T variance) const { return 1 / std::sqrt(variance + eps); }
  CAIRN_PORTABLE Coefficients at(const typename ChannelChunks<T>::Item& item) const {
    const int count = item.range.count;
    const Pack<T> variance = load<T>(variances + item.in_sample, count, 1);
    Coefficients result{load<T>(means + item.in_sample, count), load<T>(weight + item.range.first, count, 1),
                        load<T>(bias + item.range.first, count)};
    for_lanes<T>([&](int c) { result.scale[c] *= inverse(variance[c]); });
    return result;
  }

  T eps = 0;
  bool relu = false;
  Run means, variances, weight, bias;
};

/// Each chunk's mean, and its sum of squares about that.
template <class T>
struct ChunkMoments {
  CAIRN_PORTABLE void operator()(int64_t task) const {
    const auto item = chunks[task];
    // Sums about the first element cancel few digits, however large the mean is.
    Pack<T> mean = load<T>(x + (item.first_pixel * chunks.channels + item.range.first), item.range.count);
    Pack<T> deviation_sum{}, square{};
    chunks.for_each_pixel(item, std::array<Run, 1>{x}, [&](int64_t /*offset*/, auto /*count*/, const auto& in) {
      for_lanes<T>([&](int c) {
        const T deviation = in[0][c] - mean[c];
        deviation_sum[c] += deviation;
        square[c] += deviation * deviation;
      });
    });
    for_lanes<T>([&](int c) {
      const T step = deviation_sum[c] / static_cast<T>(item.end_pixel - item.first_pixel);
      mean[c] += step;
      square[c] -= deviation_sum[c] * step;
    });
    store(means + item.in_chunk, item.range.count, mean);
    store(squares + item.in_chunk, item.range.count, square);
  }

  int64_t tasks = 0;
  ChannelChunks<T> chunks;
  Run x, means, squares;
};

/// A block merges the chunks of one group of one sample.
template <class T>
struct MergeMoments {
  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t task) const {
    const int64_t channels = chunks.channels, first = task * group.value(), count = chunks.chunks.value();
    const int64_t start = first / channels * count * channels + first % channels;
    const auto compute_mean = [&](auto term) {
      const double total = block.reduce(Sum(), [&](int thread) {
        double sum = 0;
        for (int64_t i = thread; i < count * group.value(); i += threads) {
          const Divisor::Result division = group.divide(i);
          const int64_t pixels = min_i64(chunks.length, chunks.pixels - division.quotient * chunks.length);
          sum += term(start + division.quotient * channels + division.remainder, static_cast<double>(pixels));
        }
        return sum;
      });
      return total / static_cast<double>(chunks.pixels * group.value());
    };
    const double mean = compute_mean([&](int64_t i, double pixels) { return pixels * chunk_means[i]; });
    const double variance = compute_mean([&](int64_t i, double pixels) {
      return chunk_squares[i] + pixels * (chunk_means[i] - mean) * (chunk_means[i] - mean);
    });
    block.each([&](int thread) {
      for (int64_t c = first + thread; c < first + group.value(); c += threads) {
        means[c] = static_cast<T>(mean);
        variances[c] = static_cast<T>(variance < 0 ? 0 : variance);
      }
    });
  }

  int64_t tasks = 0;
  int threads = 0;
  ChannelChunks<T> chunks;
  Divisor group;
  const T *chunk_means = nullptr, *chunk_squares = nullptr;
  T *means = nullptr, *variances = nullptr;
};

template <class T>
struct ChannelForward {
  CAIRN_PORTABLE void operator()(int64_t task) const {
    const auto item = chunks[task];
    const auto norm = affine.at(item);
    chunks.for_each_pixel(item, inputs, [&](int64_t offset, auto count, const auto& in) {
      Pack<T> y;
      for_lanes<T>([&](int c) {
        y[c] = norm(in[0][c], c) + in[1][c];
        if (affine.relu && y[c] <= 0) y[c] = 0;
      });
      store(out + offset, count, y);
    });
  }

  int64_t tasks = 0;
  ChannelChunks<T> chunks;
  ChannelAffine<T> affine;
  std::array<Run, 2> inputs{};  ///< x and the residual.
  Run out;
};

/// The two passes of backward. With `Sums`, it writes each chunk's sums of g and of g (x - mean) to `first` and
/// `second`. Without, it reads each sample's offsets and slopes from there, and writes the gradients.
template <class T, bool Sums>
struct ChannelBackward {
  static constexpr int kResidentBlocks = 2;

  CAIRN_PORTABLE void operator()(int64_t task) const {
    const auto item = chunks[task];
    const auto norm = affine.at(item);
    Pack<T> a{}, b{};
    if constexpr (!Sums) {
      a = load<T>(first + item.in_sample, item.range.count);
      b = load<T>(second + item.in_sample, item.range.count);
    }
    chunks.for_each_pixel(item, inputs, [&](int64_t offset, auto count, const auto& in) {
      Pack<T> g = in[1], dx{};
      for_lanes<T>([&](int c) {
        if (affine.relu && (inputs[2] ? in[2][c] : norm(in[0][c], c)) <= 0) g[c] = 0;
        const T centered = in[0][c] - norm.mean[c];
        a[c] += Sums ? g[c] : 0;
        b[c] += Sums ? g[c] * centered : 0;
        dx[c] = g[c] * norm.scale[c] + (centered * b[c] + a[c]);
      });
      if (!Sums && x_grad) store(x_grad + offset, count, dx);
      if (!Sums && residual_grad) store(residual_grad + offset, count, g);
    });
    if constexpr (Sums) {
      store(first + item.in_chunk, item.range.count, a);
      store(second + item.in_chunk, item.range.count, b);
    }
  }

  int64_t tasks = 0;
  ChannelChunks<T> chunks;
  ChannelAffine<T> affine;
  std::array<Run, 3> inputs{};  ///< x, the gradient and perhaps the output.
  Run first, second;
  Run x_grad{}, residual_grad{};
};

/// Between those passes, a block turns the sums of one group of one sample into its terms of the parameters'
/// gradients, and into what the moments add to the gradient of x: a constant, and a multiple of x.
template <class T>
struct MergeGradients {
  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t task) const {
    const int64_t channels = chunks.channels, first = task * group, count = chunks.chunks.value();
    const double inverse = affine.inverse(affine.variances.template at<T>(first));
    double offset = 0, slope = 0;
    for (int64_t c = first; c < first + group; ++c) {
      const int64_t start = c / channels * count * channels + c % channels;
      const auto sums = block.reduce(Sum(), [&](int thread) {
        std::array<double, 2> local{};
        for (int64_t i = thread; i < count; i += threads) {
          local[0] += chunk_sums[start + i * channels];
          local[1] += chunk_products[start + i * channels];
        }
        return local;
      });
      block.once([&] {
        bias_terms[c] = static_cast<T>(sums[0]);
        weight_terms[c] = static_cast<T>(sums[1] * inverse);
      });
      const double weight = affine.weight ? read<T>(affine.weight + c % channels) : 1;
      offset += weight * sums[0];
      slope += weight * sums[1];
    }
    const double mean_factor = -inverse / static_cast<double>(group * chunks.pixels);
    block.each([&](int thread) {
      for (int64_t c = first + thread; c < first + group; c += threads) {
        offsets[c] = static_cast<T>(constant_moments ? 0 : offset * mean_factor);
        slopes[c] = static_cast<T>(constant_moments ? 0 : slope * mean_factor * inverse * inverse);
      }
    });
  }

  int64_t tasks = 0;
  int threads = 0;
  ChannelChunks<T> chunks;
  ChannelAffine<T> affine;
  int64_t group = 1;
  bool constant_moments = false;
  const T *chunk_sums = nullptr, *chunk_products = nullptr;
  T *bias_terms = nullptr, *weight_terms = nullptr, *offsets = nullptr, *slopes = nullptr;
};

}  // namespace cairn::gpu
