// Between tensors of shape [N, C, ...] and the contiguous [N, ..., C] arrays that the kernels for images take.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

inline Dims channels_last_order(int rank) {
  Dims order{0};
  for (int axis = 2; axis < rank; ++axis) order.push_back(axis);
  return order.inserted(rank - 1, 1);
}

/// A view, with any strides.
inline Array channels_last_view(const Array& x) { return x.permuted(channels_last_order(x.dim())); }
/// Copies only what lies in another order.
inline Array channels_last(const Array& x) { return channels_last_view(x).contiguous(); }
inline Array channels_first(const Array& x) {
  return x.permuted(inverse_permutation(channels_last_order(x.dim())));
}

inline Array empty_channels_last(const Shape& shape, DType dtype, Device device) {
  return Array::empty(Layout::contiguous(shape).permuted(channels_last_order(shape.size())).shape, dtype,
                      device);
}

/// Calls `op` on a batch of images, or on one image as a batch of one.
Tensor on_batch(std::string_view name, const Tensor& x, const auto& op) {
  check(x.dim() == 3 || x.dim() == 4, "{}: an input of shape {} is neither [N, C, H, W] nor [C, H, W]", name,
        x.shape());
  check(is_floating(x.dtype()), "{}: the input must be floating, not {}", name, x.dtype());
  return x.dim() == 4 ? op(x) : op(x.unsqueeze(0)).squeeze(0);
}

/// Sizes, strides and the like stay below this, so that products of two cannot overflow.
inline constexpr int64_t kMaxPixels = int64_t{1} << 30;

}  // namespace cairn
