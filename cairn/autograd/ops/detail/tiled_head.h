#pragma once

#include "cairn/autograd/detail/tiled.h"

namespace cairn {

/// The products of a fused loss with an output layer's weight [V, D], one tile of the vocabulary at a time.
///
/// Classes whose weights are zeros pad the last tile to a size that suits the device. The loss sees none of
/// them.
class TiledHead {
 public:
  /// `weight` may be a proxy. Its tiles are converted to `dtype`.
  TiledHead(Array weight, DType dtype, bool needs_gradient);

  int64_t get_padded_class_count() const { return weight_.size(0) + padding_; }
  /// Fills the contiguous `logits` [N, padded V] for x [N, D].
  void compute_logits(const Array& x, const Array& logits) const;
  /// Given the logits' gradient, fills `x_grad` if it is defined, and adds to the weight's gradient if that is
  /// needed.
  void backpropagate(const Array& logits_grad, const Array& x, const Array& x_grad);
  /// In the compute dtype. It is a proxy if the weight is.
  Array take_gradient();

 private:
  bool is_padded(int64_t tile) const { return padding_ > 0 && tile == tiling_.count() - 1; }
  Array pin_weight(int64_t tile) const;
  Array pin_gradient(int64_t tile);

  Array weight_;
  DType dtype_;
  bool needs_gradient_, has_terms_ = false;
  RowTiling tiling_;
  int64_t padding_;
  Array padded_weight_, padded_gradient_;  // Of the last tile, if there is padding.
  Array gradient_;
};

}  // namespace cairn
