// Layers that normalise over the last axis.
#pragma once

#include "cairn/nn/module.h"

namespace cairn::nn {

struct NormLayerOptions {
  double eps = 1e-5;
  bool affine = true;  ///< Whether there are parameters at all.
  bool bias = true;    ///< `RMSNorm` never has one.
  /// Under `Autocast`, gives the result in the 16-bit dtype. Set it when only matrix products read the result:
  /// they then share one saved input, and need no cast.
  bool autocast_output = false;
};

/// (x - mean) / sqrt(variance + eps) * weight + bias, for x [..., width].
class LayerNorm : public Layer<LayerNorm> {
 public:
  explicit LayerNorm(int64_t width, const NormLayerOptions& options = {});

  Tensor forward(const Tensor& x) const;
  std::string settings() const override;

  Parameter& weight;
  Parameter& bias;

 private:
  int64_t width_;
  NormLayerOptions options_;
};

/// x / sqrt(mean(x²) + eps) * weight, for x [..., width].
class RMSNorm : public Layer<RMSNorm> {
 public:
  explicit RMSNorm(int64_t width, const NormLayerOptions& options = {});

  Tensor forward(const Tensor& x) const;
  std::string settings() const override;

  Parameter& weight;

 private:
  int64_t width_;
  NormLayerOptions options_;
};

}  // namespace cairn::nn
