// Pooling and upsampling. A task is one row of the result, to which each row of its window adds in turn.
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/lanes.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/detail/spatial.h"

namespace cairn::cpu {
namespace {

using Mode = Resampling::Mode;

/// Calls `visit(index, value)` for the taps in one row of a table.
class Taps {
 public:
  explicit Taps(const Array& table) : data_(table.data<double>()), length_(2 * table.size(1)) {}
  void operator()(int64_t row, const auto& visit) const {
    for (const double *tap = data_ + row * length_, *end = tap + length_; tap < end && tap[0] >= 0; tap += 2)
      visit(static_cast<int64_t>(tap[0]), tap[1]);
  }

 private:
  const double* data_;
  int64_t length_;
};

/// The rows of images, with each pixel's channels padded to whole vectors.
template <class T>
class PixelRows {
 public:
  explicit PixelRows(const Array& images)
      : elements_(images), width_(images.size(2)), channels_(images.size(3)), pitch_(padded<T>(channels_)) {}

  const T* read(int64_t row, T* buffer) const {
    if (pitch_ == channels_) return elements_.read(row * width_ * channels_, width_ * channels_, buffer);
    for (int64_t i = 0; i < width_; ++i)
      elements_.read((row * width_ + i) * channels_, channels_, buffer + i * pitch_);
    return buffer;
  }
  void write(int64_t row, const T* values) const {
    if (pitch_ == channels_) return elements_.write(row * width_ * channels_, width_ * channels_, values);
    for (int64_t i = 0; i < width_; ++i)
      elements_.write((row * width_ + i) * channels_, channels_, values + i * pitch_);
  }

 private:
  Elements elements_;
  int64_t width_, channels_, pitch_;
};

/// A weighted sum is separable: the window's rows are added first, as contiguous runs, and then its columns.
/// Pixels are not padded. A pixel's last vector spills into the next, which then overwrites it.
template <class T>
void resample_sums(const Resampling& params) {
  using V = Vec<T>;
  const int64_t height = params.out.size(1), width = params.out.size(2), channels = params.x.size(3);
  const int64_t from_length = params.x.size(2) * channels, to_length = width * channels;
  const Elements in(params.x), out(params.out);
  const Taps rows(params.rows), columns(params.columns);
  struct Tap {
    int64_t offset;
    T weight;
  };
  std::vector<Tap> taps;
  std::vector<int64_t> counts(width);
  for (int64_t column = 0; column < width; ++column) {
    columns(column, [&](int64_t j, double weight) {
      taps.push_back({j * channels, static_cast<T>(weight)});
      ++counts[column];
    });
  }

  const auto make_row = [&](int64_t row, auto buffers) {
    T* const blend = buffers[0];
    bool started = false;
    rows(row % height, [&](int64_t i, double weight) {
      const T* pixels = in.read((row / height * params.x.size(1) + i) * from_length, from_length, buffers[1]);
      for_vectors<T>(from_length, [=, factor = V(weight)](int64_t c) {
        (V::load(pixels + c) * factor + (started ? V::load(blend + c) : 0)).store(blend + c);
      });
      started = true;
    });
    std::fill(blend + (started ? padded<T>(from_length) : 0), blend + padded<T>(from_length) + kLanes<T>, T{0});

    T* const totals =
        channels % kLanes<T> == 0 ? out.target(row * to_length, to_length, buffers[1]) : buffers[1];
    const auto add_columns = [&, blend, totals, channels, width]<class Number>(Number zero, int64_t lanes) {
      const Tap* first = taps.data();
      const int64_t* count = counts.data();
      for (T* to = totals; to != totals + width * channels; to += channels, first += *count++) {
        for (int64_t c = 0; c < channels; c += lanes) {
          Number total = zero;
          for (const Tap* tap = first; tap != first + *count; ++tap) {
            Number x;
            std::memcpy(&x, blend + tap->offset + c, sizeof x);
            total += x * tap->weight;
          }
          std::memcpy(to + c, &total, sizeof total);
        }
      }
    };
    typedef T Short __attribute__((vector_size(4 * sizeof(T))));
    channels == 1                     ? add_columns(T{0}, 1)
    : channels <= 4 && 4 <= kLanes<T> ? add_columns(Short{}, 4)
                                      : add_columns(typename V::Native{}, kLanes<T>);
    out.write(row * to_length, to_length, totals);
  };
  parallel_rows<T, 2>(params.out.size(0) * height, padded<T>(std::max(from_length, to_length)) + kLanes<T>,
                      make_row, params.rows.size(1) * from_length + std::ssize(taps) * padded<T>(channels));
}

/// The index in each row of a table, if every row takes just one pixel as it is. Otherwise empty.
std::vector<int64_t> sole_taps(const Array& table) {
  std::vector<int64_t> indices;
  for (int64_t row = 0; table.size(1) == 1 && row < table.size(0); ++row) {
    const double* const tap = table.data<double>() + 2 * row;
    if (tap[0] < 0 || tap[1] != 1) return {};
    indices.push_back(static_cast<int64_t>(tap[0]));
  }
  return indices;
}

/// Taking the nearest pixel only moves bytes.
void copy_pixels(const Resampling& params, std::span<const int64_t> rows, std::span<const int64_t> columns) {
  const int64_t height = std::ssize(rows), count = params.out.size(0) * height;
  const int64_t pixel = params.x.size(3) * size_of(params.x.dtype()), row_bytes = std::ssize(columns) * pixel;
  const std::byte* const images = params.x.bytes();
  parallel_for(
      choose_worker_count(count, row_bytes / 4), count, [&](int64_t begin, int64_t end, int /*worker*/) {
        std::byte* to = params.out.bytes() + begin * row_bytes;
        for (int64_t row = begin; row < end; ++row) {
          const std::byte* const from =
              images + (row / height * params.x.size(1) + rows[row % height]) * params.x.size(2) * pixel;
          for (const int64_t column : columns)
            copy_bytes(from + column * pixel, std::exchange(to, to + pixel), pixel);
        }
      });
}

/// The modes that follow a maximum.
template <class T, Mode M>
void resample_as(const Resampling& params) {
  using V = Vec<T>;
  const int64_t height = params.out.size(1), width = params.out.size(2), pitch = padded<T>(params.x.size(3));
  const PixelRows<T> in(params.x), out(params.out), argmax_codes(params.argmax_codes);
  const Taps rows(params.rows), columns(params.columns);

  const auto make_row = [&](int64_t row, auto buffers) {
    T *const totals = buffers[0], *const best_codes = buffers[1];
    std::fill_n(totals, width * pitch, M == Mode::max ? -kInfinity<T> : 0);
    if (M == Mode::max) std::fill_n(best_codes, width * pitch, T{0});
    const T* codes = M == Mode::gather ? argmax_codes.read(row, buffers[1]) : nullptr;
    bool first_row = true;
    rows(row % height, [&](int64_t i, double row_value) {
      const int64_t source = row / height * params.x.size(1) + i;
      const T* pixels = in.read(source, buffers[2]);
      if (M == Mode::scatter) codes = argmax_codes.read(source, buffers[1]);
      for (int64_t to = 0, column = 0; column < width; ++column, to += pitch) {
        bool first = first_row;
        columns(column, [&](int64_t j, double column_value) {
          const V value = row_value + column_value;
          if (M == Mode::max && std::exchange(first, false))  // It wins a window that is all -infinity.
            for_vectors<T>(pitch, [=](int64_t c) { value.store(best_codes + to + c); });
          for_vectors<T>(pitch, [=, from = j * pitch](int64_t c) {
            const V x = V::load(pixels + from + c), total = V::load(totals + to + c);
            if constexpr (M == Mode::max) {
              const typename V::Mask is_greater{(x > total).bits | isnan(x).bits};
              where(is_greater, x, total).store(totals + to + c);
              where(is_greater, value, V::load(best_codes + to + c)).store(best_codes + to + c);
            } else {
              const V code = V::load(codes + (M == Mode::gather ? to : from) + c);
              where(code == value, total + x, total).store(totals + to + c);
            }
          });
        });
      }
      first_row = false;
    });
    out.write(row, totals);
    if (M == Mode::max) argmax_codes.write(row, best_codes);
  };
  parallel_rows<T, 3>(params.out.size(0) * height, std::max(width, params.x.size(2)) * pitch, make_row);
}

}  // namespace

void CpuBackend::resample(const Resampling& params) {
  if (params.mode == Mode::sum) {
    const std::vector<int64_t> rows = sole_taps(params.rows), columns = sole_taps(params.columns);
    if (!rows.empty() && !columns.empty()) return copy_pixels(params, rows, columns);
  }
  with_float_type(params.x.dtype(), [&]<class T>(T) {
    constexpr std::array kKernels{resample_sums<T>, resample_as<T, Mode::max>, resample_as<T, Mode::gather>,
                                  resample_as<T, Mode::scatter>};
    kKernels.at(static_cast<size_t>(params.mode))(params);
  });
}

}  // namespace cairn::cpu
