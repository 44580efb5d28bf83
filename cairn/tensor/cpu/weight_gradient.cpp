// A convolution's weight gradient, through tile.h: the sum over pixels of y's channels times x's.
//
// With channels last, both factors already lie as that kernel reads them, so packing only gathers rows, or zips
// two rows of bf16. oneDNN transposes one factor first. A task keeps a block of the result in the second-level
// cache while the pixels stream past.
#include <numeric>

#include "cairn/tensor/cpu/convolution.h"
#include "cairn/tensor/cpu/lanes.h"
#include "cairn/tensor/cpu/onednn.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/cpu/tile.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn::cpu {
namespace {

constexpr int64_t kDepth = 64;        // Rows of a packed panel, which stays in the first-level cache.
constexpr int64_t kMaxOutputs = 256;  // In a block.
constexpr int64_t kBlockRows = 1152;  // Of `kTile` sums each.
constexpr int64_t kSlice = 6;         // Outputs between two bursts of prefetching.
constexpr int64_t kLine = 64;

/// Brings rows into the cache a few lines at a time, so that they arrive during the arithmetic.
class Prefetcher {
 public:
  Prefetcher(const void* first, int64_t rows, int64_t bytes, int64_t pitch, int64_t steps)
      : row_(static_cast<const char*>(first)),
        rows_(rows),
        bytes_(bytes),
        pitch_(pitch),
        per_step_(ceil_div(rows, steps)) {}

  void step() {
    for (const int64_t end = std::min(done_ + per_step_, rows_); done_ < end; ++done_) {
      for (int64_t i = 0; i < bytes_; i += kLine) __builtin_prefetch(row_ + done_ * pitch_ + i, 0, 2);
    }
  }

 private:
  const char* row_;
  int64_t rows_, bytes_, pitch_, per_step_, done_ = 0;
};

/// `S` stores an operand. A word of a packed row holds one pixel in f32, or two in bf16.
template <class S>
class WeightGradient {
 public:
  explicit WeightGradient(const Convolution& params)
      : params_(params),
        x_(params.x.data<S>()),
        y_(params.y.data<S>()),
        outputs_(params.y.size(3)),
        channels_(params.x.size(3)),
        pixels_(params.y.numel() / outputs_),
        taps_(params.weight.size(2) * params.weight.size(3)),
        block_outputs_(ceil_div(outputs_, ceil_div(outputs_, std::min(kMaxOutputs, kBlockRows / taps_)))),
        block_channels_(std::min(
            round_up(channels_, kTile),
            kTile * static_cast<int64_t>(std::bit_floor<uint64_t>(kBlockRows / (taps_ * block_outputs_))))),
        pitch_(padded<float>(block_outputs_) | kLanes<float>),
        zeros_(1, kMaxOutputs) {
    std::fill_n(zeros_[0], kMaxOutputs, 0.0F);
  }

  void run() const {
    const int64_t scratch = kDepth * (kTile + pitch_) + block_outputs_ * taps_ * block_channels_;
    for_weight_blocks(params_, block_outputs_, block_channels_, pixels_, scratch,
                      [&](const WeightBlock& block) { sum(block); });
  }

 private:
  static constexpr bool kPairs = std::is_same_v<S, BFloat16>;
  static constexpr int64_t kPack = kPairs ? 2 : 1;
  static constexpr int64_t kStep = kDepth * kPack;

  /// Where a pixel's window starts in x, which may be in the padding.
  struct Window {
    int64_t row, column, offset;
  };

  Window find_window(int64_t pixel) const {
    const ConvGeometry& g = params_.geometry;
    const int64_t width = params_.y.size(2), height = params_.y.size(1);
    const int64_t row = pixel / width % height * g.stride[0] - g.padding[0];
    const int64_t column = pixel % width * g.stride[1] - g.padding[1];
    return {row, column,
            ((pixel / width / height * params_.x.size(1) + row) * params_.x.size(2) + column) * channels_};
  }

  /// Packs `width` channels of `count` pixels. `source(i)` is null for a pixel of zeros.
  void pack(int64_t count, int64_t width, const auto& source, float* to, int64_t pitch) const {
    const auto row = [&](int64_t i) {
      const S* from = i < count ? source(i) : nullptr;
      return from != nullptr ? from : reinterpret_cast<const S*>(zeros_[0]);
    };
    const auto words = [](const S* low, [[maybe_unused]] const S* high) -> Vec<float> {
      if constexpr (kPairs) {
        return std::bit_cast<Vec<float>::Native>(load_bits(low) | load_bits(high) << 16);
      } else {
        return Vec<float>::load(low);
      }
    };
    for (int64_t i = 0; i < count; i += kPack, to += pitch) {
      const S *low = row(i), *high = kPairs ? row(i + 1) : low;
      int64_t j = 0;
      for (; j + kLanes<float> <= width; j += kLanes<float>) words(low + j, high + j).store(to + j);
      if (j == width) continue;
      std::array<std::array<S, kLanes<float>>, 2> tail{};
      std::copy(low + j, low + width, tail[0].begin());
      std::copy(high + j, high + width, tail[1].begin());
      words(tail[0].data(), tail[1].data()).store(to + j);
    }
  }

  /// The sums lie as [runs of `kTile` channels, taps, outputs, kTile].
  void sum(const WeightBlock& block) const {
    const int64_t begin = block.begin, end = block.end, stride = params_.geometry.stride[1];
    float *const panel = block.scratch, *const factors = panel + kDepth * kTile,
                 *const tiles = factors + kDepth * pitch_;
    const int64_t panels = ceil_div(block.channels, kTile) * taps_, height = params_.x.size(1),
                  width = params_.x.size(2);

    std::array<Window, kStep> windows{};
    for (int64_t first = begin; first < end; first += kStep) {
      const int64_t count = std::min(kStep, end - first);
      for (int64_t i = 0, left = 0; i < count; ++i, --left) {
        if (left == 0) {
          windows[i] = find_window(first + i);
          left = params_.y.size(2) - (first + i) % params_.y.size(2);
        } else {
          windows[i] = {windows[i - 1].row, windows[i - 1].column + stride,
                        windows[i - 1].offset + stride * channels_};
        }
      }
      const S* const y = y_ + first * outputs_ + block.first_output;
      pack(
          count, block.outputs, [&](int64_t i) { return y + i * outputs_; }, factors, pitch_);
      std::array<Prefetcher, 2> ahead = prefetchers(block, first + count, std::min(kStep, end - first - count),
                                                    panels * ceil_div(block.outputs, kSlice));

      for (int64_t p = 0; p < panels; ++p) {
        const int64_t channel = p / taps_ * kTile, columns = std::min(kTile, block.channels - channel);
        const int64_t down = p % taps_ / params_.weight.size(3) * params_.geometry.dilation[0];
        const int64_t right = p % taps_ % params_.weight.size(3) * params_.geometry.dilation[1];
        const int64_t shift = (down * width + right) * channels_ + block.first_channel + channel;
        const auto source = [&](int64_t i) {
          const int64_t row = windows[i].row + down, column = windows[i].column + right;
          return row >= 0 && row < height && column >= 0 && column < width ? x_ + (windows[i].offset + shift)
                                                                           : nullptr;
        };
        pack(count, columns, source, panel, kTile);
        for (int64_t o = 0; o < block.outputs; o += kSlice) {
          for (Prefetcher& prefetcher : ahead) prefetcher.step();
          multiply<float, kPairs>({std::min(kSlice, block.outputs - o), columns, ceil_div(count, kPack),
                                   factors + o, 1, pitch_, panel, kTile,
                                   tiles + (p * block.outputs + o) * kTile, kTile, 1, first > begin});
        }
      }
    }
    for (int64_t o = 0; o < block.outputs; ++o) {
      for (int64_t c = 0; c < block.channels; c += kTile) {
        block.write(o, c, std::min(kTile, block.channels - c), tiles + c * taps_ * block.outputs + o * kTile,
                    block.outputs * kTile);
      }
    }
  }

  /// For the parts of y and x that `count` pixels from `first` on are the first to read.
  std::array<Prefetcher, 2> prefetchers(const WeightBlock& block, int64_t first, int64_t count,
                                        int64_t steps) const {
    constexpr int64_t kSize = sizeof(S);
    const int64_t reach = (params_.weight.size(2) - 1) * params_.geometry.dilation[0] * params_.x.size(2);
    const auto last_row = [&](int64_t pixel) {
      return std::clamp<int64_t>(find_window(pixel).offset / channels_ + reach, 0,
                                 params_.x.numel() / channels_);
    };
    const int64_t from = count > 0 ? last_row(first) : 0, to = count > 0 ? last_row(first + count) : 0;
    return {Prefetcher(count > 0 ? y_ + first * outputs_ + block.first_output : y_, count,
                       block.outputs * kSize, outputs_ * kSize, steps),
            Prefetcher(to > from ? x_ + from * channels_ + block.first_channel : x_, to - from,
                       block.channels * kSize, channels_ * kSize, steps)};
  }

  const Convolution& params_;
  const S *x_, *y_;
  int64_t outputs_, channels_, pixels_, taps_, block_outputs_, block_channels_;
  int64_t pitch_;  // Of y's packed rows: an odd number of cache lines, so that they fall in all of the cache's
                   // sets.
  Scratch<float> zeros_;
};

}  // namespace

void WeightBlock::write(int64_t o, int64_t first, int64_t count, const float* values,
                        int64_t tap_stride) const {
  const int64_t taps = result.size(2) * result.size(3);
  float* to = result.data<float>() + ((first_output + o) * result.size(1) + first_channel + first) * taps;
  for (int64_t tap = 0; tap < taps; ++tap, values += tap_stride, ++to) {
    for (int64_t c = 0; c < count; ++c) to[c * taps] = accumulate ? to[c * taps] + values[c] : values[c];
  }
}

void for_weight_blocks(const Convolution& params, int64_t outputs, int64_t channels, int64_t terms,
                       int64_t scratch, const std::function<void(const WeightBlock&)>& sum) {
  const Shape& shape = params.weight.shape();
  const int64_t across = ceil_div(shape[1], channels), blocks = across * ceil_div(shape[0], outputs);
  const int workers = choose_worker_count(blocks * ceil_div(terms, kDepth), kDepth * kTile * kTile);
  const int64_t parts =
      blocks >= int64_t{4} * workers ? 1 : std::min(workers / std::gcd<int64_t>(blocks, workers), terms);
  const auto workspace = [&](int64_t copies) {
    return Array::workspace(shape.with(0, copies * shape[0]), DType::f32);
  };
  const Array sums = parts == 1 ? params.weight : workspace(parts);
  const Scratch<float> memory(workers, scratch);
  parallel_for(workers, parts * blocks, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t part = i / blocks, output = i % blocks / across * outputs, channel = i % across * channels;
      sum({output, std::min(outputs, shape[0] - output), channel, std::min(channels, shape[1] - channel),
           terms * part / parts, terms * (part + 1) / parts, memory[worker],
           sums.sliced(0, part * shape[0], shape[0]), parts == 1 && params.accumulate});
    }
  });
  if (parts == 1) return;
  const Array total = params.accumulate ? workspace(1) : params.weight;
  backend(Device{}).reduce(Reduction::sum, sums.reshaped({parts, total.numel()}),
                           total.reshaped({1, total.numel()}));
  params.store_result(total);
}

bool prefers_weight_gradient_kernel(const Convolution& params) {
#ifdef __AMX_BF16__
  constexpr bool kTakesBf16 = kHasBf16Pairs && !onednn::kAvailable;  // oneDNN uses the matrix units.
#else
  constexpr bool kTakesBf16 = kHasBf16Pairs;
#endif
  constexpr int64_t kMinSide = 32, kMaxTaps = 25;
  const DType dtype = params.operand_dtype();
  return params.result == ConvRole::weight && params.geometry.groups == 1 &&
         params.weight.dtype() == DType::f32 && (dtype == DType::f32 || (dtype == DType::bf16 && kTakesBf16)) &&
         std::min(params.weight.size(0), params.weight.size(1)) >= kMinSide &&
         params.weight.size(2) * params.weight.size(3) <= kMaxTaps;
}

void weight_gradient(const Convolution& params) {
  if constexpr (kHasBf16Pairs) {
    if (params.operand_dtype() == DType::bf16) return WeightGradient<BFloat16>(params).run();
  }
  WeightGradient<float>(params).run();
}

}  // namespace cairn::cpu
