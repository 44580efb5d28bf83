// Cropping and resizing images.
//
// A save records a checksum of the resized pixels, and resuming requires the same checksum, so the output must
// not change by one bit. That rules out stb_image_resize, whose rounding differs.
#pragma once

#include <cstdint>
#include <vector>

namespace cairn::apps {

/// [height, width, channels]: grey, grey and alpha, RGB or RGBA.
struct Pixels {
  const uint8_t* data;
  int64_t height, width, channels;
};

/// Turns images of one size into RGB squares.
class Resizer {
 public:
  /// The pixels that make up one pixel of the result, along one axis.
  struct Taps {
    int64_t first = 0;
    std::vector<float> weights{};
  };

  Resizer(int64_t height, int64_t width, int64_t side);

  /// Writes [side, side, 3]. `orientation` is EXIF's: 1 is upright, 2 to 4 mirror the axes, and 5 to 8 also
  /// swap them.
  void apply(const Pixels& source, uint8_t* output, int orientation = 1) const;

 private:
  int64_t side_, crop_;
  std::vector<Taps> rows_, columns_;
};

}  // namespace cairn::apps
