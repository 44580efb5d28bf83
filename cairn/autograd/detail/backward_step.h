#pragma once

#include "cairn/autograd/detail/gradient_sum.h"

namespace cairn {

/// The state of one node during one backward pass.
struct BackwardStep {
  std::shared_ptr<Node> node;
  std::span<GradientSum> sums{};            ///< One per output.
  std::span<BackwardStep* const> inputs{};  ///< One per input; null if the pass does not need its gradient.
  size_t first_expected_index = 0;          ///< For `SavedTensorReader`.
  int pending_use_count = 0;                ///< Rules that have yet to add to `sums`.
  bool is_target = false;                   ///< `grad` returns one of its gradients.
  bool stores_gradient = false;             ///< It is a leaf, and `backward` stores its gradient.
  bool runs_rule = false;                   ///< The gradient of one of its inputs is needed.
  bool is_finished = false;

  bool needs_gradient() const { return runs_rule || is_target || stores_gradient; }
  GradientSum& get_input_sum(size_t input) const { return inputs[input]->sums[node->inputs[input].output]; }
};

}  // namespace cairn
