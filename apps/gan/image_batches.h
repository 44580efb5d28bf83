// The real images that a GAN learns from.
#pragma once

#include "apps/common/run.h"
#include "apps/gan/image.h"

namespace cairn::apps {

class ImageBatches {
 public:
  /// Reads `path` or, if that is empty, the resumed run's images, or else generates shapes. It records their
  /// checksum in the run's notes. It must outlive `run.start`.
  ImageBatches(Run& run, std::string path, int64_t side, ImageReadOptions options);
  ImageBatches(const ImageBatches&) = delete;
  ImageBatches& operator=(const ImageBatches&) = delete;

  int64_t count() const;
  int64_t colors() const { return set_.colors; }
  const std::string& description() const { return description_; }
  /// [indices, colors, side, side] on the CPU, from -1 for black to 1 for white.
  Tensor at(const Tensor& indices) const;

 private:
  ImageSet set_;  // Empty for shapes, which are generated on demand.
  std::string description_;
};

}  // namespace cairn::apps
