// What a GAN writes into --out: grids of images, and a plot of its two losses. All ranks make the same calls,
// and rank 0 writes.
#pragma once

#include "apps/gan/image_batches.h"

namespace cairn::apps {

class SampleWriter final : public nn::Stateful {
 public:
  static constexpr int64_t kColumns = 8, kCount = kColumns * kColumns;

  /// Adds the directory to the run's outputs, and the losses to its state.
  SampleWriter(Run& run, std::filesystem::path directory);

  /// Call once in each step.
  void record(double discriminator_loss, double generator_loss);

  /// Writes real.png.
  void write_real_images(const ImageBatches& images) const;
  /// Writes samples-STEP.png, from [kCount, colors, side, side], and loss.svg.
  void write_samples(const Tensor& samples) const;
  /// The same for a run that has ended. It also writes samples.png, and prints its path.
  void finish(const Tensor& samples) const;

  Json state() const override;
  void load_state(const Json& state) override;

 private:
  void write(const std::string& name, const std::function<std::string()>& contents) const;
  std::string plot() const;

  Run& run_;
  std::filesystem::path directory_;
  // Each point sums both losses over `stride_` steps, or fewer if it is the last. The stride doubles as needed,
  // so that a plot and a save stay small.
  std::vector<std::array<double, 2>> points_;
  int64_t steps_ = 0, stride_ = 1;
};

}  // namespace cairn::apps
