#include "cairn/nn/normalization.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/normalization.h"

namespace cairn::nn {
namespace {

Tensor initial_weight(std::string_view layer, int64_t width, const NormLayerOptions& options) {
  check(width > 0, "{}: the width must be positive, not {}", layer, width);
  check(options.eps >= 0, "{}: eps must not be negative, but is {}", layer, options.eps);
  return options.affine ? ones({width}) : Tensor();
}

NormOptions options_for(std::string_view layer, const Tensor& x, int64_t width,
                        const NormLayerOptions& options) {
  check(x.dim() > 0 && x.size(-1) == width, "{}: an input of shape {} does not end in the width {}", layer,
        x.shape(), width);
  return {options.eps, options.autocast_output ? autocast_dtype(x) : autocast_result_dtype(x.dtype())};
}

}  // namespace

LayerNorm::LayerNorm(int64_t width, const NormLayerOptions& options)
    : weight(add_parameter("weight", initial_weight("LayerNorm", width, options))),
      bias(add_parameter("bias", options.affine && options.bias ? zeros({width}) : Tensor())),
      width_(width),
      options_(options) {}

Tensor LayerNorm::forward(const Tensor& x) const {
  return layer_norm(x, weight, bias, options_for("LayerNorm", x, width_, options_));
}

std::string LayerNorm::settings() const { return std::to_string(width_); }

RMSNorm::RMSNorm(int64_t width, const NormLayerOptions& options)
    : weight(add_parameter("weight", initial_weight("RMSNorm", width, options))),
      width_(width),
      options_(options) {}

Tensor RMSNorm::forward(const Tensor& x) const {
  return rms_norm(x, weight, options_for("RMSNorm", x, width_, options_));
}

std::string RMSNorm::settings() const { return std::to_string(width_); }

}  // namespace cairn::nn
