// ResNet (He and others, 2015), with the parameter names of transformers' ResNetForImageClassification.
#pragma once

#include "cairn/nn/channel_norm.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/convolution.h"

namespace cairn::nn {

/// The defaults are ResNet-50's.
struct ResNetConfig {
  /// ResNet-18, 34, 50, 101 or 152.
  static ResNetConfig of_depth(int depth, int64_t classes = 1000);

  int64_t channels = 3;
  int64_t classes = 1000;
  int64_t stem_width = 64;
  std::vector<int64_t> widths{256, 512, 1024, 2048};  ///< Of each stage's output.
  std::vector<int64_t> depths{3, 4, 6, 3};            ///< Each stage's number of blocks.
  bool bottleneck = true;  ///< Three convolutions in a block, of a quarter of its width inside; or else two.
  bool downsample_in_first_stage = false;
  bool downsample_in_bottleneck = false;  ///< The stride is in a block's first convolution, not its second.
};

/// A convolution with no bias, and BatchNorm.
struct ConvNorm : Layer<ConvNorm> {
  ConvNorm(int64_t in, int64_t out, int64_t kernel, int64_t stride = 1);
  Tensor forward(const Tensor& x, const AfterNorm& after = {.relu = true}) {
    return normalization(convolution(x), after);
  }

  Conv2d& convolution;
  BatchNorm& normalization;
};

/// The unit to checkpoint and to shard.
struct ResNetBlock : Layer<ResNetBlock> {
  ResNetBlock(const ResNetConfig& config, int64_t in, int64_t out, int64_t stride);
  Tensor forward(const Tensor& x);

  ConvNorm* const shortcut;  ///< Null where the block keeps the shape.
  ModuleList<ConvNorm>& layer;
};

class ResNet : public Layer<ResNet> {
 public:
  explicit ResNet(const ResNetConfig& config = {});

  /// Images [N, channels, H, W] to logits [N, classes].
  Tensor forward(const Tensor& images) { return classifier(features(images)); }
  /// The last stage's output, averaged over its pixels: [N, width].
  Tensor features(const Tensor& images) { return trunk_(images); }

  const ResNetConfig config;

 private:
  class Trunk : public Layer<Trunk> {
   public:
    explicit Trunk(const ResNetConfig& config);
    Tensor forward(const Tensor& images);

   private:
    ConvNorm* stem_ = nullptr;
    std::vector<ResNetBlock*> blocks_;
  };
  Trunk& trunk_;

 public:
  Sequential& classifier;
};

}  // namespace cairn::nn
