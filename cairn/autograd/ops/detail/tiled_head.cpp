#include "cairn/autograd/ops/detail/tiled_head.h"

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {

TiledHead::TiledHead(Array weight, DType dtype, bool needs_gradient)
    : weight_(std::move(weight)),
      dtype_(dtype),
      needs_gradient_(needs_gradient),
      tiling_(weight_.shape(), weight_.device()) {
  Backend& kernels = backend(weight_.device());
  const int64_t last_tile = tiling_.count() - 1, row_count = tiling_.get_row_count(last_tile);
  padding_ = round_up(row_count, kernels.gemm_hints().multiple) - row_count;
  if (padding_ == 0) return;
  const Shape shape = weight_.shape().with(0, row_count + padding_);
  padded_weight_ = Array::workspace(shape, dtype_, weight_.device());
  kernels.copy(pin_tile(weight_, last_tile), padded_weight_.sliced(0, 0, row_count));
  fill(padded_weight_.sliced(0, row_count, padding_), 0);
  if (needs_gradient_) padded_gradient_ = Array::empty(shape, compute_dtype(dtype_), weight_.device());
}

Array TiledHead::pin_weight(int64_t tile) const {
  return is_padded(tile) ? padded_weight_ : pin_tile(weight_, tile).to(dtype_);
}

Array TiledHead::pin_gradient(int64_t tile) {
  if (!gradient_.defined()) {
    const ArrayType type{weight_.shape(), compute_dtype(dtype_), weight_.device(), MemoryCategory::gradients};
    if (const EvictableArray* table = find_proxied(weight_)) {
      EvictableArray zeros = EvictableArray::make_zeros(type);
      zeros.follow(*table, kPartialGradientRole);
      gradient_ = make_proxy(std::move(zeros));
    } else {
      gradient_ = Array::empty(type.shape, type.dtype, type.device);
    }
  }
  EvictableArray* table = find_proxied(gradient_);
  return table != nullptr ? table->pin_writable_tile(tile) : tiling_.slice(gradient_, tile);
}

void TiledHead::compute_logits(const Array& x, const Array& logits) const {
  Backend& kernels = backend(x.device());
  if (tiling_.count() == 1) return kernels.gemm(x, pin_weight(0).transposed(0, 1), {}, false, logits);
  for (int64_t tile = 0; tile < tiling_.count(); ++tile) {
    const Array weight = pin_weight(tile);
    const Array columns = Array::workspace({x.size(0), weight.size(0)}, dtype_, x.device());
    kernels.gemm(x, weight.transposed(0, 1), {}, false, columns);  // A product's result must be contiguous.
    kernels.copy(columns, logits.sliced(1, tiling_.get_first_row(tile), weight.size(0)));
  }
}

void TiledHead::backpropagate(const Array& logits_grad, const Array& x, const Array& x_grad) {
  Backend& kernels = backend(x.device());
  // An infinity in x, even in a row that is ignored, has made NaNs of the padding.
  if (x_grad.defined() && padding_ > 0) fill(logits_grad.sliced(1, weight_.size(0), padding_), 0);
  // In reverse, so that the tiles that `compute_logits` used last are still resident.
  for (int64_t tile = tiling_.count() - 1; tile >= 0; --tile) {
    const Array columns = logits_grad.sliced(1, tiling_.get_first_row(tile),
                                             tiling_.get_row_count(tile) + (is_padded(tile) ? padding_ : 0));
    if (x_grad.defined()) kernels.gemm(columns, pin_weight(tile), {}, tile < tiling_.count() - 1, x_grad);
    if (!needs_gradient_) continue;
    kernels.gemm(columns.transposed(0, 1), x, {}, has_terms_,
                 is_padded(tile) ? padded_gradient_ : pin_gradient(tile));
  }
  has_terms_ = true;
}

Array TiledHead::take_gradient() {
  const int64_t last_tile = tiling_.count() - 1;
  if (!has_terms_) {
    for (int64_t tile = 0; tile <= last_tile; ++tile) fill(pin_gradient(tile), 0);
  } else if (padding_ > 0) {
    backend(weight_.device())
        .copy(padded_gradient_.sliced(0, 0, tiling_.get_row_count(last_tile)), pin_gradient(last_tile));
  }
  return std::move(gradient_);
}

}  // namespace cairn
