// Ops that normalise along an axis, each in one pass. 16-bit floats are computed in f32.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

Tensor softmax(const Tensor& x, Axis axis = -1);
Tensor log_softmax(const Tensor& x, Axis axis = -1);

struct NormOptions {
  double eps = 1e-5;
  /// Of the result. The default is that of `x`, or f32 under `Autocast`. Set it to save a cast before a 16-bit
  /// product.
  std::optional<DType> dtype{};
};

/// Normalises over the last axes, as many as the weight has; without a weight, over the last one.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                  const NormOptions& options = {});
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, const NormOptions& options = {});

}  // namespace cairn
