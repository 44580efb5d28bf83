#include "cairn/nn/channel_norm.h"

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"

namespace cairn::nn {
namespace {

Tensor initial_weight(std::string_view layer, int64_t channels, double eps, bool affine) {
  check(channels > 0, "{}: the number of channels must be positive, not {}", layer, channels);
  check(eps >= 0, "{}: eps must not be negative, but is {}", layer, eps);
  return affine ? ones({channels}) : Tensor();
}

void check_channels(std::string_view layer, const Tensor& x, int64_t channels) {
  check(x.dim() >= 2 && x.size(1) == channels, "{}: an input of shape {} is not [N, {}, ...]", layer, x.shape(),
        channels);
}

}  // namespace

BatchNorm::BatchNorm(int64_t channels, const BatchNormLayerOptions& options)
    : weight(add_parameter("weight", initial_weight("BatchNorm", channels, options.eps, options.affine))),
      bias(add_parameter("bias", options.affine ? zeros({channels}) : Tensor())),
      running_mean(add_buffer("running_mean", options.track_running_stats ? zeros({channels}) : Tensor())),
      running_var(add_buffer("running_var", options.track_running_stats ? ones({channels}) : Tensor())),
      num_batches_tracked(
          add_buffer("num_batches_tracked", options.track_running_stats ? zeros({}, {DType::i64}) : Tensor())),
      channels_(channels),
      options_(options) {}

Tensor BatchNorm::forward(const Tensor& x, const AfterNorm& after) {
  check_channels("BatchNorm", x, channels_);
  const bool tracks = options_.track_running_stats;
  BatchStatistics running{running_mean, running_var};
  double momentum = options_.momentum.value_or(0);
  if (!options_.momentum && tracks && training()) momentum = 1 / (num_batches_tracked.item() + 1);
  Tensor y = batch_norm(x, tracks ? &running : nullptr, weight, bias,
                        {training() || !tracks, momentum, options_.eps}, after);
  if (tracks && training()) {
    running_mean = running.mean;
    running_var = running.variance;
    num_batches_tracked += 1;
  }
  return y;
}

GroupNorm::GroupNorm(int64_t groups, int64_t channels, const GroupNormLayerOptions& options)
    : weight(add_parameter("weight", initial_weight("GroupNorm", channels, options.eps, options.affine))),
      bias(add_parameter("bias", options.affine ? zeros({channels}) : Tensor())),
      groups_(groups),
      channels_(channels),
      eps_(options.eps) {
  check(groups > 0 && channels % groups == 0, "GroupNorm: {} channels do not make {} groups", channels, groups);
}

Tensor GroupNorm::forward(const Tensor& x, const AfterNorm& after) const {
  check_channels("GroupNorm", x, channels_);
  return group_norm(x, groups_, weight, bias, eps_, after);
}

}  // namespace cairn::nn
