#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

/// Adds the gradient of `outputs` to every leaf and parameter that they depend on. `output_grads` has one
/// tensor per output, and may be empty if all outputs have one element.
///
/// If the pass throws, gradients that it had started are removed again. One that it had added to cannot be
/// restored, and reading it is an error until `zero_grad`.
void backward(const Tensors& outputs, const Tensors& output_grads = {}, const BackwardOptions& options = {});

struct GradOptions {
  Tensors output_grads{};
  std::optional<bool> retain_graph{};
  bool create_graph = false;
  bool allow_unused = false;  ///< Returns an undefined tensor, not an error, for an input that has no effect.
};

/// The gradient of `outputs` with respect to each of `inputs`, which may be parameters. It runs only the rules
/// that those need, and leaves stored gradients alone.
[[nodiscard]] Tensors grad(const Tensors& outputs, const Tensors& inputs, const GradOptions& options = {});

}  // namespace cairn
