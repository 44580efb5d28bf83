// Layers that normalise [N, C, ...] with a weight and a bias per channel. Each can add a residual and apply
// ReLU in the same pass: `norm(x, AfterNorm{.residual = shortcut, .relu = true})`.
#pragma once

#include "cairn/autograd/ops/channel_norm.h"
#include "cairn/nn/module.h"

namespace cairn::nn {

struct BatchNormLayerOptions {
  double eps = 1e-5;
  std::optional<double> momentum = 0.1;  ///< With `std::nullopt`, all batches so far count equally.
  bool affine = true;
  bool track_running_stats = true;  ///< Without them, evaluation too uses each batch's statistics.
};

/// PyTorch's BatchNorm1d, 2d and 3d. On several ranks, each has statistics of its own.
class BatchNorm : public Layer<BatchNorm> {
 public:
  explicit BatchNorm(int64_t channels, const BatchNormLayerOptions& options = {});

  Tensor forward(const Tensor& x, const AfterNorm& after = {});
  std::string settings() const override { return std::to_string(channels_); }

  Parameter& weight;
  Parameter& bias;
  Tensor& running_mean;
  Tensor& running_var;
  Tensor& num_batches_tracked;

 private:
  int64_t channels_;
  BatchNormLayerOptions options_;
};
using BatchNorm1d = BatchNorm;
using BatchNorm2d = BatchNorm;

struct GroupNormLayerOptions {
  double eps = 1e-5;
  bool affine = true;
};

/// Normalises each of `groups` runs of channels in each sample, alike in training and evaluation.
class GroupNorm : public Layer<GroupNorm> {
 public:
  GroupNorm(int64_t groups, int64_t channels, const GroupNormLayerOptions& options = {});

  Tensor forward(const Tensor& x, const AfterNorm& after = {}) const;
  std::string settings() const override { return fmt::format("{} groups of {}", groups_, channels_ / groups_); }

  Parameter& weight;
  Parameter& bias;

 private:
  int64_t groups_, channels_;
  double eps_;
};

}  // namespace cairn::nn
