// Gradient clipping, in the gradients' own memory. A parameter that is listed twice counts once, and one with
// no gradient is skipped. If parameters are sharded or split, these are collectives, and the norm is that
// of the entire model on every rank. The norm reads evicted gradients once; clipping itself transfers nothing.
#pragma once

#include "cairn/autograd/parameter.h"

namespace cairn::optim {

/// A tensor that the caller may discard: the secondary result of a function that is called for its effect.
struct DiscardableTensor : Tensor {
  using Tensor::operator=;
};

/// Scales the gradients so that their norm, taken as one vector, is at most `max_norm`. Returns the norm before
/// that, as an f64 scalar. As in PyTorch, a norm that is not finite corrupts the gradients, so check it before
/// the step unless a `GradScaler` does.
DiscardableTensor clip_grad_norm_(const Parameters& parameters, double max_norm, double norm_type = 2);

/// Clamps every element to [-limit, limit].
void clip_grad_value_(const Parameters& parameters, double limit);

/// The norm that `clip_grad_norm_` returns, with no change to the gradients.
Tensor grad_norm(const Parameters& parameters, double norm_type = 2);

/// Replaces this rank's shard of each gradient by an elementwise function of it, which may be called per tile.
void transform_gradients(const Parameters& parameters, const std::function<Tensor(Tensor)>& transform);

}  // namespace cairn::optim

template <>
struct fmt::formatter<cairn::optim::DiscardableTensor> : fmt::formatter<cairn::Tensor> {};
