// Convolutions as layers. Weights and biases start uniform within 1 / sqrt(fan in), as in PyTorch.
#pragma once

#include "cairn/autograd/ops/convolution.h"
#include "cairn/nn/module.h"

namespace cairn::nn {

struct Conv1dLayerOptions {
  int64_t stride = 1, padding = 0, dilation = 1, groups = 1;
  bool bias = true;
};

/// [N, in, L] to [N, out, L'].
class Conv1d : public Layer<Conv1d> {
 public:
  Conv1d(int64_t in, int64_t out, int64_t kernel, const Conv1dLayerOptions& options = {});

  Tensor forward(const Tensor& x) const { return with_weight(x, weight.read_for_product()); }
  /// The layer's result if it had another weight.
  Tensor with_weight(const Tensor& x, const Tensor& other) const { return conv1d(x, other, bias, options_); }
  std::string settings() const override;

  Parameter& weight;
  Parameter& bias;  ///< May be absent.

 private:
  Conv1dOptions options_;
};

struct ConvLayerOptions {
  Size2 stride = 1, padding = 0, dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  Initializer init{};  ///< Makes the weight, in place of the default.
};

/// [N, in, H, W] to [N, out, H', W'].
class Conv2d : public Layer<Conv2d> {
 public:
  Conv2d(int64_t in, int64_t out, Size2 kernel, const ConvLayerOptions& options = {});

  Tensor forward(const Tensor& x) const { return with_weight(x, weight.read_for_product()); }
  Tensor with_weight(const Tensor& x, const Tensor& other) const { return conv2d(x, other, bias, options_); }
  std::string settings() const override;

  Parameter& weight;
  Parameter& bias;

 private:
  ConvOptions options_;
};

struct ConvTransposeLayerOptions {
  Size2 stride = 1, padding = 0, output_padding = 0, dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

/// The same, with a stride that enlarges the image. The weight is [in, out / groups, height, width].
class ConvTranspose2d : public Layer<ConvTranspose2d> {
 public:
  ConvTranspose2d(int64_t in, int64_t out, Size2 kernel, const ConvTransposeLayerOptions& options = {});

  Tensor forward(const Tensor& x) const { return with_weight(x, weight.read_for_product()); }
  Tensor with_weight(const Tensor& x, const Tensor& other) const {
    return conv_transpose2d(x, other, bias, options_);
  }
  std::string settings() const override;

  Parameter& weight;
  Parameter& bias;

 private:
  ConvTransposeOptions options_;
};

}  // namespace cairn::nn
