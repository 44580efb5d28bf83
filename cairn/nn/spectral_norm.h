// Spectral normalisation (Miyato and others, 2018), with the numerics of PyTorch's `parametrizations`.
//
//   nn::SpectralNorm& conv = add("conv", nn::SpectralNorm(nn::Conv2d(3, 64, 3)));
#pragma once

#include "cairn/nn/convolution.h"
#include "cairn/nn/linear.h"

namespace cairn::nn {

struct SpectralNormOptions {
  int64_t power_iterations = 1;  ///< In each call in training mode.
  double eps = 1e-12;            ///< The least norm that a vector is divided by.
};

/// Stands in for a layer, and runs it with its weight divided by an estimate of the largest singular value. The
/// weight is taken as a matrix with one row per output. `weight` and `bias` keep their names.
///
/// Building it reads the weight, even under `DeferInit`, for a first estimate. `Autocast` does not apply to the
/// estimate.
class SpectralNorm : public Layer<SpectralNorm> {
 public:
  explicit SpectralNorm(Linear layer, const SpectralNormOptions& options = {});
  explicit SpectralNorm(Conv1d layer, const SpectralNormOptions& options = {});
  explicit SpectralNorm(Conv2d layer, const SpectralNormOptions& options = {});
  explicit SpectralNorm(ConvTranspose2d layer, const SpectralNormOptions& options = {});

  Tensor forward(const Tensor& x);
  std::string settings() const override { return settings_; }

  const Parameter& weight;  ///< Before the division.
  const Parameter& bias;    ///< May be absent.
  /// Buffers: the estimates of the left and right singular vectors.
  Tensor& u;
  Tensor& v;

 private:
  template <class L>
  SpectralNorm(std::shared_ptr<L> layer, const SpectralNormOptions& options);

  Tensor as_matrix(const Tensor& value) const { return value.transpose(0, output_axis_).flatten(1); }
  void iterate(const Tensor& matrix, int64_t count);

  SpectralNormOptions options_;
  int output_axis_;
  std::string settings_;
  std::function<Tensor(const Tensor& x, const Tensor& weight)> apply_;
};

}  // namespace cairn::nn
