// The two ways in which BatchNorm and GroupNorm go over an image: `Lines` if its channels are last, and
// `Planes` if each channel lies apart. Both offer the same few passes, to which channel_norm.cpp brings the
// formulas. Tasks are cut by sizes alone, so no result depends on the number of threads.
#pragma once

#include <numeric>

#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/lanes.h"
#include "cairn/tensor/cpu/parallel.h"

namespace cairn::cpu {

/// A range of elements of one sample and, in the planar layout, of one channel.
struct ChannelParams {
  int64_t index, sample, channel, begin, end;
};

/// The contiguous arrays of one pass. They have one shape and dtype, and all but the first may be undefined.
template <class T, size_t In, size_t Out>
class Streams {
 public:
  Streams(const std::array<const Array*, In>& inputs, const std::array<const Array*, Out>& outputs) {
    std::ranges::transform(inputs, inputs_.begin(), [](const Array* array) { return Elements(*array); });
    std::ranges::transform(outputs, outputs_.begin(), [](const Array* array) { return Elements(*array); });
  }

  /// Calls `body(count, in, out)` for each chunk of `length` elements in a range, with pointers for `load` and
  /// `store` that are null for an absent array. A short chunk is padded with zeros. Each array needs a buffer.
  [[gnu::always_inline]] void walk(int64_t begin, int64_t end, int64_t length, T* const* buffers,
                                   const auto& body) const {
    const auto directly = [&]<class S>(S) {
      const auto start = [&](const Elements& array) {
        return array ? reinterpret_cast<S*>(array.locate(begin).address) : nullptr;
      };
      std::array<const S*, In> in{};
      std::array<S*, Out> out{};
      std::ranges::transform(inputs_, in.begin(), start);
      std::ranges::transform(outputs_, out.begin(), start);
      for (; begin + length <= end; begin += length) {
        body(length, in, out);
        for (const S*& pointer : in) pointer = pointer != nullptr ? pointer + length : nullptr;
        for (S*& pointer : out) pointer = pointer != nullptr ? pointer + length : nullptr;
      }
    };
    if (length % kLanes<T> == 0) {
      if (inputs_[0].dtype() == dtype_of<T>()) directly(T{});
      if constexpr (std::is_same_v<T, float>) {
        if (inputs_[0].dtype() == DType::bf16) directly(BFloat16{});
      }
    }
    for (; begin < end; begin += length) {
      const int64_t count = std::min(length, end - begin);
      std::array<const T*, In> in{};
      std::array<T*, Out> out{};
      for (size_t i = 0; i < In; ++i) in[i] = inputs_[i] ? inputs_[i].read(begin, count, buffers[i]) : nullptr;
      for (size_t i = 0; i != Out; ++i) out[i] = outputs_[i] ? buffers[In + i] : nullptr;
      body(count, in, out);
      for (size_t i = 0; i != Out; ++i) {
        if (out[i] != nullptr) outputs_[i].write(begin, count, out[i]);
      }
    }
  }

 private:
  std::array<Elements, In> inputs_;
  std::array<Elements, Out> outputs_;
};

/// Adds to `sum` and `squares` those of `count` gaps from one point, moved to a point `step` further back.
///
/// Squares are taken about a nearby element, not about zero, so a large mean cancels no digits: a few are added
/// in the compute dtype, and this then moves them to the channel's first element in f64.
inline void add_shifted(double deviation_sum, double deviation_squares, double count, double step, double& sum,
                        double& squares) {
  sum += deviation_sum + count * step;
  squares += deviation_squares + step * (2 * deviation_sum + count * step);
}

/// For [S, P, C]. A few pixels together make a *line* of whole vectors, along which a table repeats what is
/// known per channel.
template <class T>
class Lines {
 public:
  /// What a table holds for the vector at `i` in a chunk.
  struct Coefficient {
    Vec<T> operator[](int64_t i) const { return load(line + i); }
    const T* line;
  };

  explicit Lines(const Array& x)
      : samples(x.size(0)),
        pixels(x.size(1)),
        channels(x.size(2)),
        length_(std::min(round_up(kMinLine, std::lcm<int64_t>(channels, kLanes<T>)), pixels * channels)),
        chunk_length_(length_ * round_up(ceil_div(pixels * channels, length_ * kMaxTasks), kLinesPerSum / 4)),
        tasks_per_sample_(ceil_div(pixels * channels, chunk_length_)) {}

  /// A table whose `[sample][channel]` is `value(sample, channel)`.
  Scratch<T> table(const auto& value) const {
    Scratch<T> lines(samples, length_);
    for (int64_t s = 0; s < samples; ++s) {
      T* const line = lines[s];
      for (int64_t c = 0; c < channels; ++c) line[c] = static_cast<T>(value(s, c));
      for (int64_t i = channels; i < length_; i += channels) std::copy_n(line, channels, line + i);
      std::fill(line + length_, line + padded<T>(length_), T{0});
    }
    return lines;
  }
  static Coefficient at(const Scratch<T>& table, const ChannelParams& params) { return {table[params.sample]}; }

  /// Calls `step_for(params)(in, out, i)` for each vector.
  template <size_t In, size_t Out>
  void transform(const Streams<T, In, Out>& streams, const auto& step_for) const {
    for_tasks<In + Out>([&](const ChannelParams& params, auto buffers) {
      streams.walk(params.begin, params.end, length_, buffers.data(),
                   [step = step_for(params)](int64_t count, auto in, auto out) {
                     for_vectors<T>(count, [=](int64_t i) { step(in, out, i); });
                   });
    });
  }

  /// Sums the pair `terms_for(params)(in, i)` by channel, into a row `[firsts | seconds]` for each sample.
  /// Zeros must give zeros.
  template <size_t In>
  Scratch<double> sums(const Streams<T, In, 0>& streams, const auto& terms_for) const {
    return totals<In + 2>([&](const ChannelParams& params, int64_t begin, int64_t end, auto buffers,
                              double* row) {
      T *const first = buffers[In], *const second = buffers[In + 1];
      add_lines(streams, begin, end, buffers.data(), first, second,
                [terms = terms_for(params)](auto in, int64_t i, int64_t /*count*/) { return terms(in, i); });
      for (int64_t pixel = 0; pixel < std::min(length_, end - begin); pixel += channels) {
        for (int64_t c = 0; c < channels; ++c) {
          row[c] += first[pixel + c];
          row[channels + c] += second[pixel + c];
        }
      }
    });
  }

  /// The same for the gaps between `x` and `origins[sample][channel]`, and their squares.
  Scratch<double> deviation_sums(const Array& x, const Scratch<T>& origins) const {
    const Streams<T, 1, 0> streams({&x}, {});
    const Elements elements(x);
    return totals<4>([&](const ChannelParams& params, int64_t begin, int64_t end, auto buffers, double* row) {
      T *const first = buffers[1], *const second = buffers[2];
      const int64_t used = std::min(length_, end - begin);
      const T* const pivot = elements.read(begin, used, buffers[3]);
      add_lines(streams, begin, end, buffers.data(), first, second, [=](auto in, int64_t i, int64_t count) {
        const Vec<T> deviation = only_first(count - i, load(in[0] + i) - load(pivot + i));
        return std::pair(deviation, deviation * deviation);
      });
      const T* const origin = origins[params.sample];
      for (int64_t pixel = 0; pixel < used; pixel += channels) {
        const auto count = static_cast<double>(ceil_div(end - begin - pixel, length_));
        for (int64_t c = 0, i = pixel; c < channels; ++c, ++i)
          add_shifted(first[i], second[i], count, double{pivot[i]} - origin[c], row[c], row[channels + c]);
      }
    });
  }

  /// The first element of each channel of each sample.
  static Array corners(const Array& x) { return x.sliced(1, 0, 1); }

  const int64_t samples, pixels, channels;

 private:
  static constexpr int64_t kMinLine = 256;
  static constexpr int64_t kLinesPerSum = 64;  // Added in the compute dtype, before their sum moves on in f64.
  static constexpr int64_t kMaxTasks = 64;     // Per sample.

  /// Calls `body(params, buffers)` for all tasks, in parallel, with `N` buffers of a line each.
  template <int N>
  void for_tasks(const auto& body) const {
    const auto one = [&](int64_t index, auto buffers) {
      const int64_t sample = index / tasks_per_sample_, size = pixels * channels;
      const int64_t begin = sample * size + index % tasks_per_sample_ * chunk_length_;
      body(ChannelParams{index, sample, 0, begin, std::min(begin + chunk_length_, (sample + 1) * size)},
           buffers);
    };
    parallel_rows<T, N>(samples * tasks_per_sample_, length_, one, std::min(chunk_length_, pixels * channels));
  }

  /// The processor's own prefetching stops at each page, and keeps up badly with several arrays.
  static void fetch_ahead(const auto& in, int64_t i) {
    constexpr int64_t kPage = 4096;
    for (const auto* line : in) {
      if (line != nullptr) __builtin_prefetch(line + i + kPage / sizeof(*line), 0, 2);
    }
  }

  /// Sums `terms(in, i, count)` over a few lines, into the lines `first` and `second`.
  void add_lines(const auto& streams, int64_t begin, int64_t end, T* const* buffers, T* first, T* second,
                 const auto& terms) const {
    for (T* line : {first, second}) std::fill_n(line, padded<T>(std::min(length_, end - begin)), T{0});
    streams.walk(begin, end, length_, buffers, [=](int64_t count, auto in, auto /*out*/) {
      for_vectors<T>(count, [=](int64_t i) {
        fetch_ahead(in, i);
        const auto [a, b] = terms(in, i, count);
        store(load(first + i) + a, first + i);
        store(load(second + i) + b, second + i);
      });
    });
  }

  /// `add(params, begin, end, buffers, row)` adds a few lines to the task's row of sums.
  template <int N>
  Scratch<double> totals(const auto& add) const {
    const Scratch<double> rows(samples * tasks_per_sample_, 2 * channels);
    for_tasks<N>([&](const ChannelParams& params, auto buffers) {
      std::fill_n(rows[params.index], 2 * channels, 0.0);
      for (int64_t begin = params.begin; begin < params.end; begin += kLinesPerSum * length_)
        add(params, begin, std::min(begin + kLinesPerSum * length_, params.end), buffers, rows[params.index]);
    });
    Scratch<double> result(samples, 2 * channels);
    for (int64_t s = 0; s < samples; ++s) {
      std::fill_n(result[s], 2 * channels, 0.0);
      for (int64_t i = s * tasks_per_sample_; i < (s + 1) * tasks_per_sample_; ++i)
        std::transform(result[s], result[s] + 2 * channels, rows[i], result[s], std::plus());
    }
    return result;
  }

  int64_t length_, chunk_length_, tasks_per_sample_;
};

/// For [S, B, C, P], with the members that `Lines` describes. A task has one number from each table.
template <class T>
class Planes {
 public:
  struct Coefficient {
    Vec<T> operator[](int64_t /*i*/) const { return value; }
    Vec<T> value;
  };

  explicit Planes(const Array& x)
      : samples(x.size(0)),
        pixels(x.size(1) * x.size(3)),
        channels(x.size(2)),
        images_(x.size(1)),
        area_(x.size(3)),
        tasks_per_plane_(ceil_div(area_, kChunkLength)) {}

  Scratch<T> table(const auto& value) const {
    Scratch<T> rows(samples, channels);
    for (int64_t s = 0; s < samples; ++s) {
      for (int64_t c = 0; c < channels; ++c) rows[s][c] = static_cast<T>(value(s, c));
    }
    return rows;
  }
  static Coefficient at(const Scratch<T>& table, const ChannelParams& params) {
    return {table[params.sample][params.channel]};
  }

  template <size_t In, size_t Out>
  void transform(const Streams<T, In, Out>& streams, const auto& step_for) const {
    for_tasks<In + Out>([&](const ChannelParams& params, auto buffers) {
      streams.walk(params.begin, params.end, has_full_vectors(params), buffers.data(),
                   [step = step_for(params)](int64_t count, auto in, auto out) {
                     for_vectors<T>(count, [=](int64_t i) { step(in, out, i); });
                   });
    });
  }

  template <size_t In>
  Scratch<double> sums(const Streams<T, In, 0>& streams, const auto& terms_for) const {
    return totals<In>([&](const ChannelParams& params, auto buffers, double* pair) {
      std::tie(pair[0], pair[1]) = sum_terms(
          streams, params, buffers.data(),
          [terms = terms_for(params)](auto in, int64_t i, int64_t /*count*/) { return terms(in, i); });
    });
  }

  Scratch<double> deviation_sums(const Array& x, const Scratch<T>& origins) const {
    const Streams<T, 1, 0> streams({&x}, {});
    const Elements elements(x);
    return totals<1>([&](const ChannelParams& params, auto buffers, double* pair) {
      // The mean of a few elements is a better guess than one, and is exact if they are equal.
      const int64_t count = params.end - params.begin, sample_count = std::min<int64_t>(count, kLanes<T>);
      const T* const start = elements.read(params.begin, sample_count, buffers[0]);
      const T pivot = start[0] + lane_sum(only_first(sample_count, load(start) - start[0])) / kLanes<T>;
      const auto [deviation_sum, squares] =
          sum_terms(streams, params, buffers.data(), [=](auto in, int64_t i, int64_t end) {
            const Vec<T> deviation = only_first(end - i, load(in[0] + i) - pivot);
            return std::pair(deviation, deviation * deviation);
          });
      pair[0] = pair[1] = 0;
      add_shifted(deviation_sum, squares, static_cast<double>(count),
                  double{pivot} - origins[params.sample][params.channel], pair[0], pair[1]);
    });
  }

  static Array corners(const Array& x) { return x.sliced(1, 0, 1).sliced(3, 0, 1); }

  const int64_t samples, pixels, channels;

 private:
  static constexpr int64_t kChunkLength = 4096;

  int64_t task_count() const { return samples * images_ * channels * tasks_per_plane_; }
  static int64_t has_full_vectors(const ChannelParams& params) {
    return std::max<int64_t>((params.end - params.begin) / kLanes<T>, 1) * kLanes<T>;
  }

  template <int N>
  void for_tasks(const auto& body) const {
    parallel_rows<T, N>(task_count(), std::min(kChunkLength, area_), [&](int64_t index, auto buffers) {
      const int64_t plane = index / tasks_per_plane_,
                    begin = plane * area_ + index % tasks_per_plane_ * kChunkLength;
      const int64_t end = std::min(begin + kChunkLength, (plane + 1) * area_);
      body(ChannelParams{index, plane / channels / images_, plane % channels, begin, end}, buffers);
    });
  }

  static std::pair<T, T> sum_terms(const auto& streams, const ChannelParams& params, T* const* buffers,
                                   const auto& terms) {
    std::pair<T, T> total{0, 0};
    streams.walk(params.begin, params.end, has_full_vectors(params), buffers,
                 [&](int64_t count, auto in, auto /*out*/) {
                   // Two sums of each kind take turns, since an addition waits for the one before.
                   Vec<T> first = 0, other_first = 0, second = 0, other_second = 0;
                   for (int64_t i = 0; i < count; i += kLanes<T>) {
                     const auto [a, b] = terms(in, i, count);
                     first = std::exchange(other_first, first + a);
                     second = std::exchange(other_second, second + b);
                   }
                   total.first += lane_sum(first + other_first);
                   total.second += lane_sum(second + other_second);
                 });
    return total;
  }

  /// `sum(params, buffers, pair)` stores the task's two sums.
  template <int N>
  Scratch<double> totals(const auto& sum) const {
    const Scratch<double> pairs(1, 2 * task_count());
    for_tasks<N>(
        [&](const ChannelParams& params, auto buffers) { sum(params, buffers, pairs[0] + 2 * params.index); });
    Scratch<double> result(samples, 2 * channels);
    const double* pair = pairs[0];
    for (int64_t image = 0; image < samples * images_; ++image) {
      double* const row = result[image / images_];
      if (image % images_ == 0) std::fill_n(row, 2 * channels, 0.0);
      for (int64_t c = 0; c < channels; ++c) {
        for (int64_t i = 0; i < tasks_per_plane_; ++i, pair += 2) {
          row[c] += pair[0];
          row[channels + c] += pair[1];
        }
      }
    }
    return result;
  }

  int64_t images_, area_, tasks_per_plane_;
};

}  // namespace cairn::cpu
