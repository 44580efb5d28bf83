#include "apps/gan/resizer.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace cairn::apps {
namespace {

using Taps = Resizer::Taps;

std::array<float, 3> composite_on_white(const Pixels& source, int64_t y, int64_t x) {
  const int64_t channels = source.channels;
  const uint8_t* pixel = source.data + (y * source.width + x) * channels;
  const float alpha = channels % 2 == 0 ? static_cast<float>(pixel[channels - 1]) / 255 : 1;
  std::array<float, 3> color{};
  for (int c = 0; c < 3; ++c) color[c] = 255 + alpha * static_cast<float>(pixel[channels < 3 ? 0 : c] - 255);
  return color;
}

/// For the central `crop` of `length` pixels. The filter is a triangle, which widens when it shrinks an image,
/// so that fine patterns become even grey.
std::vector<Taps> compute_taps(int64_t length, int64_t crop, int64_t side) {
  const double scale = static_cast<double>(crop) / static_cast<double>(side), radius = std::max(scale, 1.0);
  std::vector<Taps> all(side);
  for (int64_t i = 0; i < side; ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * scale - 0.5;
    const auto first = std::max<int64_t>(0, std::llround(std::floor(centre - radius)) + 1);
    double total = 0;
    for (int64_t index = first; index < crop && static_cast<double>(index) < centre + radius; ++index) {
      total += all[i].weights.emplace_back(1 - std::abs(static_cast<double>(index) - centre) / radius);
    }
    for (float& weight : all[i].weights) weight /= static_cast<float>(total);
    all[i].first = first + (length - crop) / 2;
  }
  return all;
}

std::array<float, 3> apply_taps(const Taps& taps, const auto& get_color) {
  std::array<float, 3> total{};
  for (int64_t i = 0; i < std::ssize(taps.weights); ++i) {
    const std::array<float, 3> color = get_color(taps.first + i);
    for (int c = 0; c < 3; ++c) total[c] += taps.weights[i] * color[c];
  }
  return total;
}

}  // namespace

Resizer::Resizer(int64_t height, int64_t width, int64_t side)
    : side_(side),
      crop_(std::min(height, width)),
      rows_(compute_taps(height, crop_, side)),
      columns_(compute_taps(width, crop_, side)) {}

void Resizer::apply(const Pixels& source, uint8_t* output, int orientation) const {
  const int64_t top = rows_[0].first;
  std::vector<std::array<float, 3>> resized_rows(crop_ * side_);
  for (int64_t y = 0; y < crop_; ++y) {
    for (int64_t x = 0; x < side_; ++x)
      resized_rows[y * side_ + x] =
          apply_taps(columns_[x], [&](int64_t index) { return composite_on_white(source, top + y, index); });
  }
  const bool mirror_x = orientation % 4 >= 2, mirror_y = (orientation - 1) % 4 >= 2;
  for (int64_t y = 0; y < side_; ++y) {
    for (int64_t x = 0; x < side_; ++x) {
      int64_t row = mirror_y ? side_ - 1 - y : y, column = mirror_x ? side_ - 1 - x : x;
      if (orientation > 4) std::swap(row, column);
      for (const float value : apply_taps(
               rows_[row], [&](int64_t index) { return resized_rows[(index - top) * side_ + column]; })) {
        *output++ = static_cast<uint8_t>(std::lrint(value));
      }
    }
  }
}

}  // namespace cairn::apps
