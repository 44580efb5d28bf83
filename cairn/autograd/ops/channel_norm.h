// Norms with a weight and a bias per channel. x is [N, C, ...], and the result has its dtype and lies in memory
// with the channels last. On the CPU it is contiguous instead if x holds each channel apart, in a plane of 128
// elements or more. Statistics are f32 or f64. The optional weight and bias are [C].
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

/// What follows a norm in the same pass over memory: `relu(norm(x) + residual)`. It saves less for backward
/// than separate ops would.
struct AfterNorm {
  Tensor residual{};  ///< Optional, of the shape of x. It is converted to the dtype of x.
  bool relu = false;
};

/// Each channel's mean and variance, as [C].
struct BatchStatistics {
  Tensor mean{}, variance{};
};

struct BatchNormOptions {
  bool training = true;  ///< Whether to normalise by the batch's own statistics, or by the running ones.
  double momentum = 0.1;
  double eps = 1e-5;
};

/// In training, `running` may be null, and otherwise moves towards the batch's mean and unbiased variance.
Tensor batch_norm(const Tensor& x, BatchStatistics* running, const Tensor& weight = {}, const Tensor& bias = {},
                  const BatchNormOptions& options = {}, const AfterNorm& after = {});

/// Normalises each of `groups` runs of channels in each sample. Under `Autocast` a 16-bit `x` gives f32, unless
/// `after` fuses a residual or a ReLU.
Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5, const AfterNorm& after = {});

}  // namespace cairn
