// 3x3 convolutions in f32 by Winograd's F(2x2, 3x3) (Lavin and Gray, 2016): 16 products for a tile of 2x2
// pixels, not 36. Its transforms only add and halve, so it rounds about as a direct sum does. Larger tiles, or
// transforms stored in bf16, would lose digits.
#include "cairn/tensor/cpu/convolution.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/cpu/tile.h"

namespace cairn::cpu {
namespace {

using V = Vec<float>;
template <size_t N>
using Values = std::array<V, N>;

constexpr int64_t kPoints = 16;  // Of a transformed tile.
constexpr int64_t kBatch = 48;   // Tiles that are transformed together.

// Along one axis. The weight's gradient takes the transposes of the last two.
constexpr auto kFromInput = [](const Values<4>& d) {
  return Values<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};
constexpr auto kFromWeight = [](const Values<3>& g) {
  return Values<4>{g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]};
};
constexpr auto kToOutput = [](const Values<4>& m) { return Values<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; };
constexpr auto kToWeight = [](const Values<4>& s) {
  return Values<3>{s[0] + (s[1] + s[2]) * 0.5, (s[1] - s[2]) * 0.5, (s[1] + s[2]) * 0.5 + s[3]};
};
constexpr auto kFromOutput = [](const Values<2>& y) {
  return Values<4>{y[0], y[0] + y[1], y[0] - y[1], -y[1]};
};

/// Applies a transform to both axes of a square of `load(position)`, and calls `store(position, value)`.
template <size_t In, size_t Out>
[[gnu::always_inline]] inline void transform(const auto& along, const auto& load, const auto& store) {
  std::array<Values<Out>, In> rows;
#pragma GCC unroll 4
  for (size_t i = 0; i < In; ++i) {
    Values<In> row;
#pragma GCC unroll 4
    for (size_t j = 0; j < In; ++j) row[j] = load(i * In + j);
    rows[i] = along(row);
  }
#pragma GCC unroll 4
  for (size_t j = 0; j < Out; ++j) {
    Values<In> column;
#pragma GCC unroll 4
    for (size_t i = 0; i < In; ++i) column[i] = rows[i][j];
    const Values<Out> result = along(column);
#pragma GCC unroll 4
    for (size_t i = 0; i < Out; ++i) store(i * Out + j, result[i]);
  }
}

/// The distance between the matrices of two points, which keeps them in different sets of the cache.
constexpr int64_t plane(int64_t rows, int64_t pitch) { return rows * pitch + kLanes<float>; }

/// Cuts a batch of results into tiles, and finds each one's pixels in images.
class Tiles {
 public:
  explicit Tiles(const Array& results)
      : down_(ceil_div(results.size(1), 2)), across_(ceil_div(results.size(2), 2)), images_(results.size(0)) {}

  int64_t count() const { return images_ * down_ * across_; }

  /// The square of pixels that starts `padding` before a tile. Those outside the image are `outside`.
  template <int Side>
  std::array<float*, size_t{Side} * Side> pixels(const Array& images, int64_t tile,
                                                 std::array<int64_t, 2> padding, float* outside) const {
    const int64_t height = images.size(1), width = images.size(2), channels = images.size(3);
    const int64_t top = tile / across_ % down_ * 2 - padding[0], left = tile % across_ * 2 - padding[1];
    float* const image = images.data<float>() + tile / across_ / down_ * height * width * channels;
    std::array<float*, size_t{Side} * Side> result{};
    for (int i = 0; i < Side * Side; ++i) {
      const int64_t row = top + i / Side, column = left + i % Side;
      const bool inside = row >= 0 && row < height && column >= 0 && column < width;
      result[i] = inside ? image + (row * width + column) * channels : outside;
    }
    return result;
  }

 private:
  int64_t down_, across_, images_;
};

/// Transforms a run of one tile's channels into a row of each point's matrix.
template <size_t Side>
void transform_tile(const auto& along, const std::array<float*, Side * Side>& pixels, int64_t first,
                    int64_t count, float* row, int64_t step) {
  for_vectors<float>(count, [&](int64_t c) {
    transform<Side, 4>(
        along, [&](size_t i) { return V::load(pixels[i] + first + c); },
        [&](size_t point, V value) { value.store(row + point * step + c); });
  });
}

Scratch<float> zeros(int64_t count) {
  Scratch<float> row(1, count);
  std::fill_n(row[0], count, 0.0F);
  return row;
}

/// y from x. The gradient of x is such a convolution of y, by the weight transposed and turned half round.
void convolve(const Convolution& params) {
  const bool backwards = params.result == ConvRole::x;
  const Array &in = backwards ? params.y : params.x, &out = params.out();
  const int64_t depth = in.size(3), width = out.size(3), panels = ceil_div(width, kTile);
  std::array<int64_t, 2> padding = params.geometry.padding;
  if (backwards) padding = {2 - padding[0], 2 - padding[1]};

  const Array taps = params.weight.permuted(backwards ? Dims{0, 2, 3, 1} : Dims{1, 2, 3, 0})
                         .copy(DType::f32, MemoryCategory::workspace);
  const int64_t weight_step = plane(depth, kTile);
  const Scratch<float> weights(panels, kPoints * weight_step);
  parallel_for(choose_worker_count(depth, kPoints * width), depth,
               [&](int64_t begin, int64_t end, int /*worker*/) {
                 for (int64_t k = begin; k < end; ++k) {
                   const float* const from = taps.data<float>() + k * 9 * width;
                   for_vectors<float>(width, [&](int64_t n) {
                     float* const to = weights[n / kTile] + k * kTile + n % kTile;
                     transform<3, 4>(
                         kFromWeight,
                         [&](size_t tap) { return V::load(from + (backwards ? 8 - tap : tap) * width + n); },
                         [&](size_t point, V value) { value.store(to + point * weight_step); });
                   });
                 }
               });

  const Tiles tiles(out);
  const Scratch<float> zero_row = zeros(std::max(depth, width));
  const Array bias = params.bias.defined() ? params.bias.to(DType::f32) : Array();
  const float* const start = bias.defined() ? bias.data<float>() : zero_row[0];
  const int64_t pitch = depth | kLanes<float>, in_step = plane(kBatch, pitch), out_step = plane(kBatch, kTile);
  const int workers = choose_worker_count(ceil_div(tiles.count(), kBatch), kBatch * depth * width);
  const Scratch<float> scratch(workers, kPoints * (in_step + out_step) + width);
  parallel_for(workers, tiles.count(), [&](int64_t begin, int64_t end, int worker) {
    float *const inputs = scratch[worker], *const sums = inputs + kPoints * in_step;
    float* const discarded = sums + kPoints * out_step;  // Takes what hangs over the edge.
    std::fill_n(discarded, width, 0.0F);
    std::array<std::array<float*, 4>, kBatch> targets{};
    for (int64_t first = begin; first < end; first += kBatch) {
      const int64_t count = std::min(kBatch, end - first);
      for (int64_t t = 0; t < count; ++t) {
        transform_tile<4>(kFromInput, tiles.pixels<4>(in, first + t, padding, zero_row[0]), 0, depth,
                          inputs + t * pitch, in_step);
        targets[t] = tiles.pixels<2>(out, first + t, {0, 0}, discarded);
      }
      for (int64_t column = 0; column < width; column += kTile) {
        const int64_t columns = std::min(kTile, width - column);
        for (int64_t point = 0; point < kPoints; ++point) {
          multiply<float>({count, columns, depth, inputs + point * in_step, pitch, 1,
                           weights[column / kTile] + point * weight_step, kTile, sums + point * out_step,
                           kTile});
        }
        for (int64_t t = 0; t < count; ++t) {
          for_vectors<float>(columns, [&, accumulate = params.accumulate](int64_t n) {
            transform<4, 2>(
                kToOutput, [&](size_t point) { return V::load(sums + point * out_step + t * kTile + n); },
                [&](size_t i, V value) {
                  float* const to = targets[t][i] + column + n;
                  (value + V::load(accumulate ? to : start + column + n)).store(to);
                });
          });
        }
      }
    }
  });
}

void differentiate_weight(const Convolution& params) {
  constexpr int64_t kPitch = kTile + kLanes<float>, kStep = plane(kBatch, kPitch),
                    kSumStep = plane(kTile, kTile);
  const Tiles tiles(params.y);
  const Scratch<float> zero_row = zeros(std::max(params.x.size(3), params.y.size(3)));
  const auto sum = [&](const WeightBlock& block) {
    float *const xs = block.scratch, *const ys = xs + kPoints * kStep, *const sums = ys + kPoints * kStep;
    for (int64_t first = block.begin; first < block.end; first += kBatch) {
      const int64_t count = std::min(kBatch, block.end - first);
      for (int64_t t = 0; t < count; ++t) {
        transform_tile<4>(kFromInput,
                          tiles.pixels<4>(params.x, first + t, params.geometry.padding, zero_row[0]),
                          block.first_channel, block.channels, xs + t * kPitch, kStep);
        transform_tile<2>(kFromOutput, tiles.pixels<2>(params.y, first + t, {0, 0}, zero_row[0]),
                          block.first_output, block.outputs, ys + t * kPitch, kStep);
      }
      for (int64_t point = 0; point < kPoints; ++point) {
        multiply<float>({block.outputs, block.channels, count, ys + point * kStep, 1, kPitch,
                         xs + point * kStep, kPitch, sums + point * kSumStep, kTile, 1, first > block.begin});
      }
    }
    for (int64_t o = 0; o < block.outputs; ++o) {
      for_vectors<float>(block.channels, [&](int64_t c) {
        transform<4, 3>(
            kToWeight, [&](size_t point) { return V::load(sums + point * kSumStep + o * kTile + c); },
            [&](size_t tap, V value) { value.store(xs + tap * kTile + c); });
      });
      block.write(o, 0, block.channels, xs, kTile);
    }
  };
  for_weight_blocks(params, kTile, kTile, tiles.count(), kPoints * (2 * kStep + kSumStep), sum);
}

}  // namespace

bool prefers_winograd(const Convolution& params) {
  const ConvGeometry& g = params.geometry;
  const Shape& w = params.weight.shape();
  const auto wide = [](int64_t channels) { return channels >= kTile && channels % 16 == 0; };
  // Transforming the weight must cost little beside the tiles, of which few may hang over the edge.
  const int64_t tiles = Tiles(params.y).count(), pixels = params.y.numel() / w[0];
  return params.operand_dtype() == DType::f32 && w[2] == 3 && w[3] == 3 && wide(w[0]) && wide(w[1]) &&
         g == ConvGeometry{{1, 1}, g.padding, {1, 1}, 1} && std::max(g.padding[0], g.padding[1]) <= 2 &&
         tiles >= 2 * std::max(w[0], w[1]) && 3 * tiles <= pixels;
}

void winograd(const Convolution& params) {
  params.result == ConvRole::weight ? differentiate_weight(params) : convolve(params);
}

}  // namespace cairn::cpu
