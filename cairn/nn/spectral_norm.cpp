#include "cairn/nn/spectral_norm.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/reductions.h"

namespace cairn::nn {
namespace {

constexpr int64_t kFirstIterations = 15;

int output_axis(const Module& /*layer*/) { return 0; }
int output_axis(const ConvTranspose2d& /*layer*/) { return 1; }
int output_axis(const Linear& layer) { return layer.layout == WeightLayout::out_in ? 0 : 1; }

Tensor with_weight(const auto& layer, const Tensor& x, const Tensor& weight) {
  return layer.with_weight(x, weight);
}
Tensor with_weight(const Linear& layer, const Tensor& x, const Tensor& weight) {
  return linear(x, weight, layer.bias, layer.layout);
}

/// The result is a copy, which no checkpoint region knows how to replay. So a buffer that stores it pins
/// nothing.
Tensor unit_vector(const Tensor& vector, double eps) {
  const Tensor unit = vector / clamp_min(norm(vector), eps);
  return Tensor(Array(unit.array()).writable(MemoryCategory::parameters));
}

}  // namespace

// The layer is no child. Were it one, sharding and LoRA would take it for a layer that uses its weight as it
// is.
template <class L>
SpectralNorm::SpectralNorm(std::shared_ptr<L> layer, const SpectralNormOptions& options)
    : weight(add_parameter("weight", layer->weight)),
      bias(add_parameter("bias", layer->bias)),
      u(add_buffer("u", {})),
      v(add_buffer("v", {})),
      options_(options),
      output_axis_(output_axis(*layer)),
      settings_(fmt::format("{}({})", layer->type_name(), layer->settings())),
      apply_([layer](const Tensor& x, const Tensor& scaled) { return with_weight(*layer, x, scaled); }) {
  check(options.power_iterations > 0, "SpectralNorm: power_iterations must be positive, not {}",
        options.power_iterations);
  check(options.eps >= 0, "SpectralNorm: eps must not be negative, but is {}", options.eps);
  check(layer->named_children().empty() && !ParameterShard(weight).split().peers,
        "SpectralNorm: {} has adapters or is tensor-parallel", settings_);
  const Tensor matrix = as_matrix(weight.value());
  v = unit_vector(randn({matrix.size(1)}, matrix.options()), options.eps);
  iterate(matrix, kFirstIterations);
}

SpectralNorm::SpectralNorm(Linear layer, const SpectralNormOptions& options)
    : SpectralNorm(std::make_shared<Linear>(std::move(layer)), options) {}
SpectralNorm::SpectralNorm(Conv1d layer, const SpectralNormOptions& options)
    : SpectralNorm(std::make_shared<Conv1d>(std::move(layer)), options) {}
SpectralNorm::SpectralNorm(Conv2d layer, const SpectralNormOptions& options)
    : SpectralNorm(std::make_shared<Conv2d>(std::move(layer)), options) {}
SpectralNorm::SpectralNorm(ConvTranspose2d layer, const SpectralNormOptions& options)
    : SpectralNorm(std::make_shared<ConvTranspose2d>(std::move(layer)), options) {}

void SpectralNorm::iterate(const Tensor& matrix, int64_t count) {
  const NoGrad no_grad;
  const Autocast off(DType::f32);
  for (int64_t i = 0; i < count; ++i) {
    u = unit_vector(matmul(matrix, v), options_.eps);
    v = unit_vector(matmul(u, matrix), options_.eps);
  }
}

Tensor SpectralNorm::forward(const Tensor& x) {
  Tensor scaled;
  {
    const Autocast off(DType::f32);
    const Tensor full_weight = weight.read(), matrix = as_matrix(full_weight);
    if (training()) iterate(matrix, options_.power_iterations);
    scaled = full_weight / matmul(u, matmul(matrix, v));
  }
  return apply_(x, scaled);
}

}  // namespace cairn::nn
