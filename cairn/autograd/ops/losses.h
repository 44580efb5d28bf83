// Loss functions. For 16-bit inputs the result is f32.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

class Parameter;

enum class LossReduction : uint8_t { mean, sum, none };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;  ///< Targets with this value add nothing, and do not count towards the mean.
  double label_smoothing = 0;
  LossReduction reduction = LossReduction::mean;
};

/// For `logits` [..., V], with the classes on the last axis, and i64 or i32 `targets` [...].
Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options = {});

/// cross_entropy(linear(x, weight), targets) for x [..., D] and weight [V, D], at most 512 rows at a time, so
/// that the logits are never held whole. A recorded backward pass does hold them.
///
/// Rows whose target is ignored are skipped if `targets` is on the CPU, which it may be wherever `x` is:
/// reading targets from an accelerator would make the host wait.
Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const CrossEntropyOptions& options = {});
/// The same. Under a small budget, the weight and its gradient are in memory one tile at a time.
Tensor linear_cross_entropy(const Tensor& x, const Parameter& weight, const Tensor& targets,
                            const CrossEntropyOptions& options = {});

/// `cross_entropy` for `log_probabilities` [..., V] that `log_softmax` has made already. It has no smoothing.
Tensor nll_loss(const Tensor& log_probabilities, const Tensor& targets,
                const CrossEntropyOptions& options = {});

/// `input` and `target` must have the same shape.
Tensor mse_loss(const Tensor& input, const Tensor& target, LossReduction reduction = LossReduction::mean);
Tensor l1_loss(const Tensor& input, const Tensor& target, LossReduction reduction = LossReduction::mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        LossReduction reduction = LossReduction::mean);

/// Half the squared difference up to `delta`, and a straight line beyond. With 1 it is `smooth_l1_loss` too.
Tensor huber_loss(const Tensor& input, const Tensor& target, LossReduction reduction = LossReduction::mean,
                  double delta = 1);
/// target (log(target) - input), for log-probabilities `input` and probabilities `target` of one shape. As in
/// PyTorch, the mean is over all elements: for "batchmean", divide the sum by the batch size.
Tensor kl_div(const Tensor& input, const Tensor& target, LossReduction reduction = LossReduction::mean);

}  // namespace cairn
