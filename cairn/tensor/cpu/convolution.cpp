// Chooses a kernel for a convolution. oneDNN takes most, in a dtype that it is fast in.
#include "cairn/tensor/cpu/convolution.h"
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/onednn.h"

namespace cairn::cpu {

namespace {

bool skips_pixels(const Convolution& params) {
  const ConvGeometry& g = params.geometry;
  return params.weight.size(2) == 1 && params.weight.size(3) == 1 && g.padding[0] + g.padding[1] == 0 &&
         g.stride[0] * g.stride[1] > 1;
}

/// A strided 1x1 convolution is a pointwise one of the pixels that it reads. oneDNN 2.6's own gather of
/// those pixels computes some bf16 gradients incorrectly.
void convolve_read_pixels(Backend& kernels, const Convolution& params) {
  const auto& stride = params.geometry.stride;
  Convolution read = params;
  read.x = params.x.sliced(1, 0, params.y.size(1), stride[0]).sliced(2, 0, params.y.size(2), stride[1]);
  Convolution dense = params;
  dense.geometry.stride = {1, 1};
  dense.x = Array::workspace(read.x.shape(), params.x.dtype());
  if (params.result != ConvRole::x) {
    kernels.copy(read.x, dense.x);
    return kernels.convolve(dense);
  }
  dense.accumulate = false;
  kernels.convolve(dense);
  if (!params.accumulate) fill(params.x, 0);
  read.store_result(dense.x);
}

/// oneDNN 2.6's bf16 weight gradient reads memory that it has not written if an image is narrower than the
/// stride, and for some wide images if rows are dilated. Its f32 one gives the same sums.
bool needs_f32(const Convolution& params) {
  const ConvGeometry& g = params.geometry;
  return params.result == ConvRole::weight && (params.x.size(2) < g.stride[1] || g.dilation[0] > 1);
}

}  // namespace

void CpuBackend::convolve(const Convolution& params) {
  if (prefers_winograd(params)) return winograd(params);
  if (prefers_weight_gradient_kernel(params)) return weight_gradient(params);
  if (skips_pixels(params)) return convolve_read_pixels(*this, params);
  if constexpr (onednn::kAvailable) {
    // `gemm` needs no copy of the weight, and accumulates in place.
    const bool is_product = params.is_pointwise() && params.result != ConvRole::weight;
    if (params.operand_dtype() != DType::f64 && !is_product) {
      const DType dtype = params.operand_dtype();
      if (is_half(dtype) && (!onednn::is_fast(dtype) || needs_f32(params))) return convolve_widened(params);
      // oneDNN overwrites its result, and computes a weight's gradient in f32.
      Convolution overwriting = params;
      overwriting.accumulate = false;
      if (params.bias.defined()) overwriting.bias = params.bias.to(DType::f32);
      const DType result_dtype = params.result == ConvRole::weight ? DType::f32 : dtype;
      if (params.accumulate || params.out().dtype() != result_dtype) {
        Array& result = params.result == ConvRole::x
                            ? overwriting.x
                            : (params.result == ConvRole::y ? overwriting.y : overwriting.weight);
        result = Array::workspace(result.shape(), result_dtype);
      }
      onednn::convolve(overwriting);
      Convolution unbiased = params;
      unbiased.bias = {};
      return unbiased.store_result(overwriting.out());
    }
  }
  Backend::convolve(params);
}

}  // namespace cairn::cpu
