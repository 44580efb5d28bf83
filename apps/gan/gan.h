// The two networks of a GAN, and their losses. Checkpointing and sharding are not part of them: they are
// switched on from outside, and change no result.
#pragma once

#include <cmath>

#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/nn/activations.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/pooling.h"
#include "cairn/nn/spectral_norm.h"

namespace cairn::apps::gan {

struct Config {
  int64_t size = 32;   ///< The side of an image.
  int64_t colors = 3;  ///< 1 for grey.
  int64_t width = 16;  ///< Channels at full size.
  int64_t latent = 16;
  bool spectral_norm = false;  ///< In the discriminator.

  /// How often the side can be halved and stay at least 4.
  int levels() const {
    int count = 0;
    for (int64_t side = size; side % 2 == 0 && side >= 8; side /= 2) ++count;
    return count;
  }
  /// Twice as many after each halving, up to a point.
  int64_t channels(int level) const { return width << std::min(level, 2); }
  /// One image's features at the last level.
  Shape smallest() const { return {channels(levels()), size >> levels(), size >> levels()}; }
};

constexpr double kLeak = 0.2;

/// Appends a layer to a path, with or without spectral norm.
template <class L>
void append(nn::Sequential& path, L layer, bool spectral_norm = false) {
  if (spectral_norm) {
    path.push_back(nn::SpectralNorm(std::move(layer)));
  } else {
    path.push_back(std::move(layer));
  }
}

/// The sum of a short path and a long one. These blocks are what is checkpointed and sharded.
struct Residual : nn::Layer<Residual> {
  Tensor forward(const Tensor& x) {
    Tensor shortcut = skip(x);
    return std::move(shortcut) + body(x);
  }

  nn::Sequential& skip = add("skip", nn::Sequential());
  nn::Sequential& body = add("body", nn::Sequential());
};

/// Doubles the side. The channel count is reduced first, at the lower resolution.
inline Residual up_block(int64_t in, int64_t out) {
  Residual block;
  append(block.skip, nn::Conv2d(in, out, 1, {.bias = false}));
  block.skip.push_back(nn::Upsample({.scale_factor = 2, .mode = Interpolation::bilinear, .keep_dtype = true}));
  block.body.push_back(nn::LeakyReLU(kLeak));
  append(block.body, nn::Conv2d(in, out, 3, {.padding = 1}));
  block.body.push_back(nn::LeakyReLU(kLeak));
  block.body.push_back(nn::Upsample({.scale_factor = 2, .mode = Interpolation::bilinear, .keep_dtype = true}));
  append(block.body, nn::Conv2d(out, out, 3, {.padding = 1}));
  return block;
}

/// The inverse of `up_block`, which halves the side.
inline Residual down_block(int64_t in, int64_t out, bool spectral_norm) {
  Residual block;
  block.skip.push_back(nn::AvgPool2d(2));
  append(block.skip, nn::Conv2d(in, out, 1, {.bias = false}), spectral_norm);
  block.body.push_back(nn::LeakyReLU(kLeak));
  append(block.body, nn::Conv2d(in, in, 3, {.padding = 1}), spectral_norm);
  block.body.push_back(nn::LeakyReLU(kLeak));
  block.body.push_back(nn::AvgPool2d(2));
  append(block.body, nn::Conv2d(in, out, 3, {.padding = 1}), spectral_norm);
  return block;
}

/// Random vectors [N, latent] to images [N, colors, size, size], in which -1 is black and 1 is white.
inline nn::Sequential make_generator(const Config& config) {
  nn::Sequential net;
  // First a small MLP decides what to draw. Its weights start large enough to pass on the latents' variety.
  const int64_t hidden = 8 * config.width;
  for (const int64_t in : {config.latent, hidden}) {
    net.push_back(nn::Linear(in, hidden, {.init_std = std::sqrt(2.0 / static_cast<double>(in))}));
    net.push_back(nn::LeakyReLU(kLeak));
  }
  net.push_back(nn::Linear(hidden, config.smallest().product()));
  net.push_back(nn::Unflatten(1, config.smallest()));
  for (int level = config.levels(); level > 0; --level)
    net.push_back(up_block(config.channels(level), config.channels(level - 1)));
  net.push_back(nn::LeakyReLU(kLeak));
  net.push_back(nn::Conv2d(config.width, config.colors, 1));
  return net;
}

/// Images to scores [N, 1]: the log of the odds that each is real.
inline nn::Sequential make_discriminator(const Config& config) {
  nn::Sequential net;
  append(net, nn::Conv2d(config.colors, config.width, 1), config.spectral_norm);
  for (int level = 0; level < config.levels(); ++level)
    net.push_back(down_block(config.channels(level), config.channels(level + 1), config.spectral_norm));
  net.push_back(nn::LeakyReLU(kLeak));
  net.push_back(nn::Flatten());
  append(net, nn::Linear(config.smallest().product(), 1), config.spectral_norm);
  return net;
}

// The losses are sums over a batch, in f32. Each penalty is a function of a gradient. `create_graph` records
// how that gradient was computed, so that `backward` can differentiate it in turn.

/// Low if real images get high scores, and fakes low ones.
///
/// The R1 penalty (Mescheder and others, 2018) penalizes the gradient of the score at real images. Without it
/// training may oscillate instead of converging.
inline Tensor discriminator_loss(nn::Sequential& discriminator, Tensor real, const Tensor& fake,
                                 double r1_weight) {
  real.requires_grad_(r1_weight > 0);
  const Tensor real_scores = discriminator(real).to(DType::f32);
  Tensor loss = sum(softplus(-real_scores));
  if (r1_weight > 0) {
    const Tensor slopes = grad({sum(real_scores)}, {real}, {.create_graph = true})[0];
    loss += r1_weight / 2 * sum_of_squares(slopes);
  }
  return loss + sum(softplus(discriminator(fake).to(DType::f32)));
}

/// Low if fakes get high scores.
inline Tensor generator_loss(nn::Sequential& discriminator, const Tensor& fake) {
  return sum(softplus(-discriminator(fake).to(DType::f32)));
}

/// How fast each `fake` moves along its random `direction` as its `latent` changes: [N].
///
/// The path-length penalty (Karras and others, 2020) penalizes their variance, which makes the generator
/// smooth.
inline Tensor path_lengths(const Tensor& fake, const Tensor& latent, const Tensor& direction) {
  const Tensor along = sum(fake.to(DType::f32) * direction) / std::sqrt(fake.size(2) * fake.size(3));
  return norm(grad({along}, {latent}, {.create_graph = true})[0], 2, 1);
}

}  // namespace cairn::apps::gan
