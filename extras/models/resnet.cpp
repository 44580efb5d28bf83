#include "cairn/extras/models/resnet.h"

#include <fmt/ranges.h>

#include "cairn/nn/init.h"
#include "cairn/nn/linear.h"
#include "cairn/nn/pooling.h"

namespace cairn::nn {
namespace {

/// A level that only the names in transformers' files have.
struct Group : Module {
  using Module::add;
};

Tensor he_normal(const Shape& shape, const TensorOptions& options) {
  return init::kaiming_normal(shape, {.fan = init::Fan::out}, options);
}

const ResNetConfig& validated(const ResNetConfig& config) {
  const auto are_valid_sizes = [](const std::vector<int64_t>& sizes, int64_t min_size) {
    return !sizes.empty() && *std::min_element(sizes.begin(), sizes.end()) >= min_size;
  };
  const int64_t min_width = config.bottleneck ? 4 : 1;
  check(config.widths.size() == config.depths.size() && are_valid_sizes(config.widths, min_width) &&
            are_valid_sizes(config.depths, 1),
        "ResNet: each stage needs a width of at least {} and a block, but the widths are {} and the depths {}",
        min_width, config.widths, config.depths);
  check(are_valid_sizes({config.channels, config.classes, config.stem_width}, 1),
        "ResNet: channels, classes and stem_width must be positive, not {}, {} and {}", config.channels,
        config.classes, config.stem_width);
  return config;
}

}  // namespace

ResNetConfig ResNetConfig::of_depth(int depth, int64_t classes) {
  const std::map<int, std::vector<int64_t>> depths{
      {18, {2, 2, 2, 2}}, {34, {3, 4, 6, 3}}, {50, {3, 4, 6, 3}}, {101, {3, 4, 23, 3}}, {152, {3, 8, 36, 3}}};
  check(depths.contains(depth), "ResNet: the depth must be 18, 34, 50, 101 or 152, not {}", depth);
  ResNetConfig config{.classes = classes, .depths = depths.at(depth), .bottleneck = depth >= 50};
  if (!config.bottleneck) config.widths = {64, 128, 256, 512};
  return config;
}

ConvNorm::ConvNorm(int64_t in, int64_t out, int64_t kernel, int64_t stride)
    : convolution(add("convolution",
                      Conv2d(in, out, kernel,
                             {.stride = stride, .padding = kernel / 2, .bias = false, .init = he_normal}))),
      normalization(add("normalization", BatchNorm(out))) {}

ResNetBlock::ResNetBlock(const ResNetConfig& config, int64_t in, int64_t out, int64_t stride)
    : shortcut(in != out || stride != 1 ? &add("shortcut", ConvNorm(in, out, 1, stride)) : nullptr),
      layer(add("layer", ModuleList<ConvNorm>())) {
  if (config.bottleneck) {
    const int64_t inner = out / 4, early = config.downsample_in_bottleneck ? stride : 1;
    layer.push_back(ConvNorm(in, inner, 1, early));
    layer.push_back(ConvNorm(inner, inner, 3, stride / early));
    layer.push_back(ConvNorm(inner, out, 1));
  } else {
    layer.push_back(ConvNorm(in, out, 3, stride));
    layer.push_back(ConvNorm(out, out, 3));
  }
}

Tensor ResNetBlock::forward(const Tensor& x) {
  Tensor h = x;
  for (int64_t i = 0; i + 1 < layer.size(); ++i) h = layer[i](h);
  return layer[-1](h, AfterNorm{shortcut != nullptr ? (*shortcut)(x, AfterNorm{}) : x, true});
}

ResNet::Trunk::Trunk(const ResNetConfig& config) {
  stem_ = &add("embedder", Group()).add("embedder", ConvNorm(config.channels, config.stem_width, 7, 2));
  ModuleList<Group>& stages = add("encoder", Group()).add("stages", ModuleList<Group>());
  int64_t in = config.stem_width;
  for (size_t stage = 0; stage < config.widths.size(); ++stage) {
    ModuleList<ResNetBlock>& layers = stages.push_back(Group()).add("layers", ModuleList<ResNetBlock>());
    for (int64_t i = 0; i < config.depths[stage]; ++i) {
      const bool halves = i == 0 && (stage > 0 || config.downsample_in_first_stage);
      blocks_.push_back(&layers.push_back(ResNetBlock(config, in, config.widths[stage], halves ? 2 : 1)));
      in = config.widths[stage];
    }
  }
}

Tensor ResNet::Trunk::forward(const Tensor& images) {
  check(images.dim() == 4, "ResNet: an input of shape {} is not [N, channels, H, W]", images.shape());
  Tensor x = max_pool2d((*stem_)(images), 3, {.stride = 2, .padding = 1});
  for (ResNetBlock* block : blocks_) x = (*block)(x);
  return adaptive_avg_pool2d(x, 1).flatten(1);
}

ResNet::ResNet(const ResNetConfig& config)
    : config(validated(config)),
      trunk_(add("resnet", Trunk(config))),
      classifier(add("classifier", Sequential(Flatten(), Linear(config.widths.back(), config.classes)))) {}

}  // namespace cairn::nn
